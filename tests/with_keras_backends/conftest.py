"""ci/jax runs these once for each backend, where there is no TensorFlow."""

import os

if os.environ.get("KERAS_BACKEND") not in ("jax", "torch"):
    collect_ignore_glob = ["*"]
