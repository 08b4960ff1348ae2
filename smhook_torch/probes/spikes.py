"""Shows the spike probe each update's loss and norms, and at a spike its batch and weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import Floats, Mode, OpenStep
from smhook.probes import Jump, Probes, SpikeProbe, carrying_rows
from smhook_torch.losses.rows import Held, LossTerm, first_term
from smhook_torch.probes.loaded import Loaded, LoadedBatches
from smhook_torch.probes.renewals import Overwrites
from smhook_torch.replay.spikes import KeptSpikes
from smhook_torch.replay.tape import Tape
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.tensors.nested import tensors_in
from smhook_torch.tensors.shards import is_ordinary

#: What a step may keep alive until its update: of scores, and of inputs.
MOST_HELD_BYTES, _MOST_INPUT_BYTES = 16 << 20, 1 << 20
_MOST_PASSES = 256


class _Pass(NamedTuple):
    """One micro-batch."""

    rows: int
    first_input: Tensor | None
    term: LossTerm | None


class Spikes(Observer):
    def __init__(self, job: Job, tape: Tape, probes: Probes, overwrites: Overwrites) -> None:
        self._overwrites = overwrites
        self._job, self._signals, self._probes = job, job.signals, probes
        #: The rows of the last step's batch, and the open step's as a share, if it is short.
        self._rows, self._share = 0, 1.0
        #: The values in the open step's first input, and in a usual one.
        self._size = self._usual_size = 0.0
        self.probe = SpikeProbe(job.recorder, lambda each: (each.name, each.layer.name))
        self._loaded, self._kept = LoadedBatches(job.recorder), KeptSpikes(job.recorder, tape)
        self.epochs = self._loaded.epochs
        #: The step's backward passes so far, and those of the step before.
        self._count = self._usual_count = 0
        self._passes: list[_Pass] = []
        self._held_bytes = 0
        #: A step's only pass is not put in order unless it turns out to be a spike.
        self._only: tuple[Call | None, Held | None] | None = None
        self._call: Call | None = None
        self._judged: OpenStep | None = None
        job.signals.on_norms = self.probe.norms

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        self._count += 1
        is_only = self._count == self._usual_count == 1
        if is_only and type(loss := self._signals.loss) is float and self.probe.is_calm(loss):
            return  # on the host, the loss is known already
        held = first_term(roots) if self._count <= _MOST_PASSES else None
        if is_only and (held is None or held[0].nbytes <= MOST_HELD_BYTES):
            self._only = self._job.call, held
        elif self._count <= _MOST_PASSES:
            self._add_only_pass()
            self._add_pass(self._job.call, held)

    def before_update(self, optimizer: Optimizer | None) -> None:
        """Without an optimizer the update is over: it was made by hand, or skipped."""
        step, probe, loss = self._job.recorder.step, self.probe, self._signals.loss
        loss = loss if type(loss) is float else self._signals.backpropagated
        if step is not self._judged and step is not None and type(loss) is float:
            self._judged = step
            self._count_rows(step)
            if (jump := probe.loss(step, loss)) is not None:
                self._add_only_pass()
                passes = self._passes if len(self._passes) == self._count else []
                facts = self._describe(passes, jump)
                if optimizer is not None:
                    facts["attachment"] = self._keep(step, passes, facts, jump)
                    self._overwrites.show(step)
                probe.batch(step, **facts)
            if probe.wants_weights is not None:
                rate = optimizer.param_groups[0].get("lr", 0) if optimizer else 0
                probe.weights(step, float(rate), self._measure_weights)
        if self._count != self._usual_count and self._count:
            self._usual_count = self._count
            self._loaded.expect(self._count)
        self._count = self._held_bytes = 0
        self._passes, self._only, self._call = [], None, None

    def passes_over(self, step: OpenStep) -> None:
        if self._count:
            self._judged = self._judged if step.mode is Mode.TRAIN else step
            self.before_update(None)

    def detach(self) -> None:
        self._loaded.stop()

    def _count_rows(self, step: OpenStep) -> None:
        """An epoch's last batch may be a few examples, whose mean loss says little."""
        call, self._share = self._job.call, 1.0
        first = call and (call.args[0] if call.args else next(iter(call.kwargs.values()), None))
        if isinstance(first, Tensor) and first.ndim and not first.is_nested:
            usual, self._rows = self._rows, first.shape[0]
            self._usual_size += 0.25 * (self._size - self._usual_size)
            self._size = first.numel()
            if 0 < 2 * self._rows <= usual:
                self._share = self._rows / usual
                self._probes.short_batch(step, self._share)

    def _add_only_pass(self) -> None:
        only, self._only = self._only, None
        if only is not None:
            self._add_pass(*only)

    def _add_pass(self, call: Call | None, held: Held | None) -> None:
        first = next(iter(tensors_in((call.args, call.kwargs)).values()), None) if call else None
        is_new, self._call = call is not self._call, call  # or else a second loss of the same rows
        if not (is_new and is_ordinary(first) and first.ndim):
            self._passes.append(_Pass(0, None, None))
            return
        rows, term = len(first), held and LossTerm.of(held)
        is_light = not first.requires_grad and first.nbytes <= _MOST_INPUT_BYTES
        self._held_bytes += (held[0].nbytes if held else 0) + (first.nbytes if is_light else 0)
        if self._held_bytes > MOST_HELD_BYTES:
            is_light &= not first.is_floating_point()
            if term:
                term.let_go_of_scores(rows)
        self._passes.append(_Pass(rows, first if is_light else None, term))

    def _describe(self, passes: list[_Pass], jump: Jump) -> dict[str, Any]:
        facts: dict[str, Any] = {"micro_batches": len(passes), "share": self._share}
        batches = [self._find(each) for each in passes]
        if batches and batches[0] and batches[-1]:
            facts["position"] = batches[0].position
            facts["batches"] = self._loaded.leading_up_to(batches[0], batches[-1])
            facts["is_new_dataset"] = not batches[0].position and self.epochs.has_new_dataset()
        table = _sums_and_counts(passes)
        mean = math.nan if table is None else table[0].sum() / table[1].sum()
        if self._usual_size and not math.isclose(mean, jump.value, rel_tol=0.1):  # it may be a sum
            facts["growth"] = self._size / self._usual_size
        if table is None:
            return facts
        (sums, counts), terms = table, [each.term for each in passes if each.term]
        is_alone = all(each.is_alone for each in terms)
        # Among several terms, the first may not be the one that jumped.
        if is_alone or abs(mean - jump.value) < 0.25 * jump.size:
            facts["rows"] = carrying_rows(sums / np.where(counts > 0, counts, 1), counts, jump)
            is_plain = all(x.is_of_labels and x.weights is None for x in terms) and is_alone
            facts["is_of_labels"] = is_plain and len(self._job.optimizers) == 1
            indices = [x for each in map(_indices, passes, batches) for x in each]
            for row in facts["rows"]["worst"]:
                row.update({} if indices[row["row"]] is None else {"index": indices[row["row"]]})
        return facts

    def _find(self, part: _Pass) -> Loaded | None:
        tensors = part.first_input, part.term.target if part.term else None
        return self._loaded.find([x for x in tensors if part.rows and x is not None], part.rows)

    def _keep(
        self, step: OpenStep, passes: list[_Pass], facts: dict[str, Any], jump: Jump
    ) -> str | None:
        """The micro-batch with the worst row."""
        if not passes:
            return None
        row = facts["rows"]["worst"][0]["row"] if "rows" in facts else 0
        place = int(np.searchsorted(np.cumsum([each.rows for each in passes]), row, "right"))
        rows, _, term = passes[place := min(place, len(passes) - 1)]
        return self._kept.keep(step, jump.size, place, rows, term)

    def _measure_weights(self) -> dict[str, float]:
        backend, variables = self._job.recorder.backend, self._job.variables.parameters
        (norms,) = backend.fetch([backend.reduce([x.tensor for x in variables], ("l2",))])
        return dict(zip([each.name for each in variables], norms[:, 0].tolist(), strict=True))


def _sums_and_counts(passes: list[_Pass]) -> Floats | None:
    tables = [each.term.by_row(each.rows) if each.term else None for each in passes]
    arrays = [each.cpu().double().numpy() for each in tables if each is not None]
    if not arrays or len(arrays) < len(passes):
        return None
    table: Floats = np.concatenate(arrays, axis=1)
    return table if np.isfinite(table).all() and (table[1] >= 0).all() and table[1].any() else None


def _indices(part: _Pass, batch: Loaded | None) -> Sequence[int | None]:
    indices = batch.indices() if batch else None
    return indices if indices and len(indices) == part.rows else [None] * part.rows
