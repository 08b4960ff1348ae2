"""What all rules want to know, worked out once for each step."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.looks import CALM, FIRST_LOOKS, WATCHFUL
from smhook.model.mode import Mode
from smhook.rules.curves import Curves, per_example
from smhook.rules.table import Layout, Table, whole_names
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.statistics import Array
from smhook.values.step import Step

_MOST_LAYOUTS = 64
_EVERY_STEP = frozenset({Kind.LOSS, Kind.METRIC, Kind.SIGNAL, Kind.SCALAR, Kind.TIMING})
_TRAINING = (Mode.TRAIN, Mode.GLOBAL)
_RIVALRY = "one model's loss runs through another that learns, as in a GAN or an actor-critic"
_MOTIONS = {
    "targets": "the loss's targets or inputs come from a network that learns or is refreshed",
    "choices": "the model's own outputs chose the data, as in reinforcement learning",
    "length": "the loss is a sum over ever more terms",
}
#: smdebug's name.
_FRAMEWORKS = {"keras": "tensorflow"}


def is_training(step: Step) -> bool:
    return step.mode in _TRAINING


def is_extra_look(step: Step) -> bool:
    """Whether `health` looked outside its schedule. Such looks may come on successive steps."""
    return names.EXTRA_LOOK in step.scalars


def place_of(step: Step) -> Step:
    """The step without its data, to keep for a later finding."""
    place = (step.global_step, step.mode, step.mode_step, step.wall_time)
    return Step(*place, step.worker, step.attempt, step.infos)


def noted(step: Step, kind: str) -> list[Mapping[str, Any]]:
    return [note.data for note in step.notes if note.kind == kind]


def turns_to_another_task(step: Step) -> bool:
    """Whether the loss jumps as other layers, another dataset or another optimizer take over."""
    own = (x for x in noted(step, names.SPIKE) if x["of"] == step.global_step)
    facts = {key: value for data in own for key, value in data.items()}
    signs = facts.get("swapped"), facts.get("is_new_dataset"), noted(step, names.OPTIMIZER)
    return "loss" in facts and any(signs) and not facts.get("weights")


def last_noted(step: Step, kind: str) -> Mapping[str, Any] | None:
    return next((note.data for note in reversed(step.notes) if note.kind == kind), None)


def at_line(facts: Mapping[str, Any]) -> str:
    """The script's line that a probe noted, to follow a word in a message."""
    return f" at {facts['line']}" if facts.get("line") else ""


def _has_facts(step: Step) -> bool:
    """A reader also shows the hook's own notes with their step, which the job does not."""
    return bool(step.notes) and any(note.kind in names.FACTS for note in step.notes)


def _has_tensors(step: Step) -> bool:
    """The profiler's batches come at any step, and must not use up a look."""
    return bool(step.tensors) and any(step.infos[x].kind is not Kind.TIMING for x in step.tensors)


def _has_rarer_numbers(step: Step) -> bool:
    return any(step.infos[name].kind not in _EVERY_STEP for name in step.scalars)


def has_only_timings(step: Step) -> bool:
    """Whether the step is stored only because the profiler was on."""
    for name in step.specs:
        if step.infos[name].kind is not Kind.TIMING:
            return False
    return bool(step.specs) and not _has_facts(step)


class RateJump(NamedTuple):
    step: int
    before: float
    after: float
    #: Whether the rate only came back to a value that it has had.
    is_restart: bool


