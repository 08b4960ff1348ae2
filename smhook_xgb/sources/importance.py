from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from smhook.adapter import OpenStep
from smhook.probes import Probes
from smhook_xgb.ensemble import Ensemble
from smhook_xgb.given import Given
from smhook_xgb.sources.source import Source

_MEANS = {"gain": "total_gain", "cover": "total_cover"}


class FeatureImportance(Source):
    """`Booster.get_score` of each type, scaled to sum to 1. The folds of `cv` are pooled."""

    collections = ("feature_importance", "health")
    slices = True

    def __init__(self, ensemble: Ensemble, given: Given) -> None:
        super().__init__(ensemble, given)
        has_split_statistics = ensemble.has_trees and not ensemble.has_vector_leaves
        self._means = _MEANS if has_split_statistics else {}
        self._totals: dict[str, dict[str, float]] = {
            kind: defaultdict(float) for kind in ("weight", *self._means.values())
        }
        self._rounds_counted = 0

    def names(self) -> Iterable[str]:
        for kind in (*self._totals, *self._means):
            for feature in self.ensemble.feature_names:
                yield f"feature_importance/{kind}/{feature}"

    def values(self) -> Mapping[str, Any]:
        scores = self._of_trees() if self.ensemble.has_trees else self._of_coefficients()
        values = {}
        for kind, by_feature in scores.items():
            total = sum(by_feature.values()) or 1.0
            for feature, score in by_feature.items():
                values[f"feature_importance/{kind}/{feature}"] = score / total
        return values

    def feed(self, probes: Probes, step: OpenStep) -> None:
        if self._means:
            probes.importance(step, self._totals["total_gain"], len(self.ensemble.feature_names))

    def _of_trees(self) -> dict[str, dict[str, float]]:
        added = [
            (totals, booster.get_score(importance_type=kind))
            for booster in self.ensemble.since(self._rounds_counted)
            for kind, totals in self._totals.items()
        ]
        self._rounds_counted = self.ensemble.rounds
        for totals, scores in added:
            for feature, score in scores.items():
                totals[feature] += score  # type: ignore[operator]  # a list only for gblinear
        splits = self._totals["weight"]
        return self._totals | {
            mean: {feature: self._totals[total][feature] / splits[feature] for feature in splits}
            for mean, total in self._means.items()
        }

    def _of_coefficients(self) -> dict[str, dict[str, float]]:
        sizes: dict[str, float] = defaultdict(float)
        for booster in self.ensemble.boosters:
            for feature, coefficients in booster.get_score(importance_type="weight").items():
                sizes[feature] += float(np.abs(coefficients).sum())
        return {"weight": sizes}
