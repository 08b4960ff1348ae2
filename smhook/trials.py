"""The reader, where smdebug's scripts look for it."""

from smhook.reader.tensor import Tensor
from smhook.reader.trial import StepState, Trial, create_trial

__all__ = ["StepState", "Tensor", "Trial", "create_trial"]
