"""Mistakes in the training loop, from the facts that adapters note."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.model.mode import Mode
from smhook.rules.context import at_line, is_training, noted, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Count
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.probe import FedProbe
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.step import Step

_SLOW_LEARNING = ("loss_not_decreasing", "confusion")
#: Where layers take turns, one is left out if it waits this many times as long as any other did.
_LONGER_THAN_A_TURN = 10


class LayerMode(NamedTuple):
    """A layer that behaves differently in training: dropout above 0, or running statistics."""

    layer: str
    layer_type: str
    training: bool
    #: Whether it belongs to a part of the model that is frozen on purpose.
    frozen: bool = False


class ParametersProbe(FedProbe):
    """The registered parameters by stored name, at the end of a training step.

    `optimized` are those that some optimizer holds; `with_gradient` those that got one.
    `spare` ones only make one of a module's several results, which the loss leaves aside.
    `experts` are the layers that list a mixture's experts, and `idle` are the parameters of those
    that have had no token. Those are router_collapse's to judge.
    `not_run` ones belong to no layer that was seen to run: their turn may be still to come.
    `replaced` ones are other tensors than at the last call, and `stale` counts those that an
    optimizer holds and no model has. `unregistered` ones get gradients, and are listed nowhere.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reached: set[str] = set()
        self._optimized: set[str] = set()

    def __call__(
        self,
        step: OpenStep,
        *,
        trainable: Iterable[str],
        frozen: Iterable[str],
        optimized: Iterable[str],
        with_gradient: Iterable[str],
        spare: Iterable[str] = (),
        experts: Iterable[str] = (),
        idle: Iterable[str] = (),
        not_run: Collection[str] = (),
        replaced: Collection[str] = (),
        stale: int = 0,
        unregistered: Iterable[str] = (),
    ) -> None:
        self._optimized.difference_update(replaced)
        self._optimized.update(optimized)
        self._reached.update(with_gradient)
        trainable, excused = list(trainable), self._reached.union(idle)
        state: dict[str, Any] = {
            "frozen": list(frozen),
            "outside_optimizer": [name for name in trainable if name not in self._optimized],
            "without_gradient": [name for name in trainable if name not in excused],
        }
        if waiting := [name for name in state["without_gradient"] if name in not_run]:
            state["not_run"] = waiting
        if spare := list(spare):
            state["spare"] = spare
        if experts := list(experts):
            state["experts"] = experts
        if stale and state["outside_optimizer"]:
            state["stale"] = stale
        if unregistered := list(unregistered):
            state["unregistered"] = unregistered
        self.note_change(step, names.PARAMETERS, **state)


class LayerModesProbe(FedProbe):
    """The dropout and batch-norm layers of the models that ran, in execution order."""

    def __call__(self, step: OpenStep, layers: Iterable[LayerMode]) -> None:
        layers = list(layers)
        is_training = step.mode is Mode.TRAIN
        wrong = [x for x in layers if x.training != is_training and not (is_training and x.frozen)]
        listed = [[each.layer, each.layer_type] for each in wrong]
        self.note_change(step, names.LAYER_MODES, step.mode, layers=len(layers), wrong=listed)


class LogitsProbe(FedProbe):
    """A loss that takes logits, and "softmax" or "sigmoid" if that function made its input."""

    def __call__(
        self,
        step: OpenStep,
        loss: str,
        squashed_by: str | None,
        layer: str | None = None,
        line: str | None = None,
    ) -> None:
        state = {"loss": loss, "function": squashed_by, "layer": layer}
        self.note_change(
            step, names.SQUASHED_LOGITS, loss, **state, **{"line": line} if line else {}
        )

    def missing(
        self,
        step: OpenStep,
        loss: str,
        takes: Literal["probabilities", "log-probabilities"],
        is_missing: bool,
        layer: str | None = None,
        line: str | None = None,
    ) -> None:
        """A loss that applies no softmax of its own, and whether its input is out of range."""
        state = {"lacks": takes, "layer": layer, "line": line} if is_missing else {}
        self.note_change(
            step, names.SQUASHED_LOGITS, (loss, takes), loss=loss, function=None, **state
        )


