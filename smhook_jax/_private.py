"""Every private name of JAX's and of Optax's that the adapter uses."""

from typing import Any

from smhook.adapter import PrivateNames

#: In `pjit`: runs a compiled function that is new, or that has no short cut in C++.
RUN_COMPILED = "_pjit_call_impl_python"
#: Whether a `MultiSteps` takes the mean of its gradients, and not their sum.
TAKES_MEAN = "_use_grad_mean"

NAMES = PrivateNames(
    globals(),
    "JAX",
    {
        "Recording compiled steps": {
            "pjit": "jax._src.pjit",
            "run_compiled": f"jax._src.pjit:{RUN_COMPILED}",
        },
        # `grad` and `value_and_grad` look `vjp` up there, whenever they were made.
        "Seeing the loss and the layers": {"api": "jax._src.api"},
        "Recording a job of several processes": {"group": "jax._src.distributed:global_state"},
    },
)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)
