"""The parts of benchmarks/overhead.py. They also run in smdebug's environment, without smhook."""
