"""The reader, where smdebug's scripts look for it."""

from smhook.reader.step_axis import StepState
from smhook.reader.tensor import Tensor
from smhook.reader.trial import Trial, create_trial

__all__ = ["StepState", "Tensor", "Trial", "create_trial"]
