"""smhook for JAX: `tx = Hook(out_dir).wrap(optax.adamw(3e-4))`. See docs/jax.md."""

from typing import TYPE_CHECKING

from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

require("jax", "JAX")
require("optax", "Optax", extra="jax")

from smhook_jax.hook import Hook as Hook
from smhook_jax.hook import get_hook as get_hook

if not TYPE_CHECKING:
    __all__ = ["Hook", "get_hook", *smdebug_names.__all__]
