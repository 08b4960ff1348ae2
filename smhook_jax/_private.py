"""Every private name of JAX's and of Optax's that the adapter uses."""

from typing import Any

from smhook.adapter import PrivateNames

#: In `pjit`: runs a compiled function that is new, or that has no short cut in C++.
RUN_COMPILED = "_pjit_call_impl_python"
#: On the way there: one finds the types of a call's arguments, and one checks them.
FIND_TYPES, CHECK_AND_RUN = "_infer_input_type", "_run_python_pjit"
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
        "Quick calls of a step": {
            "find_types": f"jax._src.pjit:{FIND_TYPES}",
            "check_and_run": f"jax._src.pjit:{CHECK_AND_RUN}",
            "is_outside_traces": "jax._src.core:trace_state_clean",
            "Array": "jax._src.array:ArrayImpl",
        },
        # `grad` and `value_and_grad` look `vjp` up there, whenever they were made.
        "Seeing the loss and the layers": {"api": "jax._src.api"},
        "Recording a job of several processes": {"group": "jax._src.distributed:global_state"},
    },
)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)
