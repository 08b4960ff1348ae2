"""The registered blocks and parameters, and what their tensors are called."""

from collections.abc import Iterator
from dataclasses import dataclass

from mxnet import gluon
from mxnet.ndarray import NDArray

from smhook.adapter import Entry, Kind, Place, Recorder, naming
from smhook_mx import _private

#: `nn.Activation` is one class for all of these; the rules know them by PyTorch's names.
_ACTIVATION_TYPES = {
    "relu": "ReLU",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "softsign": "Softsign",
}


@dataclass(eq=False)
class Layer:
    block: gluon.Block
    #: What its tensors' names start with.
    name: str
    #: Its path among the model's children, such as "features.0"; None for the model itself.
    path: str | None
    model: str
    has_run: bool = False

    def __post_init__(self) -> None:
        self.is_loss = isinstance(self.block, gluon.loss.Loss)
        is_activation = isinstance(self.block, gluon.nn.Activation)
        self.activation: str | None = _private.activation(self.block) if is_activation else None
        layer_type = _ACTIVATION_TYPES.get(self.activation or "", type(self.block).__name__)
        self.place = Place(self.path, layer_type, self.model, 0)

    @property
    def order(self) -> int:
        return self.place.order or 0

    def is_within(self, other: "Layer") -> bool:
        prefix = "" if other.path is None else f"{other.path}."
        return self.model == other.model and (self.path or "").startswith(prefix)


@dataclass(eq=False)
class Parameter:
    gluon_parameter: gluon.Parameter
    layer: Layer
    value: Entry
    gradient: Entry
    update: Entry

    @property
    def is_buffer(self) -> bool:
        return self.value.info.kind is Kind.BUFFER

    @property
    def is_trainable(self) -> bool:
        return bool(self.gluon_parameter.grad_req != "null")

    @property
    def copies(self) -> list[NDArray]:
        """One for each device; none while initialisation is deferred."""
        return _private.copies(self.gluon_parameter) or []

    @property
    def gradients(self) -> list[NDArray]:
        return _private.gradients(self.gluon_parameter) or []

    @property
    def has_fresh_gradient(self) -> bool:
        """Whether a backward pass has reached it since a Trainer last updated it."""
        return bool(self.gradients) and any(_private.is_fresh(copy) for copy in self.copies)

    @property
    def trainer(self) -> gluon.Trainer | None:
        """The latest that was made with it."""
        return _private.trainer(self.gluon_parameter)

    def is_held_by(self, trainer: gluon.Trainer | None) -> bool:
        if trainer is self.trainer or trainer is None:
            return trainer is self.trainer
        index = _private.places(trainer).get(self.gluon_parameter.name)
        return index is not None and _private.held(trainer)[index] is self.gluon_parameter


class Models:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: By the `id` of their block, and of their Gluon parameter.
        self.layers: dict[int, Layer] = {}
        self.parameters: dict[int, Parameter] = {}
        self._roots: list[Layer] = []
        self._names: set[str] = set()
        self._executed: list[Layer] = []
        self._is_reordered = False

    def register(self, block: gluon.Block, name: str | None) -> None:
        if id(block) not in self.layers:
            name = naming.claim(name or block.name or type(block).__name__.lower(), self._names)
            root = self.layers[id(block)] = Layer(block, name, None, name)
            self._roots.append(root)
        self.scan()

    def scan(self) -> None:
        """Take in the blocks and parameters that are new since the last time."""
        known = len(self.layers), len(self.parameters)
        for root in self._roots:
            for path, block in _descendants(root.block, None):
                layer = self.layers.get(id(block))
                if layer is None:
                    name = naming.claim(block.name or type(block).__name__.lower(), self._names)
                    layer = self.layers[id(block)] = Layer(block, name, path, root.model)
                for each in (*_private.own_parameters(block).values(), *block.params.values()):
                    if id(each) not in self.parameters:
                        self.parameters[id(each)] = self._declare(each, layer)
        self._is_reordered |= known != (len(self.layers), len(self.parameters))

    def has_run(self, layer: Layer) -> None:
        if not layer.has_run:
            layer.has_run = self._is_reordered = True
            self._executed.append(layer)

    def trainers(self) -> list[gluon.Trainer]:
        """Those that hold a trainable parameter of ours."""
        parameters = [each.gluon_parameter for each in self.parameters.values()]
        trainers = [_private.trainer(each) for each in parameters if each.grad_req != "null"]
        return [trainer for trainer in dict.fromkeys(trainers) if trainer is not None]

    def are_trained_by(self, trainer: gluon.Trainer) -> bool:
        return any(id(each) in self.parameters for each in _private.held(trainer))

    def settle_order(self) -> None:
        """Number the layers as they first finished; those never seen to run, as defined."""
        if not self._is_reordered:
            return
        self._is_reordered = False
        defined = (block for root in self._roots for _, block in _descendants(root.block, None))
        in_order = dict.fromkeys([*self._executed, *(self.layers[id(x)] for x in defined)])
        for order, layer in enumerate(in_order):
            layer.place.put_in_order(self._recorder, order)

    def tensor(self, layer: Layer, is_output: bool, index: int, position: int) -> Entry:
        """`index` counts on over a step's calls of the layer; `position` is within one call."""
        name, kind = naming.name_of_tensor(layer.name, is_output, index), Kind.LOSS
        if not layer.is_loss:
            kind = naming.kind_of_tensor(is_output, of_model=layer.path is None)
        elif not is_output:
            kind = Kind.LABEL if position == 1 else Kind.INPUT
        return layer.place.declare(self._recorder, name, kind, module=layer.block)

    def _declare(self, parameter: gluon.Parameter, layer: Layer) -> Parameter:
        name = naming.claim(parameter.name, self._names)
        kinds = _kind_of_parameter(parameter), Kind.GRADIENT, Kind.UPDATE
        entries = (layer.place.derive(self._recorder, name, kind) for kind in kinds)
        return Parameter(parameter, layer, *entries)


def _descendants(block: gluon.Block, path: str | None) -> Iterator[tuple[str | None, gluon.Block]]:
    """Children before their parent, which is the order in which they finish."""
    for key, child in _private.children(block).items():
        yield from _descendants(child, key if path is None else f"{path}.{key}")
    yield path, block


def _kind_of_parameter(parameter: gluon.Parameter) -> Kind:
    is_statistic = parameter.name.endswith(("_mean", "_var")) and parameter.grad_req == "null"
    is_constant = isinstance(parameter, gluon.Constant) or not _private.is_differentiable(parameter)
    if is_statistic or is_constant:
        return Kind.BUFFER
    return naming.kind_of_parameter(parameter.name.rpartition("_")[2])
