"""A run as a page: one HTML file that works offline, or served while its job runs."""
