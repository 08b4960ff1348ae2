"""What the model makes of the data that the hook was given. In `cv`, the mean of the folds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from xgboost import Booster, DMatrix

from smhook.adapter import Kind, OpenStep
from smhook.probes import Probes
from smhook_xgb.ensemble import Ensemble
from smhook_xgb.given import Given
from smhook_xgb.sources.source import Source


class _OfData(Source):
    argument: ClassVar[str] = "validation_data"

    @property
    def data(self) -> DMatrix:
        matrix: DMatrix = getattr(self.given, self.argument)
        return matrix

    def obstacle(self) -> str | None:
        if getattr(self.given, self.argument) is None:
            return f"the hook has no {self.argument}"
        # XGBoost does not check this for SHAP values, and writes past the end of its buffer.
        columns, features = self.data.num_col(), len(self.ensemble.feature_names)
        if columns != features:
            return f"{self.argument} has {columns} features and the model has {features}"
        return None

    def predict(self, boosters: Sequence[Booster], **options: Any) -> NDArray[np.float64]:
        # The scikit-learn API names features where a DMatrix made from an array has no names.
        is_named = self.data.feature_names is not None and boosters[0].feature_names is not None
        each = [b.predict(self.data, validate_features=is_named, **options) for b in boosters]
        return np.asarray(np.mean(each, axis=0, dtype=np.float64))


class Predictions(_OfData):
    collections = ("predictions",)
    kind = Kind.PREDICTION

    def names(self) -> Iterable[str]:
        return self.collections

    def values(self) -> Mapping[str, Any]:
        # A booster keeps its margins for each DMatrix, and runs only the trees added since.
        return {"predictions": self.predict(self.ensemble.boosters).astype(np.float32)}


class Labels(_OfData):
    collections = ("labels",)
    kind = Kind.LABEL

    def obstacle(self) -> str | None:
        unlabelled = None if self.given.has_labels else "validation_data has no labels"
        return super().obstacle() or unlabelled

    def names(self) -> Iterable[str]:
        return self.collections

    def values(self) -> Mapping[str, Any]:
        labels, rows = self.data.get_label(), self.data.num_row()
        return {"labels": labels if labels.size == rows else labels.reshape(rows, -1)}


class Classes(_OfData):
    collections = ("health",)

    def obstacle(self) -> str | None:
        is_classifier = self.ensemble.objective.startswith(("binary:", "multi:"))
        return super().obstacle() if is_classifier and self.given.has_labels else "no class labels"

    def feed(self, probes: Probes, step: OpenStep) -> None:
        is_multiclass = self.ensemble.objective.startswith("multi:")
        scores = self.predict(self.ensemble.boosters, output_margin=is_multiclass)
        probes.classes(step, self.data.get_label(), scores)


class _Shap(_OfData):
    """A value for each feature, with a last axis for classes if there are several.

    SHAP values add up over trees, so each call explains only the trees that are new.
    """

    argument = "train_data"

    def __init__(self, ensemble: Ensemble, given: Given) -> None:
        super().__init__(ensemble, given)
        self._total: Any = 0.0
        self._rounds_explained = 0

    def obstacle(self) -> str | None:
        if self.ensemble.has_vector_leaves:
            return "XGBoost has no SHAP values for multi_output_tree"
        return super().obstacle()

    def names(self) -> Iterable[str]:
        return [f"{self.collections[0]}/{feature}" for feature in self.ensemble.feature_names]

    def values(self) -> Mapping[str, Any]:
        ensemble = self.ensemble
        if ensemble.only_appends:
            self._total += self._explain(ensemble.since(self._rounds_explained))
            self._rounds_explained = ensemble.rounds
        else:
            self._total = self._explain(ensemble.boosters)
        return dict(zip(self.names(), self._total.astype(np.float32), strict=True))

    def _explain(self, boosters: Sequence[Booster]) -> NDArray[np.float64]:
        """By feature, then row, then class. The bias is left out."""
        with_bias = self.predict(boosters, pred_contribs=True)
        return np.moveaxis(with_bias[..., :-1], -1, 0)


class FullShap(_Shap):
    collections = ("full_shap",)


class AverageShap(_Shap):
    collections = ("average_shap",)

    def _explain(self, boosters: Sequence[Booster]) -> NDArray[np.float64]:
        return np.asarray(super()._explain(boosters).mean(axis=1))
