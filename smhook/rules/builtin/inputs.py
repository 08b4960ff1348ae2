"""What the model is fed."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.looks import FIRST_LOOKS
from smhook.capture.open_step import OpenStep
from smhook.exceptions import ConfigError
from smhook.model.mode import Mode
from smhook.rules.context import is_extra_look, is_training, noted, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Numbers, Pattern
from smhook.rules.persistent import LONG_ENOUGH
from smhook.rules.probe import FedProbe, on_host
from smhook.rules.rule import NetworkRule, Rule
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.samples import sample_batch
from smhook.values.statistics import Array
from smhook.values.step import Step

_RAW_PIXELS = 20.0  # a root mean square that only values up to 255 reach
_SAME_LOOKS = 5
_MANY_BATCHES = 4  # with fewer, the batch may be the training split of an array
_STUCK_AFTER = 3  # repeats
_OWN_PART = "Give each loader worker its own seed and its own part of the data."


class BatchProbe(FedProbe):
    """The model's inputs on a training step, of the first micro-batch if there are several.

    `rows` is the batch size. `batches` is how many batches of this size the data is known
    to hold: 1 means that this is all of it. If that is slow to find out, `count(rows)` is
    asked instead: once, and only if a batch comes again and again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._checksum, self._repeats = -1, 0
        self._batches: dict[int, float | None] = {}

    def __call__(
        self,
        step: OpenStep,
        inputs: Sequence[Any],
        rows: int,
        batches: float | None = None,
        count: Callable[[int], float | None] | None = None,
    ) -> None:
        if step.mode is not Mode.TRAIN or not inputs:
            return

        def fingerprint(*samples: Array) -> None:
            checksum = 0
            for sample in samples:
                checksum = zlib.crc32(sample.tobytes(), checksum)
            # A sample of a sparse batch may be all zeros, like that of any other.
            if any(sample.size and sample.min() != sample.max() for sample in samples):
                step.probe(names.FINGERPRINT, checksum)
                step.probe(names.BATCH_ROWS, rows)
                self._repeats = self._repeats + 1 if checksum == self._checksum else 0
                self._checksum = checksum
                is_stuck = self._repeats >= _STUCK_AFTER and batches is None
                if is_stuck and count is not None and rows not in self._batches:
                    self._batches[rows] = count(rows)
                if (known := self._batches.get(rows) if is_stuck else batches) is not None:
                    step.probe(names.BATCHES, known)

        on_host(step, [sample_batch(each) for each in inputs[:4]], fingerprint)


