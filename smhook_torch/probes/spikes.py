"""Shows the spike probe each update's loss and norms, and at a spike its batch and weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import Floats, Mode, OpenStep
from smhook.probes import Jump, SpikeProbe, carrying_rows
from smhook_torch.probes.loaded import Loaded, LoadedBatches
from smhook_torch.probes.loss_rows import LossTerm, first_term
from smhook_torch.replay.spikes import KeptSpikes
from smhook_torch.replay.tape import Tape
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.tensors.nested import tensors_in

#: What a step may keep alive until its update: of scores, and of inputs.
MOST_HELD_BYTES, _MOST_INPUT_BYTES = 16 << 20, 1 << 20
_MOST_PASSES = 256


class _Pass(NamedTuple):
    """One micro-batch."""

    rows: int
    first_input: Tensor | None
    term: LossTerm | None


class Spikes(Observer):
    def __init__(self, job: Job, tape: Tape) -> None:
        self._job = job
        self.probe = SpikeProbe(job.recorder, lambda each: (each.name, each.layer.name))
        self._loaded, self._kept = LoadedBatches(job.recorder), KeptSpikes(job.recorder, tape)
        self._passes: list[_Pass] = []
        self._input: Tensor | None = None
        self._rows = self._usual_rows = self._held = 0
        self._judged: OpenStep | None = None
        job.signals.on_norms[:] = [self.probe.norms]

    def forward_began(self, call: Call) -> None:
        if self._rows:
            return
        if self._passes and (term := self._passes[-1].term):
            term.let_go_of_graph()
        first = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        if not isinstance(first, Tensor):
            first = next(iter(tensors_in((call.args, call.kwargs)).values()), None)
        if type(first) is Tensor and first.ndim and first.layout is torch.strided:
            self._rows = 0 if first.is_nested else first.shape[0]
            is_light = self._rows and first.nbytes <= _MOST_INPUT_BYTES and not first.requires_grad
            self._input = first if is_light else None

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        rows, first, self._rows, self._input = self._rows, self._input, 0, None
        if len(self._passes) > _MOST_PASSES:
            return
        term = first_term(roots) if rows and len(self._passes) < _MOST_PASSES else None
        if term is not None:
            if self._held + (size := term.saved[0].nbytes) > MOST_HELD_BYTES:
                term.let_go_of_scores(rows)
                first = None if first is None or first.is_floating_point() else first
            else:
                self._held += size
        self._passes.append(_Pass(rows, first, term))

    def before_update(self, optimizer: Optimizer) -> None:
        if (step := self._job.recorder.step) is not None:
            self._judge(step, are_weights_intact=True)

    def step_ending(self, step: OpenStep) -> None:
        if self._passes and step.mode is Mode.TRAIN:  # updated by hand, or skipped by a scaler
            self._judge(step, are_weights_intact=False)
        self._passes, self._input, self._rows, self._held = [], None, 0, 0

    def detach(self) -> None:
        self._loaded.stop()

    def _judge(self, step: OpenStep, are_weights_intact: bool) -> None:
        passes, self._passes, self._held = self._passes, [], 0
        probe, loss = self.probe, self._job.signals.backpropagated
        if step is self._judged or not isinstance(loss, float):
            return
        self._judged = step
        rows = sum([each.rows for each in passes])
        if (jump := probe.loss(step, loss)) is not None:
            facts = self._describe(passes, jump)
            if 2 * rows <= self._usual_rows and rows:
                facts["share"] = rows / self._usual_rows
            if are_weights_intact:
                facts["attachment"] = self._keep(step, passes, facts, jump)
            probe.batch(step, **facts)
        if probe.wants_weights is not None:
            probe.weights(step, self._measure_weights)
        self._usual_rows = rows
        self._loaded.step_is_over()

    def _describe(self, passes: list[_Pass], jump: Jump) -> dict[str, Any]:
        facts: dict[str, Any] = {"micro_batches": len(passes)}
        batches = [self._find(each) for each in passes]
        if batches and batches[0] and batches[-1]:
            facts["position"] = batches[0].position
            facts["batches"] = self._loaded.leading_up_to(batches[0], batches[-1])
        if (table := _sums_and_counts(passes)) is None:
            return facts
        (sums, counts), terms = table, [each.term for each in passes if each.term]
        is_alone = all(each.is_alone for each in terms)
        # Among several terms, the first may not be the one that jumped.
        if is_alone or abs(sums.sum() / counts.sum() - jump.value) < 0.25 * jump.size:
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
