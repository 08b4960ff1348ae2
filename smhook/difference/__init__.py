"""Where two runs, or two workers of one run, part."""

from smhook.difference.result import Comparison, Difference, Effect
from smhook.difference.search import NothingToCompare, diff

__all__ = ["Comparison", "Difference", "Effect", "NothingToCompare", "diff"]
