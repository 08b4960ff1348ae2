"""These tests have an environment of their own: see ci/jax."""

import importlib.util
import os

if importlib.util.find_spec("optax") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