@dataclass(kw_only=True, eq=False)
class ParameterNotUpdated(PersistentRule):
    """A trainable parameter stands still: it is in no optimizer, or the loss ignores it."""

    needs = "`health` on three training steps of a neural network"
    explains = ("unchanged_tensor", "all_zero", "vanishing_gradient", *_SLOW_LEARNING)
    looks = 9

    def start(self) -> None:
        super().start()
        self._outside: set[str] = set()
        self._spare: set[str] = set()
        self._suspects: list[str] | None = None
        self._changed: set[str] = set()
        self._state: Mapping[str, Any] = {}
        #: Those that still wait for a gradient, and the longest wait that has ended, in steps.
        self._waiting: set[str] = set()
        self._longest_wait = self._first_step = 0

    def suspects(self, step: Step) -> dict[str, float] | None:
        earlier = self._suspects or ()
        for state in noted(step, names.PARAMETERS):
            self._state = state
            self._outside = set(state["outside_optimizer"])
            self._spare = set(state.get("spare", ())) - self._outside
            # With neither an optimizer nor a gradient, it is a teacher or a fixed backbone.
            faulty = self._outside.symmetric_difference(state["without_gradient"])
            listed = [*state["outside_optimizer"], *state["without_gradient"]]
            self._suspects = [name for name in listed if name in faulty]
        if self._suspects is None:
            return None
        # A sharded optimizer works on copies, and an average is set by hand.
        # One that was replaced since the last look has changed for that reason.
        self._changed.update(filter(self.context.may_have_changed, earlier))
        still = [name for name in self._suspects if name not in self._changed]
        waited, self._waiting = self._waiting, set(still) - self._outside
        if not waited:
            self._first_step = step.mode_step
        elif waited - self._waiting:
            self._longest_wait = step.mode_step - self._first_step
        still += self._state.get("unregistered", ())
        faults = [name for name in still if name not in self._spare]
        if step.scalars.get(names.UPDATE_SKIPPED):
            return None
        return dict.fromkeys(still, len(still)) | dict.fromkeys(faults, len(faults))

    def describe(self, streak: Streak) -> Finding | None:
        name, others = streak.name, int(streak.value) - 1
        if name in self._waiting and name not in self._spare:
            is_early = streak.steps < _LONGER_THAN_A_TURN * self._longest_wait
            if is_early and self.is_over:
                self.skip_reason = f"no data: layers take turns, and {name} has not had one yet"
            if is_early or (name in self._state.get("not_run", ()) and not self.is_over):
                return None
        if name in self._state.get("unregistered", ()):
            fault = "gets gradients, but is not registered: no optimizer or checkpoint has it"
            advice = "Make layers in __init__, and keep them in nn.ModuleList or nn.ModuleDict. "
            advice += "Assign an nn.Parameter itself, and not a result of it such as .to(device)."
        elif name in self._outside:
            fault = "gets gradients, but no optimizer holds it"
            if stale := self._state.get("stale"):
                fault += f". It holds {stale} tensors that the model no longer uses instead"
            advice = self.context.worded(
                "Make the optimizer after the model is complete, from all its parameters.",
                tensorflow="Give the optimizer the gradients of all trainable variables.",
                mxnet="Make the Trainer from collect_params() of the complete model.",
            )
        elif name in self._spare:
            fault = "gets no gradient: it makes a result of the model that the loss does not use"
            advice = "If that result is wanted, give it a term in the loss."
        else:
            fault = "is in the optimizer, but gets no gradient: the loss does not depend on it"
            cut = self.context.worded(
                "a stopped gradient",
                torch="detach, no_grad, zero_grad between backward and step",
                tensorflow="stop_gradient, code outside the tape",
                mxnet="detach, code outside autograd.record()",
            )
            advice = f"Look after this layer for {cut}, a copy through NumPy or an unused result."
        count = f" {others} more parameters are not updated either." if others else ""
        return self.finding_on(
            streak,
            f"{name} {fault}.{count}",
            f"{advice} If it is meant to stay fixed, freeze it.",
            severity="info" if name in self._spare else "warning",
        )


@dataclass(kw_only=True, eq=False)
class MissingZeroGrad(PersistentRule):
    """Gradients that an update has used are added to, and used again."""

    needs = "`health` on three training steps of a loop that clears its own gradients"
    explains = (
        *("weight_update_ratio", "loss_spike", "dead_relu", "saturated_activation"),
        *("vanishing_gradient", "all_zero", "overfit", "overtraining", *_SLOW_LEARNING),
    )
    looks = 3

    def suspects(self, step: Step) -> dict[str, float] | None:
        are_stale = step.scalars.get(names.STALE_GRADIENTS)
        if are_stale is None:
            return None
        norm = step.scalars.get(names.GRADIENT_NORM, np.nan)
        return {names.GRADIENT_NORM: norm} if are_stale else {}

    def is_plain(self, streak: Streak) -> bool:
        return True

    def describe(self, streak: Streak) -> Finding:
        growth = f" Their norm went from {streak.first_value:.3g} to {streak.value:.3g} at step "
        growth += f"{streak.began.mode_step + streak.steps}."
        return self.finding(
            streak.began,
            f"On {streak.looks} saved steps in a row, the backward pass added to gradients that "
            f"the last update had already used.{growth if streak.value > 0 else ''}",
            self.context.worded(
                "Clear the gradients once between each update and the next backward pass.",
                torch="Call zero_grad() once between each update and the next backward pass.",
                mxnet="With grad_req='add', call collect_params().zero_grad() after each update.",
            ),
        )


