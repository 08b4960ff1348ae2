"""Each source makes the values of one collection from the model."""

from smhook_xgb.sources.hyperparameters import Hyperparameters
from smhook_xgb.sources.importance import FeatureImportance
from smhook_xgb.sources.predictions import AverageShap, Classes, FullShap, Labels, Predictions
from smhook_xgb.sources.source import Source
from smhook_xgb.sources.trees import Trees, TreeSize

SOURCES: tuple[type[Source], ...] = (
    Hyperparameters,
    FeatureImportance,
    TreeSize,
    Trees,
    Predictions,
    Labels,
    Classes,
    AverageShap,
    FullShap,
)

__all__ = ["SOURCES", "Source"]
