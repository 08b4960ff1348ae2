"""Under incidents="full", keeps a spike's micro-batch with its weights and its targets."""

from smhook.adapter import OpenStep, Recorder
from smhook_torch.losses.rows import LossTerm
from smhook_torch.replay import archive
from smhook_torch.replay.rerun import obstacle_in
from smhook_torch.replay.tape import Tape

_MOST_SPIKES = 3


class KeptSpikes:
    def __init__(self, recorder: Recorder, tape: Tape) -> None:
        self._recorder, self._tape = recorder, tape
        self._sizes: list[float] = []

    def keep(
        self, step: OpenStep, size: float, micro_batch: int, rows: int, term: LossTerm | None
    ) -> str | None:
        """Returns the attachment's name. After the first few, only a far larger spike is kept."""
        calls = [
            each
            for each in self._tape.calls
            if each.micro_batch == micro_batch and each.outputs and each.grad_enabled
            if not each.model.root.is_loss
        ]
        has_room = len(self._sizes) < _MOST_SPIKES or size > 2 * max(self._sizes)
        if not (self._tape.thorough and calls and has_room):
            return None
        if obstacle := obstacle_in(calls[-1].model):
            message = f"A spike is stored without its batch and weights, because {obstacle}."
            archive.say(self._recorder, message)
            return None
        self._sizes.append(size)
        spike = {"term": term and term.describe(rows)}
        keep = self._recorder.guard("storing a spike's batch and weights", archive.store)
        return keep(self._recorder, f"spike-{step.global_step}.npz", calls[-1], None, None, spike)
