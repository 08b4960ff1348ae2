"""The report as a page that follows running jobs: `smhook serve`."""
