"""The audit: choosing the calls to run again, and running them."""