@dataclass(kw_only=True, eq=False)
class DoubleSoftmax(NetworkRule):
    """A loss that takes logits is given probabilities, or the reverse."""

    needs = "`health` and a cross-entropy, or that loss's whole input"
    explains = (
        "vanishing_gradient",
        "saturated_activation",
        "all_zero",
        "loss_spike",
        *_SLOW_LEARNING,
    )

    def observe(self, step: Step) -> Iterator[Finding]:
        for state in noted(step, names.SQUASHED_LOGITS):
            self.has_data = True
            if state["function"]:
                loss = state["loss"] + at_line(state)
                yield self._describe(step, loss, state["function"], state["layer"])
            elif "lacks" in state:
                yield self._describe_reverse(step, state)
        for name in step.tensors if names.FINGERPRINT not in step.infos else ():
            if name.startswith("CrossEntropyLoss") and name.endswith("_input_0"):
                self.has_data = True
                scores = step.tensors[name].astype(np.float64)
                if scores.ndim > 1 and scores.min() >= 0 and np.allclose(scores.sum(1), 1, 1e-3):
                    yield self._describe(step, "CrossEntropyLoss", "softmax", None)

    def _describe(self, step: Step, loss: str, function: str, layer: str | None) -> Finding:
        return self.finding(
            step,
            f"{loss} takes logits, but gets the output of a {function}: values from 0 to 1. "
            "The loss cannot come near 0, and its gradient is weak.",
            f"Remove the {function} from the model, "
            + self.context.worded(
                "and apply it only to make predictions.", tensorflow="or set from_logits=False."
            ),
            layer=layer,
        )

    def _describe_reverse(self, step: Step, state: Mapping[str, Any]) -> Finding:
        values, advice = {
            "probabilities": (
                "outside 0 to 1. It clips them, and those get no gradient",
                "Set from_logits=True, or end the model in a softmax or a sigmoid.",
            ),
            "log-probabilities": (
                "above 0: logits or probabilities. So it does not measure how well the model fits",
                "Give it the log_softmax of the logits.",
            ),
        }[state["lacks"]]
        message = f"{state['loss']}{at_line(state)} takes {state['lacks']}, but gets values"
        return self.finding(step, f"{message} {values}.", advice, layer=state["layer"])


@dataclass(kw_only=True, eq=False)
class WrongMode(NetworkRule):
    """Dropout or batch norm is in evaluation mode during training, or the reverse."""

    patience: Count = 2

    needs = "`health`, and a model with dropout or batch norm"
    explains = ("overfit", "overtraining", "loss_spike", *_SLOW_LEARNING)

    def start(self) -> None:
        self._wrong: dict[Mode, tuple[Step, Mapping[str, Any], int]] = {}

    def observe(self, step: Step) -> Iterator[Finding]:
        for state in noted(step, names.LAYER_MODES):
            self.has_data |= state["layers"] > 0
            self._wrong[step.mode] = (place_of(step), state, 0)
        if step.mode in self._wrong and names.LAST_LOOK not in step.scalars:
            began, state, looks = self._wrong[step.mode]
            self._wrong[step.mode] = (began, state, looks + 1)
            if looks + 1 == self.patience:
                yield from self._describe(began, state)
            elif looks + 1 < self.patience and state["wrong"]:
                self.context.look_again(step, 1)

    def conclude(self) -> Iterator[Finding]:
        for began, state, looks in self._wrong.values():
            # One forward pass before training is a check of shapes, not an evaluation.
            if looks < self.patience and began.global_step > 0:
                yield from self._describe(began, state)

    def _describe(self, step: Step, state: Mapping[str, Any]) -> Iterator[Finding]:
        wrong, count = state["wrong"], f"{len(state['wrong'])} of {state['layers']} such layers"
        only_norms = all("norm" in kind.lower() for _, kind in wrong)
        if is_training(step):
            fault = f"is in evaluation mode during training, as are {count}"
            advice = self.context.worded(
                "Put the model in training mode before training, and again after each evaluation.",
                torch="Call model.train() before training, and again after each evaluation.",
                tensorflow="Call the model with training=True in the training step.",
                mxnet="Run the forward pass under autograd.record(), without train_mode=False.",
            )
            # Fine-tuning often holds the running statistics still and leaves dropout on.
            is_meant = only_norms and len(wrong) < state["layers"]
        else:
            fault = f"is in training mode during evaluation, as are {count}"
            advice = self.context.worded(
                "Put the model in evaluation mode before evaluating.",
                torch="Call model.eval() before evaluating.",
                tensorflow="Do not pass training=True in evaluation.",
                mxnet="Evaluate outside autograd.record() and autograd.train_mode().",
            )
            # Generators, policies and teachers are commonly run this way.
            is_meant = bool(self.context.loss_moves)
        for layer, kind in wrong:
            message = f"{layer} ({kind}) {fault}."
            yield self.finding(
                step, message, advice, severity="info" if is_meant else "warning", layer=layer
            )
