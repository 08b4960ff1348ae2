"""What tells one PyTorch training from another: its weights, and its optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from smhook.adapter import Trainee
from smhook_torch.models.model import Model, class_name
from smhook_torch.steps.optimizers import optimizers_holding
from smhook_torch.tensors.shards import PLAIN

_MOST_GROUPS = 8


class TorchTrainee(Trainee):
    def __init__(
        self,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer] = (),
        has_trained: Callable[[], object] = bool,
    ) -> None:
        self._registered, self._optimizers, self._has_trained = models, optimizers, has_trained

    @property
    def _models(self) -> list[Model]:
        return [each for each in self._registered if not each.root.is_loss]

    def weights(self) -> Mapping[str, Any]:
        """None of a sharded model: each rank would come to its own conclusion."""
        if any(model.is_sharded or model.is_flattened for model in self._models):
            return {}
        weights: dict[str, Tensor] = {}
        for model in self._models:
            prefix = class_name(model.module)
            for each in model.parameters:
                if _is_readable(each.tensor):
                    weights.setdefault(f"{prefix}/{each.layer.path}/{each.key}", each.tensor)
        return weights

    def samples(self, tensors: Sequence[Any], count: int) -> Sequence[Any]:
        picked = [
            tensor.detach().contiguous().as_strided([min(size, count)], [max(size // count, 1)])
            for tensor, size in zip(tensors, map(Tensor.numel, tensors), strict=True)
        ]
        is_even = len({(x.shape, x.dtype, x.device) for x in picked}) == 1
        return [torch.stack(picked)] if is_even else picked

    def updates(self) -> Any | None:
        optimizers = self._optimizers
        if not (optimizers or self._has_trained()):  # later, the loop is known to update by hand
            own = {id(x.tensor) for model in self._models for x in model.parameters}
            optimizers = optimizers_holding(own)
        for optimizer in optimizers:
            for state in getattr(optimizer, "state", {}).values():
                if isinstance(state, Mapping) and "step" in state:
                    return state["step"]
        return None

    def hyperparameters(self) -> Mapping[str, object]:
        models = self._models
        tensors = (each.tensor for model in models for each in model.parameters)
        found: dict[str, object] = {
            "model": ", ".join(class_name(model.module) for model in models),
            "parameters": sum(_size(each) for each in tensors if not is_lazy(each)),
        }
        for layer in (x.module for model in models for x in model.layers.values()):
            if isinstance(layer, nn.Dropout):
                found.setdefault("dropout", layer.p)
        for number, optimizer in enumerate(self._optimizers, start=1):
            suffix = f"_{number}" * (number > 1)
            first, *others = map(_settings, optimizer.param_groups[:_MOST_GROUPS])
            found[f"optimizer{suffix}"] = type(optimizer).__name__
            found |= {key + suffix: x for key, x in first.items()}
            for index, group in enumerate(others, start=1):
                found |= {f"{k}{suffix}/{index}": x for k, x in group.items() if x != first.get(k)}
        return found if models else {}

    def runtime(self) -> Mapping[str, object]:
        found: dict[str, object] = {
            "seed": torch.initial_seed(),
            "threads": torch.get_num_threads(),
        }
        devices = {each.tensor.device for model in self._models for each in model.parameters}
        found["device"] = ", ".join(sorted(set(map(_name_of, devices)))) or None
        return found | ({"cuda": torch.version.cuda} if torch.cuda.is_initialized() else {})


def _settings(group: Mapping[str, Any]) -> dict[str, object]:
    found = {k: x for k, x in group.items() if type(x) in (int, float, tuple) or x is True}
    if "initial_lr" in found:  # a schedule may have changed the rate by now
        found["lr"] = found.pop("initial_lr")
    return found


def _name_of(device: torch.device) -> str:
    is_ready = device.type == "cuda" and torch.cuda.is_initialized()
    return torch.cuda.get_device_name(device) if is_ready else device.type


def _size(parameter: Tensor) -> int:
    """DeepSpeed's third stage leaves a parameter empty between passes."""
    return getattr(parameter, "ds_numel", None) or parameter.numel()


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN and not (tensor.is_meta or tensor.is_sparse)
    return is_plain and tensor.requires_grad and tensor.numel() > 0
