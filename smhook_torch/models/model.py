"""A registered model's layers and parameters, under the names that they are stored by."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor, nn

from smhook.adapter import Entry, Place
from smhook_torch import _private
from smhook_torch.tensors.shards import is_distributed

_WRAPPING_PACKAGES = ("torch.", "deepspeed.")
_wrapper_names: dict[type, str | None] = {}


def wrapper_name(module: nn.Module) -> str | None:
    kind = type(module)
    if kind not in _wrapper_names:
        names = (x.__name__ for x in kind.__mro__ if x.__module__.startswith(_WRAPPING_PACKAGES))
        _wrapper_names[kind] = next((name for name in names if name in _private.WRAPPERS), None)
    return _wrapper_names[kind]


def unwrap(module: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """The module inside any wrappers, and those wrappers."""
    wrappers = []
    while (name := wrapper_name(module)) and hasattr(module, _private.WRAPPERS[name]):
        wrappers.append(module)
        module = getattr(module, _private.WRAPPERS[name])
    return module, wrappers


def class_name(module: nn.Module) -> str:
    """The user's class, not one that fully_shard, replicate or parametrize derived from it."""
    kind = type(module)
    while kind.__name__ in {prefix + kind.__bases__[-1].__name__ for prefix in _DERIVED_PREFIXES}:
        if not kind.__module__.startswith(("torch.", "abc")):
            break
        kind = kind.__bases__[-1]
    return getattr(module, "original_name", kind.__name__)  # a ScriptModule has that attribute


_DERIVED_PREFIXES = ("FSDP", "DDP", "Replicate", "Parametrized")


@dataclass(eq=False, slots=True)
class Layer:
    model: "Model"
    #: As in `named_modules` of the unwrapped model; the root's is empty.
    path: str
    module: nn.Module
    is_loss: bool
    #: What the names of its inputs and outputs start with; set when the first is stored.
    stem: str | None = None
    #: The tensors declared for this layer, by a key of the declarer's choosing.
    entries: dict[object, Entry] = field(default_factory=dict)
    #: Its order counts among all models, and is None until the layer has been seen to run.
    place: Place = field(init=False)

    def __post_init__(self) -> None:
        self.place = Place(self.name, self.type, self.model.name)

    @property
    def name(self) -> str:
        """As findings give it. The root has no path."""
        return self.path or self.model.name

    @property
    def type(self) -> str:
        return class_name(self.module)


@dataclass(eq=False, slots=True)
class Variable:
    """A parameter or buffer."""

    name: str
    layer: Layer
    key: str
    tensor: Tensor


class Model:
    def __init__(self, registered: nn.Module, name: str, is_loss: bool = False) -> None:
        self.name = name
        #: The model itself, and what it was wrapped in when it was registered, outermost first.
        self.module, self.wrappers = unwrap(registered)
        self.root = Layer(self, "", self.module, is_loss or isinstance(self.module, _private.Loss))
        #: By path, the root included. A module with several paths has its first.
        self.layers = {"": self.root}
        self.parameters: list[Variable] = []
        self.buffers: list[Variable] = []
        #: Whether some module in it is compiled, and whether some parameter is a DTensor.
        self.has_compiled_parts = False
        self.is_sharded = False
        #: The first FSDP and ZeRO-3 flatten parameters, so that no rank can tell what it holds.
        self.is_flattened = False
        #: Under DeepSpeed, `.grad` is missing, or is not what the optimizer gets.
        self.hides_gradients = False
        #: Goes up with each refresh.
        self.version = 0
        self._registered = registered
        self._variables: dict[str, Variable] = {}
        #: Live views of each module's children, parameters and buffers, and the ids in them.
        self._tables: list[Any] = []
        self._members: list[int] = []
        self.refresh()

    @property
    def has_changed(self) -> bool:
        """Whether a layer, parameter or buffer has come or gone. Far quicker than `refresh`."""
        return self._list_members() != self._members

    @property
    def has_been_compiled(self) -> bool:
        """Whether a layer has been compiled in place, or may have ceased to be, since `refresh`."""
        layers = self.layers.values()
        return self.has_compiled_parts or any(_is_compiled(each.module) for each in layers)

    def _list_members(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._tables)))

    def refresh(self) -> None:
        """Look again: layers and parameters can be added or replaced at any time."""
        known, self.layers = self.layers, {}
        self.parameters, self.buffers, self._tables = [], [], []
        self.has_compiled_parts = False
        seen: set[int] = set()
        for path, module in self._walk(seen):
            layer = known.get(path)
            if layer is None or layer.module is not module:
                layer = Layer(self, path, module, isinstance(module, _private.Loss))
            self.layers[path] = layer
            parameters, buffers = _private.parameters(module), _private.buffers(module)
            self._tables += [x.values() for x in (_private.children(module), parameters, buffers)]
            for found, tensors in ((self.parameters, parameters), (self.buffers, buffers)):
                for key, tensor in tensors.items():
                    if tensor is not None and id(tensor) not in seen:
                        seen.add(id(tensor))
                        found.append(self._variable(layer, key, tensor))
        self._members = self._list_members()
        self.version += 1
        if "deepspeed" in sys.modules and any(hasattr(x.tensor, "ds_id") for x in self.parameters):
            self.is_flattened = True
        self.is_sharded = "torch.distributed.tensor" in sys.modules and any(
            is_distributed(each.tensor) for each in self.parameters
        )

    def _walk(self, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
        pending = [("", self._registered)]
        while pending:
            path, outer = pending.pop()
            module, wrappers = unwrap(outer)
            if id(module) in seen:
                continue
            seen.add(id(module))
            for name in map(wrapper_name, wrappers):
                self.has_compiled_parts |= name == "OptimizedModule"
                self.is_flattened |= name == "FullyShardedDataParallel"
            self.has_compiled_parts |= _is_compiled(module)
            yield path, module
            if children := _private.children(module).items():
                prefix = path and f"{path}."
                pending += [(prefix + k, x) for k, x in reversed(list(children)) if x is not None]

    def _variable(self, layer: Layer, key: str, tensor: Tensor) -> Variable:
        name = f"{self.name}_{layer.path}.{key}" if layer.path else f"{self.name}_{key}"
        variable = self._variables.get(name)
        if variable is None or variable.layer is not layer:
            variable = self._variables[name] = Variable(name, layer, key, tensor)
        elif variable.tensor is not tensor and (
            # Between passes FSDP can leave a gathered stand-in where the shard belongs.
            is_distributed(tensor) or not is_distributed(variable.tensor)
        ):
            variable.tensor = tensor
        return variable


def _is_compiled(module: nn.Module) -> bool:
    call: Any = vars(module).get(_private.CALL_SLOT)
    while hasattr(call, "displaced"):
        call = call.displaced
    return call is not None or _private.is_compiled(module.forward)
