"""Every private name of PyTorch's, and of the libraries on top of it, that the adapter uses."""

import sys
from typing import Any

import torch

from smhook.adapter import PrivateNames

#: `Module.__call__` defers to what an instance has in the slot, else to the plain call.
CALL_SLOT, PLAIN_CALL = "_compiled_call_impl", "_call_impl"
#: Wrappers by class name, which spares importing them, and where each keeps the module.
WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DeepSpeedEngine": "module",
}
TOTAL_NORM = "_get_total_norm"
CLIP = "_clip_grads_with_norm_"
#: A loader's iterator counts the batches that it has given, and that workers were asked for.
GIVEN, ASKED = "_num_yielded", "_send_idx"
DEEPSPEED_UPDATE = "DeepSpeedEngine._take_model_step"
LIGHTNING_STEP, LIGHTNING_LOG = "_call_strategy_hook", "_LoggerConnector.log_metrics"


class _Absent:
    """Stands in for a class."""


NAMES = PrivateNames(
    globals(),
    "PyTorch",
    {
        "Seeing layers and parameters": {
            "plain_call": (f"torch.nn:Module.{PLAIN_CALL}", None),
            "children": ("._modules", {}),
            "parameters": ("._parameters", {}),
            "buffers": ("._buffers", {}),
            "forward_hooks": ("._forward_hooks", True),
            "Loss": ("torch.nn.modules.loss:_Loss", _Absent),
        },
        "Following compiled models": {
            "set_eval_frame": ("torch._C._dynamo.eval_frame:set_eval_frame", lambda callback: None),
            "skip_code": ("torch._dynamo.eval_frame:skip_code", lambda code: None),
            "OptimizedModule": ("torch._dynamo.eval_frame:OptimizedModule", _Absent),
            "unscripted_attributes": ("torch.jit._recursive:ignored_attributes", []),
        },
        "Telling recomputed and traced passes from real ones": {
            "backward_pass": ("torch._C:_current_graph_task_id", lambda: -1),
            "is_tracing": ("torch._C:_is_tracing", bool),
            "is_transformed": ("torch._C:_are_functorch_transforms_active", bool),
            "dispatch_modes": ("torch._C:_len_torch_dispatch_stack", int),
            "fake_mode": ("torch._guards:active_fake_mode", bool),
            "no_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
            "backward_hooks": ("._backward_hooks", None),
        },
        "Following a GradScaler": {
            "scale": "._scale",
            "scaler_states": "._per_optimizer_states",
        },
        "Following clipping": {
            "clip": (f"torch.nn.utils.clip_grad:{CLIP}", None),
        },
        "Measuring some tensors": {
            "foreach_norm": "torch:_foreach_norm",
            "total_norm": (f"torch.nn.utils.clip_grad:{TOTAL_NORM}", None),
            "sparse_values": "._values()",
            "local_place": "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
        },
        "Measuring many tensors in one call": {
            "joined": (
                "torch._utils:_flatten_dense_tensors",
                lambda tensors: torch.cat([each.flatten() for each in tensors]),
            ),
            "foreach_neg": ("torch:_foreach_neg", lambda tensors: [-each for each in tensors]),
            "foreach_add": ("torch:_foreach_add_", lambda *both: [*map(torch.Tensor.add_, *both)]),
        },
        "Reading the loss from its graph": {
            "node_number": "._sequence_nr()",
            "next_node_number": "torch._C._autograd:_get_sequence_nr",
            "input_metadata": "._input_metadata",
            "viewed": "._base",
            "is_outside_functions": "torch._C:_is_fwd_grad_enabled",
            "legacy_reduction": "torch.nn._reduction:legacy_get_string",
        },
        "Knowing convolutions, norms and dropout": {
            "Convolution": ("torch.nn.modules.conv:_ConvNd", _Absent),
            "Norm": ("torch.nn.modules.batchnorm:_NormBase", _Absent),
            "Dropout": ("torch.nn.modules.dropout:_DropoutNd", _Absent),
        },
        "Replaying a step": {
            "DispatchMode": ("torch.utils._python_dispatch:TorchDispatchMode", _Absent),
            "running_node": "torch._C:_current_autograd_node",
            "schema": "._schema",
            "version": "._version",
        },
        "Naming a batch's examples": {
            "next_index": "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index",
            "index_sampler": ("._index_sampler", None),
            "batches_asked": f".{ASKED}",
            "is_in_order": "._in_order",
        },
        "Comparing a loader's epochs": {
            "dataset_of": "._dataset",
            "index_sampler": "._index_sampler",
        },
        "Messages between ranks": {
            "group_store": ("torch.distributed.distributed_c10d:_get_default_store", None),
        },
        "A part of the profile": {
            "is_profiling": "torch._C._autograd:_profiler_enabled",
            "LoaderIterator": "torch.utils.data.dataloader:_BaseDataLoaderIter",
            "WorkersIterator": "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
            "MapFetcher": "torch.utils.data._utils.fetch:_MapDatasetFetcher",
            "IterableFetcher": "torch.utils.data._utils.fetch:_IterableDatasetFetcher",
            "loader_workers": ("._num_workers", 0),
            "are_workers_persistent": ("._persistent_workers", False),
            "sync_buffers": "torch.nn.parallel:DistributedDataParallel._sync_buffers",
        },
    },
)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)


def saved(node: Any, name: str) -> Any:
    """What an autograd node keeps for the backward pass, if reading it is free of side effects.

    A tensor that is packed, by a checkpoint or by offloading, would be recomputed or fetched.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        value = getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # freed, or changed in place: the backward pass will say so itself
        return None
    return value if raw is None or value is None else value.detach()


def compared(node: Any) -> tuple[Any, Any]:
    """A loss's `saved` input and target, with their graph. It runs on every step."""
    try:
        if node._raw_saved_self.unpack_hook is None:
            return node._saved_self, node._saved_target
    except (AttributeError, RuntimeError):
        pass
    return None, None


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def group_timeout(group: Any, device: Any) -> Any:
    return group._get_backend(device).options._timeout


def flight_recorders() -> tuple[Any, Any]:
    """What dumps the host's backends' and NCCL's, as JSON. Many builds lack one, or both."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    return getattr(c10d, "_dump_fr_trace_json", None), getattr(c10d, "_dump_nccl_trace_json", None)