class Context:
    """The attempt so far, up to and including the step that rules are being shown."""

    def __init__(self, framework: str = "") -> None:
        self._framework = _FRAMEWORKS.get(framework, framework)
        #: This step's finite losses, if it has them, and their names.
        self.training_loss: float | None = None
        self.validation_loss: float | None = None
        self.training_name: str | None = None
        self.validation_name: str | None = None
        #: The first training loss, the one before this step's, and a moving average.
        self.first_loss = self.previous_loss = self.level = math.nan
        self.peak_loss = -math.inf
        #: A booster's first and latest metric, if no round has lowered it. Else None.
        self.steady_rise: tuple[float, float] | None = None
        #: That average before each of the last few steps.
        self.levels: deque[float] = deque(maxlen=8)
        #: Whether training began before this attempt, so that its first loss says little.
        self.resumed = False
        self.learning_rate = self.peak_rate = math.nan
        #: The latest changes of the rate, each with its step.
        self.rates: deque[tuple[int, float]] = deque(maxlen=CALM + FIRST_LOOKS)
        self.is_warming_up = False
        self.rate_jump: RateJump | None = None
        #: A step's change in the weights beside their size, at the last look.
        self.pace = math.nan
        #: The examples in a batch, at the last look.
        self.batch_rows = math.inf
        self._batches_in_epoch = math.nan
        #: The most steps that have come between two of training, and those since the last.
        self.longest_validation = self.steps_since_training = 0
        #: The cross-entropy of guessing, if the loss is known to be a cross-entropy.
        self.chance = math.nan
        #: Why the loss is no measure of progress, if it is none. Rules about it are then skipped.
        self.loss_moves: str | None = None
        #: Whether the next look may yet show that it is none.
        self.loss_may_move = False
        #: Whether predictions are right more often than guesses; None if that is not known.
        self.beats_guessing: bool | None = None
        #: Whether this is a step whose tensors all rules look at. See `Rule.every_step`.
        self.is_looking = False
        #: False while a rule for all workers is shown another worker's step.
        self.is_chiefs = True
        #: The steps by which rules would like another look. The job takes them from here.
        self.wishes: dict[Mode, int] = {}
        self.curves = Curves()
        self._looks: dict[Mode, tuple[int, int]] = {}
        self._last_look = -1
        #: The names of the last step that had only the numbers of every step, and its curves.
        self._plain_names: tuple[str, ...] | None = None
        self._plain_curves: tuple[str | None, str | None] = (None, None)
        self.saw_trees = False
        self._outcomes = np.zeros(3)
        self._last_rise = 0.0
        self._trained = self._untrained = self._last_trained = 0
        self._latest_loss = math.nan
        self._output_variance = math.nan
        self._accuracy_is_high = False
        self._layouts: dict[object, Layout] = {}
        self._table: tuple[tuple[str, int], Table] | None = None
        self._weights: deque[Table] = deque(maxlen=2)
        self._earlier: dict[str, tuple[int, Table]] = {}

    def advance(self, step: Step) -> None:
        self.is_chiefs = True
        self.training_loss = self.validation_loss = self._table = None
        is_plain = not (step.blocks or step.tensors or step.notes)
        if is_plain and (key := tuple(step.scalars)) == self._plain_names:
            self.is_looking, (own, validation) = False, self._plain_curves
        else:
            self.is_looking = self._is_due(step)
            own, validation = curves = self.curves.choose(step)
            if is_plain and not _has_rarer_numbers(step):
                self._plain_names, self._plain_curves = key, curves
        if step.mode is Mode.EVAL:
            # A trainer may log its training loss at an epoch's end, after the validation.
            is_measured = own is not None and step.infos[own].kind is not Kind.SCALAR
            is_logged = validation is None and own is not None and "train" not in own
            own, validation = None, own if is_measured or is_logged else validation
        if validation is not None and math.isfinite(value := per_example(step, validation)):
            self.validation_loss, self.validation_name = value, validation
        untrained = step.global_step - step.mode_step - self._untrained
        if step.mode not in _TRAINING:
            self.steps_since_training = step.global_step - self._last_trained
            return
        if not self._trained:
            self.resumed = step.mode_step > 0
        elif untrained > self.longest_validation:
            self.longest_validation = untrained
        self._untrained += untrained
        self._last_trained, self.steps_since_training = step.global_step, 0
        self._trained += 1
        if own is not None and math.isfinite(value := per_example(step, own)):
            self.training_loss, self.training_name = value, own
            if self.first_loss != self.first_loss or (step.notes and turns_to_another_task(step)):
                self.first_loss = self.level = value
            self.previous_loss, self._latest_loss = self._latest_loss, value
            self.levels.append(self.level)
            self.level += 0.2 * (value - self.level)
            if value > self.peak_loss:
                self.peak_loss = value
        if self.curves.are_metrics and (self.steady_rise or self._trained == 1):
            self._follow_rise(self.validation_loss if own is None else self.training_loss, not own)
        rate = step.scalars.get(names.LEARNING_RATE)
        if rate is not None:
            self.is_warming_up = rate > self.peak_rate
            if rate > 3 * self.learning_rate > 0:
                is_restart = not self.is_warming_up
                self.rate_jump = RateJump(step.mode_step, self.learning_rate, rate, is_restart)
            if rate != self.learning_rate:
                self.rates.append((step.mode_step, rate))
            self.learning_rate = rate
            if not rate <= self.peak_rate:
                self.peak_rate = rate

    def _follow_rise(self, value: float | None, is_validation: bool) -> None:
        """A wrong sign adds a share of the error in each round, so that it rises ever faster."""
        if value is None:
            return
        first, latest = self.steady_rise or (value, value)
        # A rate that overshoots multiplies the error at once, and overfitting slows down.
        is_steady = first < value < 3 * first if self._trained == 2 else value >= latest > 0
        slows = is_validation and value < 2 * first and value - latest < self._last_rise
        self._last_rise = value - latest
        self.steady_rise = (first, value) if is_steady and not slows else None

    def advance_to_other(self, step: Step) -> None:
        """Another worker's step is looked at if the chief's was."""
        self.is_chiefs = False
        self.is_looking = _has_facts(step) or step.global_step == self._last_look

    def look_again(self, step: Step, within: int) -> None:
        """A rule has seen the first sign of a fault. Only inside the job does this have effect."""
        wished = self.wishes.get(step.mode, -1)
        latest = step.mode_step + within
        self.wishes[step.mode] = min(wished, latest) if wished > step.mode_step else latest

    def _is_due(self, step: Step) -> bool:
        if names.EXTRA_LOOK in step.scalars:
            self._last_look = step.global_step
            return True
        count, next_look = self._looks.get(step.mode, (0, 0))
        if count >= FIRST_LOOKS and step.mode_step < next_look:
            return _has_facts(step)
        if not (step.blocks or _has_tensors(step) or _has_rarer_numbers(step)):
            return _has_facts(step)
        self._looks[step.mode] = (count + 1, (step.mode_step // WATCHFUL + 1) * WATCHFUL)
        self._last_look = step.global_step
        return True

    def look_closer(self, step: Step) -> None:
        """Take in what a step has beside its loss."""
        if not is_training(step):
            return
        for note in step.notes:
            if note.kind == names.CLASSES:
                self._count_outcomes(step, np.array(note.data["counts"]))
            elif note.kind == names.MOVING_LOSS:
                self.loss_may_move = True
                self._excuse_loss(_MOTIONS.get(note.data["cause"]))
        self.saw_trees |= names.TREE_DEPTH in step.scalars
        if names.RIVALS in step.scalars:
            self._excuse_loss(_RIVALRY)
        if classes := step.scalars.get(names.CLASS_COUNT):
            self.chance = math.log(classes)
        self.batch_rows = step.scalars.get(names.BATCH_ROWS) or self.batch_rows
        self._batches_in_epoch = step.scalars.get(names.BATCHES, self._batches_in_epoch)
        if not (step.blocks or step.tensors):
            return
        table = self.table(step)
        layout = table.layout
        if len(layout.of(Kind.WEIGHT, Kind.BIAS)):
            self._weights.append(table)
        change, size = table.change[layout.matrices], table.l2[layout.matrices]
        if (change >= 0).any():
            self.pace = float(np.sqrt(np.nansum(change**2) / np.nansum(size**2)))
        outputs = layout.of(Kind.PREDICTION)
        for row in outputs:
            # Of an encoder and a head, only the later makes predictions.
            is_last = layout.infos[row].model == layout.infos[outputs[-1]].model
            if is_last and table.size[row] > 1:
                self._output_variance = float(table.std[row]) ** 2
                break

    def _excuse_loss(self, cause: str | None) -> None:
        if cause and not self.loss_moves:
            self.loss_moves = f"{cause}, so the loss need not fall or be smooth"

    def may_have_changed(self, parameter: str) -> bool:
        """Whether its values are hidden, or differ from the last look's, whoever changed them."""
        seen = [(x, x.layout.row[parameter]) for x in self._weights if parameter in x.layout.row]
        states = {(table.l2[row], table.mean[row]) for table, row in seen if table.l2[row] >= 0}
        return len(states) != 1

    def share_of_a_batch(self, step: Step) -> float:
        """How small this step's batch is, or may be, beside a usual one."""
        if (rows := step.scalars.get(names.BATCH_SIZE)) and rows < self.batch_rows < math.inf:
            return rows / self.batch_rows
        ends_epoch = (
            self._batches_in_epoch > 1 and not (step.mode_step + 1) % self._batches_in_epoch
        )
        return step.scalars.get(names.SHORT_BATCH, 1 / self.batch_rows if ends_epoch else 1.0)

    def worded(self, general: str, *, trees: str = "", **by_framework: str) -> str:
        """Advice in the terms of this job. `general` must be true of any neural network."""
        return trees if trees and self.has_trees else by_framework.get(self._framework, general)

    @property
    def has_trees(self) -> bool:
        return self._framework == "xgboost" or self.curves.are_metrics or self.saw_trees

    def _count_outcomes(self, step: Step, counts: Array) -> None:
        total, labels = counts.sum(), counts.sum(axis=1)
        self.chance = math.log(len(counts))
        wrong = total - counts.trace()
        self._accuracy_is_high = bool(wrong + 2 * (wrong + 1) ** 0.5 < 0.6 * (total - labels.max()))
        # How many these same predictions would get right if they ignored their inputs.
        by_luck = labels @ counts.sum(axis=0) / max(total, 1)
        kept = 0.8 if step.mode_step >= 2 * WATCHFUL else 0.5
        self._outcomes = kept * self._outcomes + (total, counts.trace(), by_luck)
        total, right, by_luck = self._outcomes
        error = math.sqrt(by_luck * (1 - by_luck / max(total, 1)))
        self.beats_guessing = bool(right > by_luck + max(3 * error, 0.15 * (total - by_luck)))

    @property
    def untrained_loss(self) -> float:
        """About the loss of a model that has learnt nothing."""
        if self.curves.are_metrics and (self.training_name or "").endswith("error"):
            return max(self.first_loss, 0.5)  # one tree already gets most examples right
        began_trained = self.resumed or (self.first_loss < 0.5 * self.chance and self.looks_trained)
        if began_trained and self.chance > abs(self.first_loss):
            return self.chance
        return abs(self.first_loss)

    @property
    def looks_trained(self) -> bool:
        """Whether the model's outputs explain more than they leave over, whenever it learnt to."""
        if self.beats_guessing is False or self._accuracy_is_high:
            return self._accuracy_is_high
        variance = self._output_variance
        # Beside the faint outputs of an untrained model, a minute loss is one that was scaled.
        explains = self.level < variance and (variance > 1 or self.level > 1e-3 * variance)
        return (
            explains and self.level < 1.5 * self.first_loss and not self.level > 0.7 * self.chance
        )

    @property
    def has_learnt(self) -> bool:
        """Whether training has plainly worked, so that small gradients may mean convergence.

        Where the loss cannot tell, the model has the benefit of the doubt after its first steps.
        """
        if self.loss_moves:
            return self._trained > FIRST_LOOKS
        fell = self.level < self.first_loss - 0.5 * abs(self.first_loss)
        return self.looks_trained or (fell and not 0.8 < self.level / self.chance < 1.2)

    def table(self, step: Step) -> Table:
        place = (step.worker, step.global_step)  # a user's rule may have a copy of the step
        if self._table is None or self._table[0] != place:
            whole = whole_names(step)
            key = (step.worker, whole, *(block.names for block in step.blocks))
            layout = self._layouts.get(key)
            if layout is None:
                if len(self._layouts) >= _MOST_LAYOUTS:
                    self._layouts.clear()
                measured = [name for block in step.blocks for name in block.names]
                layout = self._layouts[key] = Layout(step, [*measured, *whole])
            layout.read_specs(step)
            self._table = (place, Table(step, layout, whole))
            if is_training(step) and len(layout.of(Kind.WEIGHT, Kind.BIAS)):
                self._infer_changes(step, self._table[1])
        return self._table[1]

    def release(self) -> None:
        """Let go of the step, whose memory the hook reuses."""
        self._table = None

    def _infer_changes(self, step: Step, table: Table) -> None:
        """Without stored updates, compare with the last saved step."""
        if len(table.layout.of(Kind.UPDATE)):
            return
        then, earlier = self._earlier.get(step.worker, (0, None))
        self._earlier[step.worker] = (step.mode_step, table)
        if earlier is None or step.mode_step <= then:
            return
        for row in table.layout.of(Kind.WEIGHT, Kind.BIAS):
            old = earlier.layout.row.get(table.names[row], -1)
            now, before = table.samples.get(row), earlier.samples.get(old)
            if now is not None and before is not None and 0 < now.size == before.size:
                moved = np.linalg.norm(now - before) * math.sqrt(table.size[row] / now.size)
                moved = max(moved, abs(table.l2[row] - earlier.l2[old]))
                table.change[row] = moved / (step.mode_step - then)
            elif table.l2[row] == earlier.l2[old] and table.mean[row] == earlier.mean[old]:
                table.change[row] = 0.0
