"""The kit for boosted trees: an adapter subclasses the hook and the model."""

from smhook.adapter.boosting.copies import sleeping_copy
from smhook.adapter.boosting.hook import BoostingHook
from smhook.adapter.boosting.model import BoostedModel, Data, Node, Score, Tree
from smhook.adapter.boosting.sheets import Sheets, locals_of, rows_of, sheet_of

__all__ = [
    "BoostedModel",
    "BoostingHook",
    "Data",
    "Node",
    "Score",
    "Sheets",
    "Tree",
    "locals_of",
    "rows_of",
    "sheet_of",
    "sleeping_copy",
]
