"""Every private name of MXNet's that the adapter uses."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from smhook.adapter import PrivateNames

NAMES = PrivateNames(
    globals(),
    "MXNet",
    {
        "Seeing blocks and parameters": {
            "children": ("._children", {}),
            "own_parameters": ("._reg_params", {}),
            "copies": ("._data", None),
            "gradients": ("._grad", None),
            "is_differentiable": ("._differentiable", True),
            "is_fresh": ("._fresh_grad", False),
        },
        "Following a Trainer": {
            "run_optimizer": ("mxnet.gluon:Trainer._update", None),
            "trainer": ("._trainer", None),
            "held": ("._params", ()),
            "places": "._param2idx",
            "kvstore": "._kvstore",
            "kvstore_options": "._kvstore_params",
            "has_kvstore": "._kv_initialized",
            "is_distributed": "._distributed",
            "updates_on_kvstore": "._update_on_kvstore",
        },
        "Following a loss scaler": {
            "scale": "._scale",
            "original_scale": "._amp_original_scale",
            "next_scale": "._next_loss_scale",
        },
        "Seeing inside a hybridized block": {
            "operator": ("._cached_op", False),
            "graph": "._cached_graph",
            "build": ("._build_cache", lambda *arguments: None),
            "has_op_hook": "._callback",
            "partitioner": "._backend",
            "set_attributes": "._set_attr",
            "register_op_hook": "._register_op_hook",
        },
        "Knowing layers, losses and loaders": {
            "activation": ("._act_type", None),
            "dropout_rate": "._rate",
            "class_axis": "._axis",
            "takes_probabilities": "._from_sigmoid",
            "batch_sampler": ("._batch_sampler", None),
            "dataset": ("._dataset", ()),
            "loader_workers": ("._num_workers", 0),
        },
    },
)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)


def options_of(block: Any) -> dict[str, Any]:
    return getattr(block, "_kwargs", {})


def batch_size_of(sampler: Any) -> int:
    """0 for a batch sampler of the user's own."""
    return getattr(sampler, "_batch_size", 0)


def is_hybridized(block: Any) -> bool:
    return getattr(block, "_active", False)


def scaler_of(trainer: Any) -> Any:
    """The loss scaler that `amp.init_trainer` gave it, if any."""
    return getattr(trainer, "_amp_loss_scaler", None)


def trace_again(block: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
    """A second graph and operator, with no static allocation. The block keeps its own."""
    kept = block._cached_graph, block._cached_op_args, block._flags, block._cached_op
    try:
        block._clear_cached_op()
        block._flags = [flag for flag in block._flags if not flag[0].startswith("static_")]
        block._build_cache(*arguments)
        return block._cached_graph, block._cached_op
    finally:
        block._cached_graph, block._cached_op_args, block._flags, block._cached_op = kept


@contextlib.contextmanager
def running_with(block: Any, operator: Any) -> Iterator[None]:
    own, block._cached_op = block._cached_op, operator
    try:
        yield
    finally:
        block._cached_op = own
