"""`smhook run`: attaching a hook to a script that knows nothing of smhook."""
