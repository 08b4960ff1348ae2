"""A model that gives every example the same output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.builtin.shapes import MISLED
from smhook.rules.context import noted
from smhook.rules.finding import Finding
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.probe import FedProbe, on_host
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.samples import sample_batch
from smhook.values.statistics import Array
from smhook.values.step import Step

_FIRST_LOOKS, _THEN_EVERY = 12, 4
_PLAIN_LOOKS = 3


class OutputProbe(FedProbe):
    """A training pass's inputs and real-valued outputs, an example a row, if `is_wanted`.

    `layer` made the first output, and `function` is its activation.
    """

    def __init__(self) -> None:
        super().__init__()
        self._asked, self._is_constant = 0, False

    def is_wanted(self) -> bool:
        self._asked += 1
        return self._is_constant or self._asked <= _FIRST_LOOKS or not self._asked % _THEN_EVERY

    def __call__(
        self,
        step: OpenStep,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        layer: str | None,
        function: str | None,
    ) -> None:
        rows = outputs[0].shape[0] if outputs else 0
        inputs = [each for each in inputs if each.shape[0] == rows][:2]
        if rows < 2 or not inputs:
            return

        def judge(*samples: Array) -> None:
            if not any((each != each[0]).any() for each in samples[: len(inputs)]):
                return
            made = [each.astype(np.float64) for each in samples[len(inputs) :]]
            self._is_constant = all(_all_equal(each, each[0]) for each in made)
            step.probe(names.CONSTANT_OUTPUT, self._is_constant)
            if self._is_constant:
                first = made[0].flat[0]
                value = float(f"{first:.4g}") if _all_equal(made[0], first) else None
                self.note_change(step, names.OUTPUT, layer=layer, function=function, value=value)

        on_host(step, [sample_batch(each) for each in (*inputs, *outputs[:4])], judge)


def _all_equal(values: Array, to: Any) -> bool:
    """TensorFlow's softmax of one value is 1 only to the last bit or so."""
    return bool(np.allclose(values, to, rtol=3e-7, atol=0))


@dataclass(kw_only=True, eq=False)
class ConstantOutput(PersistentRule):
    """The examples of a batch differ, and the model's outputs for them do not."""

    needs = "`health` on three training steps, with batches that differ, in PyTorch or Keras"
    explains = ("unchanged_tensor", "weight_update_ratio", *MISLED)
    #: More than any cause in a hidden layer takes, and than a head that starts at 0 stays there.
    looks = 12

    def start(self) -> None:
        super().start()
        self._state: Mapping[str, Any] = {}
        #: Whether no look has had an output that varies; and none a gradient.
        self._is_from_the_start = self._is_cut_off = True

    @property
    def _is_a_softmax_of_one(self) -> bool:
        return self._state.get("function") == "softmax" and self._state["value"] == 1

    def is_plain(self, streak: Streak | None) -> bool:
        return self._is_from_the_start and (self._is_cut_off or self._is_a_softmax_of_one)

    def looks_needed(self) -> int:
        return _PLAIN_LOOKS if self.is_plain(None) else self.looks

    def suspects(self, step: Step) -> dict[str, float] | None:
        self._state = next(iter(noted(step, names.OUTPUT)), self._state)
        is_constant = step.scalars.get(names.CONSTANT_OUTPUT)
        if is_constant is None or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        if not is_constant:
            self._is_from_the_start = False
            return {}
        table = self.context.table(step)
        gradients = table.l2[table.layout.of(Kind.GRADIENT)]
        self._is_cut_off &= bool(len(gradients)) and not gradients.any()
        is_excused = self.context.is_warming_up or self.context.learning_rate == 0
        return None if is_excused and not self.is_plain(None) else {"The output": 1.0}

    def describe(self, streak: Streak) -> Finding:
        layer, function, value = (self._state.get(x) for x in ("layer", "function", "value"))
        cause = ""
        advice = (
            "Check that the output depends on the input. Look for a mean over the batch, a norm "
            "or a softmax over one value, and a layer that gives only zeros."
        )
        if self._is_a_softmax_of_one:
            cause = " It ends in a softmax over one unit, which is 1 whatever it gets."
            advice = "Use a sigmoid on one unit, or a softmax on one unit for each class."
        elif function in ("relu", "sigmoid", "tanh") and value in (-1, 0, 1):
            cause = f" It ends in a {function}, and every input to that lies where it is flat."
            advice = f"Leave out the {function}, or scale the inputs and check that layer's bias."
        return self.finding(
            streak.began,
            f"The model's output is {'the same' if value is None else f'{value:.3g}'} for every "
            f"example, on {streak.looks} saved steps in a row, though the inputs differ.{cause}",
            advice,
            layer=layer,
        )
