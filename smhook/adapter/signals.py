"""The numbers of every step, under the names by which the rules know them."""

from typing import Any

from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.values import names
from smhook.values.info import Kind, Shard, Spec

_SPECS = {dtype: Spec(dtype, ()) for dtype in ("float32", "float64")}


class Signals:
    """A value is a Python number, or a one-element tensor on a device, which is not waited for."""

    #: A metric must not take one of these.
    NAMES = frozenset({names.LOSS, names.LEARNING_RATE, names.LOSS_SCALE, names.UPDATE_SKIPPED})

    def __init__(self, recorder: Recorder, dtype: str = "float64") -> None:
        self._recorder = recorder
        self._dtype = dtype
        self._scaling: tuple[OpenStep | None, Any, Any] = (None, None, False)

    def loss(self, step: OpenStep, loss: Any, dtype: str | None = None) -> None:
        """The step's total so far, without any loss scale. `record_loss` beats it."""
        if step.recorded_loss is None:
            self.store(step, names.LOSS, loss, Kind.LOSS, dtype)

    def batch_size(self, step: OpenStep, examples: float) -> None:
        """Only where the loss is a sum over the batch."""
        self.store(step, names.BATCH_SIZE, examples)

    def gradient_norm(self, step: OpenStep, norm: Any, is_sharded: bool = False) -> None:
        """Unscaled, and before clipping. A sharded model's is that of this rank's part."""
        entry = self._recorder.declare(names.GRADIENT_NORM, Kind.SIGNAL) if is_sharded else None
        if entry is not None and entry.info.shard is None:
            worker = self._recorder.worker
            shard = Shard((worker.rank or 0,), (worker.world_size,), is_norm=True)
            self._recorder.catalog.amend(entry, shard=shard)
        self.store(step, names.GRADIENT_NORM, norm)

    def learning_rate(self, step: OpenStep, rate: Any, optimizer: int = 0, group: int = 0) -> None:
        self.store(step, self.name_of_rate(optimizer, group), rate)

    @staticmethod
    def name_of_rate(optimizer: int, group: int = 0) -> str:
        """Both count from 0. As a second model does, a second optimizer gets `_2`."""
        name = f"{names.LEARNING_RATE}_{optimizer + 1}" if optimizer else names.LEARNING_RATE
        return f"{name}/{group}" if group else name

    def scaling(self, step: OpenStep, scale: Any, was_skipped: Any) -> None:
        """After each update under a loss scaler. Of several, the least scale and any skip count."""
        earlier, least, any_skipped = self._scaling
        if earlier is step:
            was_skipped = bool(was_skipped or any_skipped)
            scale = min(scale, least) if isinstance(scale, float | int) else scale
        self._scaling = (step, scale, was_skipped)
        self.store(step, names.LOSS_SCALE, scale)
        self.store(step, names.UPDATE_SKIPPED, was_skipped)

    def specs_for(self, step: OpenStep, dtypes: dict[str, str]) -> dict[str, Spec] | None:
        """For `OpenStep.scalars`: those that the plan asks for. None if any is new."""
        entries = self._recorder.catalog.entries
        if not dtypes.keys() <= entries.keys():
            return None
        return {name: _SPECS[x] for name, x in dtypes.items() if step.plan.request(entries[name])}

    def store(
        self,
        step: OpenStep,
        name: str,
        value: Any,
        kind: Kind = Kind.SIGNAL,
        dtype: str | None = None,
    ) -> None:
        entry = self._recorder.catalog.entries.get(name) or self._recorder.declare(name, kind)
        if type(value) is not float and self._recorder.backend.owns(value):
            step.capture([entry], [value])
        else:
            step.scalar(entry, float(value), _SPECS[dtype or self._dtype])
