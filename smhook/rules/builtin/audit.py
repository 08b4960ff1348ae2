"""What the audit found by running the model again. `smhook.adapter.audit` makes its notes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from smhook.rules.context import noted
from smhook.rules.finding import Finding
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.step import Step

_SYMPTOMS = ("overfit", "overtraining", "loss_not_decreasing", "confusion", "attention_collapse")


class _Audited(NetworkRule, ABC):
    needs = "--audit or audit=True, with `health`, in PyTorch or in Keras's fit on TensorFlow"

    def observe(self, step: Step) -> Iterator[Finding]:
        """It passes if the latest audit could judge a model of the step."""
        verdicts = [each for each in noted(step, names.AUDIT) if each["rule"] == self.name]
        judged = [each for each in verdicts if "share" in each]
        if verdicts:
            self.has_data, self.skip_reason = True, None if judged else verdicts[0]["reason"]
        for leak in (each for each in judged if each["share"]):
            line = f", called at {leak['line']}" if leak["line"] else ""
            yield self.describe(
                step, leak, f"It begins in {leak['layer']} ({leak['layer_type']}){line}."
            )

    @abstractmethod
    def describe(self, step: Step, leak: Mapping[str, Any], place: str) -> Finding: ...


@dataclass(kw_only=True, eq=False)
class SampleMixing(_Audited):
    """One sample's output depends on the others in its batch."""

    explains = ("future_leak", *_SYMPTOMS)

    def describe(self, step: Step, leak: Mapping[str, Any], place: str) -> Finding:
        axes = "Check each softmax, mean and norm for its axis, and each reshape for a lost swap."
        return self.finding(
            step,
            f"One sample's output depends on the others in its batch of {leak['rows']}: they get "
            f"{leak['share']:.1%} of its gradient. {place}",
            self.context.worded(
                axes,
                torch="Give attention and recurrent layers batch_first=True, if their input is "
                f"(batch, time, width). {axes}",
            ),
            # A critic may judge a whole batch, and agents may talk.
            severity="info" if self.context.loss_moves else "warning",
            layer=leak["layer"],
        )


@dataclass(kw_only=True, eq=False)
class FutureLeak(_Audited):
    """A model learns to predict the next token, and can see it."""

    explains = ("loss_spike", *_SYMPTOMS)

    def describe(self, step: Step, leak: Mapping[str, Any], place: str) -> Finding:
        mask = self.context.worded(
            "a causal mask",
            torch="a causal mask or is_causal=True",
            tensorflow="use_causal_mask=True",
        )
        return self.finding(
            step,
            f"Each label is the next token of the input, but the output at position "
            f"{leak['position']} depends on later tokens: they get {leak['share']:.1%} of its "
            f"gradient. {place} So the loss will be too good to be true.",
            f"Give attention {mask}. Pad convolutions on the left only, run recurrent layers in "
            "one direction, and take no mean or norm over time.",
            severity="info" if leak["is_summed_up"] else "warning",
            layer=leak["layer"],
        )
