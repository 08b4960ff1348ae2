"""These tests have an environment of their own: see ci/jax."""

import importlib.util
import os
import tempfile

if importlib.util.find_spec("optax") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
    # Many tests compile the same programs.
    _cache = tempfile.TemporaryDirectory()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
