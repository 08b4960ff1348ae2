"""The inputs and outputs of layers."""

import contextlib
import functools
import itertools
import re
from typing import Any

from torch import Tensor

from smhook.adapter import HEALTH, Entry, Kind, Mode, OpenStep, Plan, naming, statistics
from smhook_torch import _private
from smhook_torch.models.model import Layer, Model
from smhook_torch.steps.job import Job
from smhook_torch.tensors import shards
from smhook_torch.tensors.nested import keyed_tensors_in
from smhook_torch.tensors.sampling import Sample, sample_of

INPUT, OUTPUT = "input", "output"
OF_LAYERS = frozenset({Kind.INPUT, Kind.OUTPUT})
KINDS = OF_LAYERS | {Kind.BATCH, Kind.PREDICTION, Kind.LABEL}

_LABEL_KEYWORDS = ("label", "labels", "target", "targets")
#: `health` measures this many of a step's forward passes through a model.
_HEALTH_PASSES = 4
#: Copies and samples of this many values in all may wait for the end of a pass.
_MOST_WAITING = 1 << 20
_AS_IT_IS = contextlib.nullcontext()

_Found = list[tuple[object, Tensor]]
_Held = tuple[Layer, str, _Found]


class Activations:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recorder = job.recorder
        #: How many tensors each side of each layer has had in this step.
        self._counts: dict[tuple[Layer, str], int] = {}
        self._passes: dict[Layer, int] = {}
        self._feeds_health = True
        #: Copies that wait until it is known which step they belong to.
        self._held: list[_Held] | None = None
        self._held_bytes = 0
        self._held_kinds: frozenset[Kind] = frozenset()
        self._stems: dict[str, Layer] = {}
        self._prefixed: dict[Model, bool] = {}
        self.are_selected = functools.lru_cache(maxsize=64)(self._are_selected)
        self._next_order = 0
        #: One call for all of a pass's tensors costs little more than a call for one.
        self._waiting: dict[Entry, Tensor | Sample] = {}
        self._waiting_values = 0
        self._is_in_pass = False

    def reset(self) -> None:
        if self._counts or self._passes:
            self._counts, self._passes, self._waiting = {}, {}, {}
        self._feeds_health = True

    def kinds(self, step: OpenStep) -> frozenset[Kind]:
        return step.plan.kinds if self._held is None else self._held_kinds

    def pass_began(self, layer: Layer) -> None:
        passes = self._passes[layer] = self._passes.get(layer, 0) + 1
        self._feeds_health = passes <= _HEALTH_PASSES
        self._is_in_pass = True

    def pass_ended(self) -> None:
        self._is_in_pass = False
        if self._waiting and (step := self._recorder.step) is not None:
            with _unseen_by_modes():
                self._measure_waiting(step)

    def capture(self, layer: Layer, side: str, value: Any) -> None:
        step = self._recorder.step
        if step is None or not (found := keyed_tensors_in(value)):
            return
        with _unseen_by_modes():
            if self._held is None:
                self._store(step, layer, side, found)
            else:
                self._hold(self._held, layer, side, [(key, _detached(x)) for key, x in found])

    def _hold(self, held: list[_Held], layer: Layer, side: str, found: _Found) -> None:
        self._held_bytes += sum(each.numel() * each.element_size() for _, each in found)
        if self._held_bytes <= self._recorder.settings.queue_bytes:
            held.append((layer, side, [(key, each.clone()) for key, each in found]))
        else:
            self._recorder.notice(
                "too much to hold",
                "Some inputs and outputs of the passes between two optimizers' updates are not "
                "stored: they exceed queue_bytes. Raise it.",
                unseen=OF_LAYERS,
                with_hook="Or use `with hook.step():`.",
            )

    def hold(self, step: OpenStep) -> None:
        """Keep copies from now on, of whatever this step or the next might want."""
        if self._held is None:
            self._held, self._held_bytes = [], 0
            self._held_kinds = step.plan.kinds | self._recorder.peek(Mode.TRAIN).kinds

    def take_held(self) -> list[_Held]:
        held, self._held = self._held, None
        return held or []

    def store_held(self, step: OpenStep, held: list[_Held]) -> None:
        for layer, side, found in held:
            self._store(step, layer, side, found)

    def _store(self, step: OpenStep, layer: Layer, side: str, found: _Found) -> None:
        first = self._counts.get((layer, side), 0)
        self._counts[layer, side] = first + len(found)
        plan, entries, tensors = step.plan, [], []
        is_beyond_health = not self._feeds_health and not layer.is_loss
        if is_beyond_health and not self.are_selected(plan, layer.model, with_root=True):
            return
        for position, (key, live) in enumerate(found):
            index, tensor = first + position, _detached(live)
            entry = layer.entries.get((side, index)) or self._declare(
                layer, side, index, position, key, tensor
            )
            request = plan.request(entry)
            if request is None or (is_beyond_health and not plan.is_selected(entry)):
                continue
            is_plain = type(tensor) is Tensor
            if not is_plain and shards.shard_of(tensor) is not None:
                self._recorder.skipped(entry, "it is split over several ranks")
                continue
            is_small = is_plain and tensor.numel() <= statistics.SAMPLED_ABOVE
            if is_small and (plan.health_due or not request.whole):
                self._waiting[entry] = tensor = tensor.clone()  # a later layer may change it
                self._waiting_values += tensor.numel()
            elif is_plain and _may_be_sampled(step, entry) and (sample := sample_of(tensor)):
                self._waiting[entry] = sample
                self._waiting_values += len(sample.values)
            else:
                entries.append(entry)
                tensors.append(tensor)
            if plan.health_due and side == OUTPUT and not layer.is_loss:
                self._job.observers.tell("layer_output", layer, entry, tensor)
        if entries:
            step.capture(entries, tensors)
        if self._waiting_values > _MOST_WAITING or not self._is_in_pass:
            self._measure_waiting(step)

    def _measure_waiting(self, step: OpenStep) -> None:
        waiting, self._waiting, self._waiting_values = self._waiting, {}, 0
        if waiting:
            step.capture(waiting, waiting.values())

    def _declare(
        self, layer: Layer, side: str, index: int, position: int, key: object, tensor: Tensor
    ) -> Entry:
        collections: tuple[str, ...] = ()
        is_label = side == INPUT and key in _LABEL_KEYWORDS
        if layer.is_loss and side == OUTPUT:
            # An unreduced loss can be large, so it follows the schedule, not every step.
            kind = Kind.LOSS if tensor.numel() == 1 else Kind.OUTPUT
            collections = ("losses",)
        elif layer.is_loss:
            is_label = is_label or (key is None and position == 1)
            kind, collections = (Kind.LABEL, ("inputs",)) if is_label else (Kind.INPUT, ())
        else:
            kind = naming.kind_of_tensor(side == OUTPUT, of_model=not layer.path)
            collections = ("labels",) if is_label and not layer.path else ()
        name = naming.name_of_tensor(self._stem(layer), side == OUTPUT, index)
        more: dict[str, Any] = {"module": layer.module, "collections": collections}
        if side == INPUT and layer.place.order is None:
            more["order"] = self._next_order  # a container's inputs come before its children's
        entry = layer.place.declare(self._recorder, name, kind, layer_type=layer.type, **more)
        layer.entries[side, index] = entry
        return entry

    def _stem(self, layer: Layer) -> str:
        """smdebug's, unless a model registered earlier has a layer of the same path."""
        if layer.stem is None:
            model = layer.model
            if model not in self._prefixed:
                earlier = itertools.takewhile(lambda other: other is not model, self._job.models)
                taken = {path for other in earlier for path in other.layers if path}
                self._prefixed[model] = not taken.isdisjoint(model.layers)
            stem = layer.path or model.name
            owner = self._stems.get(stem, layer)
            clashes = (owner.model, owner.path) != (model, layer.path)
            if clashes or (layer.path and self._prefixed[model]):
                stem = f"{model.name}_{stem}"
            self._stems[stem], layer.stem = layer, stem
        return layer.stem

    def _are_selected(self, plan: Plan, model: Model, with_root: bool = False) -> bool:
        """Whether a collection other than `health` wants some layer's tensors on this step."""
        kinds = KINDS if with_root else OF_LAYERS
        if kinds.isdisjoint(plan.kinds):
            return False
        catalog = self._recorder.catalog
        layers = [layer for layer in model.layers.values() if layer.path or with_root]
        for name in plan.collections - {HEALTH}:
            collection = catalog.collections[name]
            if kinds & catalog.kinds_of.get(name, frozenset()):
                return True
            for layer in layers if collection.has_members else ():
                if any(collection.has_layer(layer.module, kind) for kind in kinds):
                    return True
                for is_output, index in itertools.product((False, True), range(4)):
                    tensor = naming.name_of_tensor(self._stem(layer), is_output, index)
                    if tensor in collection.tensor_names or any(
                        re.search(pattern, tensor) for pattern in collection.include_regex
                    ):
                        return True
        return False

    def place(self, layer: Layer, order: int | None = None) -> None:
        """Give a layer its place in execution order: by default, the next."""
        if order is None:
            order, self._next_order = self._next_order, self._next_order + 1
        layer.place.layer_type = layer.type  # a lazy layer changes its class as it first runs
        layer.place.put_in_order(self._recorder, order)

    def place_the_rest(self, model: Model) -> None:
        """Layers that were not seen to run go with their parent, or in the order of definition."""
        saw_layers = any(x.path and x.place.order is not None for x in model.layers.values())
        for path, layer in model.layers.items():
            if layer.place.order is None and path:
                parent = model.layers[path.rpartition(".")[0]]
                self.place(layer, parent.place.order if saw_layers else None)
        if model.root.place.order is None:
            self.place(model.root)


def _unseen_by_modes() -> contextlib.AbstractContextManager[object]:
    """A mode such as selective checkpointing's would count our operations as the model's."""
    return _private.no_dispatch_modes() if _private.dispatch_modes() else _AS_IT_IS


def _may_be_sampled(step: OpenStep, entry: Entry) -> bool:
    """Only for `health`: a user's selection is exact, and a user's probe sees the tensor."""
    plan, is_output = step.plan, entry.info.kind in (Kind.OUTPUT, Kind.PREDICTION)
    is_health = plan.request(entry) == (False, statistics.HEALTH) and not plan.is_selected(entry)
    return is_output and is_health and step.viewer is None


def _detached(tensor: Tensor) -> Tensor:
    """TransformerEncoder nests its batch in evaluation. Padded, it has a shape again."""
    return tensor.detach().to_padded_tensor(0.0) if tensor.is_nested else tensor.detach()
