"""A named group of tensors that share a schedule and reductions."""

import copy
import weakref
from collections.abc import Iterable
from typing import Annotated, Any

from smhook.config import checks
from smhook.config.reductions import ReductionConfig, as_reduction_config
from smhook.config.schedule import SaveConfig, as_save_config
from smhook.exceptions import ConfigError
from smhook.values.info import Kind

#: Each is checked whenever it is assigned.
ATTRIBUTES: dict[str, Any] = {
    "include_regex": list[checks.Regex],
    "tensor_names": set[str],
    "reduction_config": Annotated[Any, as_reduction_config],
    "save_config": Annotated[Any, as_save_config],
    "save_histogram": bool,
}


class CollectionKeys:
    """The built-in collections' names, as smdebug's scripts spell them."""

    ALL, DEFAULT, HEALTH = "all", "default", "health"
    WEIGHTS, BIASES, GRADIENTS = "weights", "biases", "gradients"
    INPUTS, OUTPUTS, LAYERS = "inputs", "outputs", "layers"
    PREDICTIONS, LABELS, LOSSES, METRICS = "predictions", "labels", "losses", "metrics"
    SCALARS, SM_METRICS = "scalars", "sm_metrics"
    OPTIMIZER_VARIABLES = "optimizer_variables"
    HYPERPARAMETERS, FEATURE_IMPORTANCE, TREES = "hyperparameters", "feature_importance", "trees"
    AVERAGE_SHAP, FULL_SHAP = "average_shap", "full_shap"


class Collection:
    """Tensors chosen by name, by pattern (an unanchored search) or by layer.

    A `save_config` or `reduction_config` of None means the hook's. Assigning to an attribute
    takes effect at the next step.
    """

    #: Counts changes to any collection, so that a hook can notice one with a single comparison.
    edits = 0

    def __init__(
        self,
        name: str,
        include_regex: Iterable[str] | None = None,
        tensor_names: Iterable[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | None = None,
        save_histogram: bool = True,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A collection's name must be a non-empty string, not {name!r}.")
        self.name = name
        self.include_regex: list[str] = checks.strings("include_regex", include_regex)
        self.tensor_names: set[str] = set(checks.strings("tensor_names", tensor_names))
        self.reduction_config = reduction_config
        self.save_config = save_config
        self.save_histogram = save_histogram
        self._layers: list[tuple[weakref.ref[Any], frozenset[Kind]]] = []

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in ATTRIBUTES:
            value = checks.checked(attribute, value, ATTRIBUTES[attribute])
        super().__setattr__(attribute, value)
        Collection.edits += 1

    def include(self, regex: str | Iterable[str]) -> None:
        self.include_regex = self.include_regex + checks.strings("include", regex)

    def add_tensor_name(self, name: str) -> None:
        self.tensor_names = self.tensor_names | {name}

    def add_module_tensors(self, module: Any, inputs: bool = False, outputs: bool = True) -> None:
        """Add a layer's inputs, its outputs or both."""
        kinds = (Kind.INPUT, Kind.BATCH) * inputs + (Kind.OUTPUT, Kind.PREDICTION) * outputs
        self._layers = [*self._layers, (weakref.ref(module), frozenset(kinds))]

    add_block_tensors = add_module_tensors
    add_keras_layer = add_module_tensors

    def restate(self, before: "Collection", after: "Collection") -> None:
        """Follow a change in the settings, keeping what the script itself set."""
        own = [pattern for pattern in self.include_regex if pattern not in before.include_regex]
        self.include_regex = list(dict.fromkeys([*after.include_regex, *own]))
        self.tensor_names = self.tensor_names - before.tensor_names | after.tensor_names
        for attribute in ("reduction_config", "save_config", "save_histogram"):
            if getattr(self, attribute) == getattr(before, attribute):
                setattr(self, attribute, copy.deepcopy(getattr(after, attribute)))

    @property
    def has_members(self) -> bool:
        return bool(self.include_regex or self.tensor_names or self._layers)

    def has_layer(self, layer: object, kind: Kind) -> bool:
        return any(kind in kinds and ref() is layer for ref, kinds in self._layers)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layers": []}

    def __repr__(self) -> str:
        return f"Collection({self.name!r}, include_regex={self.include_regex})"
