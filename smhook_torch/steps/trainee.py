"""What tells one PyTorch training from another: its weights, and its optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from smhook.adapter import Trainee
from smhook_torch.models.model import Model, class_name
from smhook_torch.steps.optimizers import optimizers_holding
from smhook_torch.tensors.shards import PLAIN


class TorchTrainee(Trainee):
    def __init__(self, models: Sequence[Model], optimizers: Sequence[Optimizer] = ()) -> None:
        self._registered, self._optimizers = models, optimizers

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

    def flat(self, tensor: Any) -> Any:
        return tensor.detach().reshape(-1)

    def updates(self) -> Any | None:
        own = (id(x.tensor) for model in self._models for x in model.parameters)
        for optimizer in self._optimizers or optimizers_holding(set(own)):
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
        for optimizer in self._optimizers[:1]:
            group = optimizer.param_groups[0]
            found["optimizer"] = type(optimizer).__name__
            found |= {k: x for k, x in group.items() if type(x) in (int, float, tuple)}
            # A schedule may have changed the rate by now.
            if "initial_lr" in found:
                found["lr"] = found.pop("initial_lr")
        return found if models else {}


def _size(parameter: Tensor) -> int:
    """DeepSpeed's third stage leaves a parameter empty between passes."""
    return getattr(parameter, "ds_numel", None) or parameter.numel()


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN and not (tensor.is_meta or tensor.is_sparse)
    return is_plain and tensor.requires_grad and tensor.numel() > 0
