"""Parameters that a model uses, and that `parameters()` does not list."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from smhook_torch import _private
from smhook_torch.models.model import Model
from smhook_torch.steps.job import Call, Job
from smhook_torch.steps.optimizers import held_by, optimizers_holding
from smhook_torch.tensors.graph import nodes_behind, operation
from smhook_torch.tensors.nested import tensors_in

#: Operations that take a layer's matrix. A first state is sometimes made a Parameter too.
_OF_LAYERS = ("T", "Convolution", "Embedding")
_MOST_ITEMS, _DEEPEST = 256, 2


class Unregistered:
    """Each module that the loop calls is searched once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        #: Those that get gradients and are in no optimizer.
        self.names: list[str] = []
        self._searched: set[int] = set()
        self._found: dict[Tensor, str] = {}

    def search(self, call: Call, output: Any) -> None:
        if id(call.module) in self._searched or self._job.variables.are_sharded:
            return
        self._searched.add(id(call.module))
        found = {}
        inputs = {each.grad_fn for each in tensors_in((call.args, call.kwargs)).values()}
        for node in nodes_behind(tensors_in(output).values(), up_to=inputs):
            for weight in _parameters_of(node) if operation(node) in _OF_LAYERS else ():
                found[weight] = f"A weight of shape {tuple(weight.shape)} in {call.model.name}"
        if id(call.model) not in self._searched:
            self._searched.add(id(call.model))
            named = dict(_in_attributes(call.model))
            found = named | {x: name for x, name in found.items() if x not in named}
        self._found = found | self._found

    def settle(self) -> None:
        """At an update, when the gradients are there."""
        found, self._found, known = self._found, {}, self._job.variables.identities
        used = {
            id(x): name for x, name in found.items() if id(x) not in known and x.grad is not None
        }
        held = set().union(*map(held_by, optimizers_holding(set(used)))) if used else set()
        self.names += dict.fromkeys(name for key, name in used.items() if key not in held)


def _in_attributes(model: Model) -> Iterator[tuple[Tensor, str]]:
    for layer in model.layers.values():
        module = layer.module
        tables = _private.parameters(module), _private.children(module), _private.buffers(module)
        for key, value in vars(module).items():
            if not any(value is each for each in tables):
                yield from _inside(value, f"{model.name}_{layer.path}{'.' * bool(layer.path)}{key}")


def _inside(value: Any, name: str, depth: int = 0) -> Iterator[tuple[Tensor, str]]:
    if isinstance(value, nn.Parameter):
        yield value, name
    elif isinstance(value, nn.Module):
        yield from ((each, f"{name}.{key}") for key, each in value.named_parameters())
    elif isinstance(value, Tensor) and value.grad_fn is not None:  # nn.Parameter(...).to(device)
        yield from ((each, name) for each in _parameters_of(value.grad_fn))
    elif isinstance(value, list | tuple | dict) and depth < _DEEPEST and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _inside(item, f"{name}[{key!r}]", depth + 1)


def _parameters_of(node: Any) -> list[Tensor]:
    leaves = (getattr(earlier, "variable", None) for earlier, _ in node.next_functions)
    return [each for each in leaves if isinstance(each, nn.Parameter)]