@dataclass(kw_only=True, eq=False)
class CheckInputImages(NetworkRule):
    """Images reach the model's first layer without having been normalised, or rescaled twice."""

    threshold_mean: Amount | None = None
    threshold_samples: Count = 64
    regex: Pattern | None = None
    channel: int = 1

    needs = "a model input that is a batch of images"
    explains = (
        *("saturated_activation", "dead_relu", "weight_update_ratio", "half_precision_range"),
        *("vanishing_gradient", "loss_spike", "loss_not_decreasing", "confusion"),
    )

    def start(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._judged: set[str] = set()
        self._first_layers = (math.nan, math.nan)

    def observe(self, step: Step) -> Iterator[Finding]:
        table = self.context.table(step)
        layout = table.layout
        if f"{names.FIRST_IMAGES}max" in step.scalars:
            low, high = (step.scalars[names.FIRST_IMAGES + x] for x in ("min", "max"))
            self._first_layers = low, high
        rows = layout.chosen((), self.regex) if self.regex else layout.of(Kind.BATCH)
        for row in rows if is_training(step) else ():
            name, shape = table.names[row], layout.spec(row).shape
            if name in self._judged or not (self.regex or _is_images(table, row)):
                continue
            mean = self._mean(step, table, row)
            if math.isfinite(mean) and shape:
                sums = self._sums.setdefault(name, np.zeros(3))
                sums += shape[0] * np.array([1, mean, table.std[row]])
                if sums[0] >= self.threshold_samples:
                    self.has_data = True
                    self._judged.add(name)
                    yield from self._judge(step, table, row, *sums[1:] / sums[0])

    def _mean(self, step: Step, table: Table, row: int) -> float:
        """That of the channel furthest from 0, where the whole tensor tells them apart."""
        name = table.names[row]
        if name not in step.tensors or len(step.specs[name].shape) != 4 or not table.size[row]:
            return float(table.mean[row])
        channels = np.moveaxis(step.tensors[name], self.channel, 0)
        if len(channels) > 4:
            return float(table.mean[row])
        return float(max(channels.mean(axis=(1, 2, 3), dtype=np.float64), key=abs))

    def _judge(
        self, step: Step, table: Table, row: int, mean: float, std: float
    ) -> Iterator[Finding]:
        if self.threshold_mean is None:
            if finding := self._find_second_rescaling(step, table, row):
                yield finding
                return
            size = math.hypot(mean, std)
            outputs = table.rms[table.layout.of(Kind.OUTPUT)[:2]]
            is_rescaled_inside = (outputs < 0.05 * size).any() and not outputs[0] > 0.1 * size
            is_raw = size > _RAW_PIXELS or abs(mean) > max(3 * std, 2)
            if not is_raw or is_rescaled_inside:
                return
        elif abs(mean) <= self.threshold_mean:
            return
        yield self.finding(
            step,
            f"{table.names[row]} has a mean of {mean:.3g} and a deviation of {std:.3g}, with "
            f"values from {table.min[row]:.3g} to {table.max[row]:.3g}.",
            "Divide pixels by 255, then subtract the data's mean and divide by its deviation.",
            tensor=table.names[row],
        )

    def _find_second_rescaling(self, step: Step, table: Table, row: int) -> Finding | None:
        """It may come before the model, as one of its first layers, or inside `forward`."""
        chain, layer = [row, *table.layout.main_outputs[:8]], None
        place = next((x for x in range(len(chain) - 1) if _divides(table, *chain[x : x + 2])), None)
        if place is not None:
            row, made, *chain = chain[place:]
            layer = table.layout.infos[made].layer
            fault = f"{layer} scales them down as if they went up to 255"
        elif _is_faint(table.min[row], table.max[row]):
            fault, chain = "that is 1/255 of the usual range", chain[1:]
        elif _is_faint(*self._first_layers):
            fault = "the first layer with weights gets {:.3g} to {:.3g}".format(*self._first_layers)
            chain = []
        else:
            return None
        if chain and _are_alike(table, row, chain[0]) and table.std[chain[0]] > 0.7:
            return None  # a norm that is fitted to the data undoes it
        return self.finding(
            step,
            f"{table.names[row]} has values from {table.min[row]:.3g} to {table.max[row]:.3g}, and "
            f"{fault}. The images are rescaled twice, so they all look nearly the same.",
            "Divide the pixels by 255 only once. ToTensor does it, as do many pretrained models.",
            tensor=table.names[row],
            layer=layer,
        )


def _divides(table: Table, given: int, made: int) -> bool:
    """Whether values that are small already are scaled as raw pixels would be."""
    factor = table.std[given] / table.std[made]
    is_division = any(abs(factor / each - 1) < 0.01 for each in (255, 127.5))
    return is_division and _are_alike(table, given, made) and table.abs_max[given] < 3


def _are_alike(table: Table, row: int, other: int) -> bool:
    return table.layout.spec(row).shape == table.layout.spec(other).shape


def _is_faint(low: float, high: float) -> bool:
    """Pixels of up to 1/255, as they are or standardised. Each colour has its own black then."""
    is_black = -2.6 < low < high < (0.82 if low < -1.7 else 0.96) * low < -0.3
    return is_black or (low >= 0 and 0.8 < 255 * high < 1.001)


def _is_images(table: Table, row: int) -> bool:
    dtype, shape = table.layout.spec(row)
    if not ("float" in dtype or dtype == "uint8"):
        return False
    if len(shape) == 4:
        return bool(table.min[row] > -1e3)  # else an attention mask
    side = math.isqrt(math.prod(shape[1:]))
    is_square = len(shape) in (2, 3) and side >= 8 and side * side == math.prod(shape[1:])
    return is_square and table.min[row] == 0 and table.max[row] <= 256


@dataclass(kw_only=True, eq=False)
class NlpSequenceRatio(Rule):
    """Chosen tokens, such as padding, fill too much of the input."""

    tensor_regex: Pattern | None = None
    token_values: Numbers = (0,)
    token_thresholds_percent: Numbers = (50,)

    needs = "whole token inputs; `health` is enough for the token 0"
    by_default = False

    def __post_init__(self) -> None:
        limits, tokens = list(self.token_thresholds_percent), self.token_values
        if len(limits) not in (1, len(tokens)):
            raise ConfigError(f"{self.name}: give one threshold, or one for each of token_values.")
        self._limits = dict(zip(tokens, limits * len(tokens), strict=False))

    def observe(self, step: Step) -> Iterator[Finding]:
        table = self.context.table(step)
        layout = table.layout
        rows = layout.chosen((), self.tensor_regex)
        if self.tensor_regex is None:  # later integer inputs are masks and token types
            inputs = [*layout.of(Kind.BATCH), *layout.of(Kind.INPUT)]
            rows = np.array([row for row in inputs if "int" in layout.spec(row).dtype][:1], int)
        for row in rows:
            name = table.names[row]
            for token, limit in self._limits.items():
                if name in step.tensors:
                    count = float(np.count_nonzero(step.tensors[name] == token))
                else:
                    count = table.zeros[row] if token == 0 else np.nan
                percent = 100 * count / table.size[row]
                self.has_data |= bool(percent >= 0)
                if percent > limit:
                    yield self.finding(
                        step,
                        f"The token {token:g} is {percent:.0f}% of {name}, above {limit:g}%.",
                        "For padding, batch sequences of like length. For unknown words, check "
                        "the tokenizer and its vocabulary.",
                        tensor=name,
                    )


@dataclass(kw_only=True, eq=False)
class RepeatedBatch(NetworkRule):
    """The same data comes step after step, epoch after epoch, or from several ranks or workers."""

    needs = "`health` on five training steps"
    all_workers = True
    explains = ("overfit", "overtraining", "class_imbalance", "confusion")

    def start(self) -> None:
        self._chief: str | None = None
        self._at_step_0: float | None = None
        self._latest: tuple[int, float] = (-2, math.nan)
        self._began: Step | None = None
        self._looks = self._same = self._neighbours = self._repeats = self._shared = 0
        self._rows, self._batches = 0.0, math.nan
        #: How many other batches of this size came before the latest.
        self._others = 0
        #: Whether the stretch has an extra look, so that its looks may span only a few steps.
        self._is_hasty = False

    def observe(self, step: Step) -> Finding | None:
        for repeat in noted(step, names.REPEATS):
            return self.finding(step, *_describe_repeat(repeat))
        fingerprint = step.scalars.get(names.FINGERPRINT)
        if fingerprint is None:
            return None
        self._chief = self._chief or step.worker
        if step.worker != self._chief:
            return self._compare_ranks(step, fingerprint)
        if self.context.loss_moves:
            return None
        self._looks += 1
        self.has_data = self._looks >= _SAME_LOOKS
        rows, self._rows = self._rows, step.scalars[names.BATCH_ROWS]
        self._batches = step.scalars.get(names.BATCHES, math.nan)
        if step.mode_step == 0:
            self._at_step_0 = fingerprint
        (previous, earlier), self._latest = self._latest, (step.mode_step, fingerprint)
        if fingerprint == earlier:
            self._same += 1
            self._neighbours += step.mode_step == previous + 1
            self._is_hasty |= is_extra_look(step)
            self._ask_for_more(step)
            is_sure = self._batches >= _MANY_BATCHES or step.mode_step >= 50
            return self._judge_stretch() if is_sure else None
        self._others = self._others + 1 if rows == self._rows else 0
        neighbours = 0 if self._is_hasty else self._neighbours
        self._repeats += neighbours > 0
        began, times = self._began, neighbours + 1
        self._began, self._same, self._neighbours = place_of(step), 1, 0
        self._is_hasty = is_extra_look(step)
        if self._repeats == 2 and began is not None and times > 1:
            return self.finding(
                began,
                f"Each batch comes {times} times in a row.",
                _OWN_PART,
            )
        return None

    def conclude(self) -> Finding | None:
        if self.context.loss_moves:
            self.skip_reason = "where a network makes the data, a batch is often used several times"
            return None
        if self._same > 1 and self._batches < 2:
            self.skip_reason = "each batch is all of the data"
        elif self._same >= _SAME_LOOKS:
            self.skip_reason = "no data: too few saved steps to tell a repeat from short epochs"
        return self._judge_stretch()

    def _ask_for_more(self, step: Step) -> None:
        began = self._began
        if began and began.mode_step >= FIRST_LOOKS and not (self._is_long or self._may_be_sound):
            self.context.look_again(step, LONG_ENOUGH // 3 + 1)

    @property
    def _is_long(self) -> bool:
        """Some loops take several steps on each batch."""
        steps = self._latest[0] - self._began.mode_step if self._began else 0
        return self._same >= _SAME_LOOKS and (steps >= LONG_ENOUGH or not self._is_hasty)

    @property
    def _may_be_sound(self) -> bool:
        """Unshuffled epochs can put the same batch on every saved step, and then on step 0 too."""
        is_periodic = not self._neighbours and self._at_step_0 in (None, self._latest[1])
        return is_periodic or self._batches < 2

    def _judge_stretch(self) -> Finding | None:
        began, last = self._began, self._latest[0]
        if began is None or not self._is_long or self._may_be_sound:
            return None
        # Training on all the data at once looks the same, so a warning takes proof of more data.
        is_a_part = self._batches >= _MANY_BATCHES or self._others >= _MANY_BATCHES
        if not is_a_part and last - began.mode_step < 20:
            return None
        advice = "Make the loader's iterator once, outside the loop, and do not reseed inside it."
        return self.finding(
            began,
            f"The same batch of {self._rows:.0f} examples was fed on all {self._same} saved "
            f"steps from {began.mode_step} to {last}.",
            advice if is_a_part else f"If that is all of the data, nothing is wrong. {advice}",
            severity="warning" if is_a_part else "info",
        )

    def _compare_ranks(self, step: Step, fingerprint: float) -> Finding | None:
        is_shared = (step.mode_step, fingerprint) == self._latest
        self._shared = self._shared + 1 if is_shared else 0
        if self._shared != _SAME_LOOKS:
            return None
        return self.finding(
            step,
            f"{step.worker} gets the same batches as {self._chief}.",
            "Give each rank its own part of the data"
            + self.context.worded("", torch=" with a DistributedSampler")
            + ", unless these ranks share one model between them.",
        )


def _describe_repeat(facts: Mapping[str, Any]) -> tuple[str, str]:
    loader = f"the loader at {facts['line']}" if facts["line"] else "the loader"
    if facts["what"] == "order":
        return (
            f"The batches of steps {facts['first']} to {facts['again'] - 1} come in the same order "
            f"from step {facts['again']}, though {loader} is to shuffle them with {facts['by']}."
        ), (
            "Call its set_epoch(epoch) before each epoch."
            if facts["wants_epoch"]
            else "Seed once, before training. Look for a seed that is set again in each epoch or "
            "validation."
        )
    if facts["what"] == "workers":
        return (
            f"The {facts['workers']} workers of {loader} give the same data: of {facts['batches']} "
            f"batches, {facts['twins']} equal the one before."
        ), f"{_OWN_PART} An IterableDataset learns which worker it is from get_worker_info()."
    return (
        f"The workers of {loader} draw the same random numbers from {facts['generator']} "
        f"{'as each other' if facts['in_one_epoch'] else 'in each epoch'}, so augmentation repeats."
    ), "Seed it in worker_init_fn from torch.initial_seed(), which differs by worker and by epoch."
