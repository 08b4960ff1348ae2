"""What a spike's finding says. `facts` are those of its notes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from smhook.rules.builtin.spike_signs import Stretch
from smhook.rules.builtin.spike_suspect import Suspect

Facts = Mapping[str, Any]

_MOST_ROWS, _MOST_LAYERS = 8, 3
ADVICE = {
    "data": "Look at these examples and what made them, and mend or skip them.",
    "weights": "Resume from before it with a lower learning rate, or clip the gradients.",
    "rescaled": "Find what changed these weights: a load, a reset, or code that writes to them.",
    None: "Look at this step's batch and learning rate. Clip the gradients, or resume from "
    "before it with a lower rate.",
}
FOR_TREES = (
    "Lower the learning rate, or set max_delta_step. In a custom objective, check the gradient "
    "and the Hessian."
)


class Cause(NamedTuple):
    kind: Literal["data", "weights", "rescaled"] | None
    sentence: str = ""


def cause_of(spike: Suspect) -> Cause:
    facts = spike.facts
    if spike.loss.size <= spike.loss.rise:
        return Cause(None)
    is_high_beside = spike.beside > 0.25 * spike.loss.size
    began_before = any(x["since"] < spike.step.mode_step for x in facts.get("layers", ()))
    began_before |= is_high_beside and spike.is_chiefs
    data, weights = "This points to the data: ", "This points to the weights: "
    if facts.get("is_new_dataset") and not facts.get("weights"):
        return Cause("data", f"{data}it is the first batch of another dataset.")
    if facts.get("weights") and not (spike.rate_jump or began_before):
        return Cause("rescaled", "This points to the weights, and not to the data.")
    if spike.has_passed and (spike.has_odd_rows or not began_before):
        return Cause("data", f"{data}the next batch's loss was {spike.later[0][0]:.3g}.")
    if spike.beside < 0.25 * spike.loss.size and not spike.is_chiefs:
        return Cause("data", f"{data}the same weights gave the chief its usual loss.")
    if spike.rate_jump:
        return Cause("weights", f"{weights}it followed larger updates.")
    if began_before:
        return Cause("weights", f"{weights}it had begun to build before this batch.")
    if spike.has_odd_rows:
        return Cause("data", f"{data}the same weights gave the other rows their usual loss.")
    if spike.later and spike.facts:
        after = f"The next batch's loss was {spike.later[0][0]:.3g}"
        return Cause(None, f"{after}, so the weights were hurt, or the data is still like this.")
    return Cause(None)


def of_jump(spike: Suspect, name: str | None, cause: Cause, others: Sequence[str]) -> Iterator[str]:
    """`others` are the workers that had a spike on the same step."""
    loss, at = spike.loss, spike.step.mode_step
    if has_jumped := loss.size > loss.rise:
        yield f"{name} jumped from about {loss.level:.3g} to {loss.value:.3g};"
        yield f"before, it rose by at most {loss.rise:.2g}."
    else:
        yield f"{name} was as usual."
    if others:
        yield f"It jumped on {_listed(others[:3], len(others))} too."
    if spike.norm is not None:
        yield f"The gradient norm went from {spike.norm.level:.3g} to {spike.norm.value:.3g}."
    if jump := spike.rate_jump:
        yield f"At step {jump.step} the learning rate had jumped"
        yield f"from {jump.before:.2g} to {jump.after:.2g}."
    peak, peak_at = max(spike.later, default=(loss.value, at))
    if peak > loss.value and has_jumped:
        yield f"The loss reached {peak:.3g} at step {peak_at}."
    if cause.kind != "rescaled":
        yield from _of_rows(spike.facts)
    yield from _of_layers(spike.facts, at)
    yield from filter(None, [cause.sentence])


def of_climb(
    name: str | None, best: Stretch, now: Stretch, steps: int, facts: Facts
) -> Iterator[str]:
    yield f"{name} climbed from about {best.loss:.3g} to {now.loss:.3g}"
    yield f"in the {steps} steps from this one."
    if math.isfinite(best.norm + now.norm):
        yield f"The gradient norm went from about {best.norm:.3g} to {now.norm:.3g}."
    if now.rate > 1.5 * best.rate:
        yield f"The learning rate rose from {best.rate:.2g} to {now.rate:.2g}."
    yield from _of_layers(facts, None)


def _listed(items: Sequence[object], total: int = 0) -> str:
    *first, last = [*map(str, items), *[f"{total - len(items)} more"] * (total > len(items))]
    return f"{', '.join(first)} and {last}" if first else last


def _of_rows(facts: Facts) -> Iterator[str]:
    rows = facts.get("rows", {})
    count, carriers, others = rows.get("count", 0), rows.get("carriers"), rows.get("other_loss")
    if not carriers:
        yield from [f"It is spread over the batch's {count} rows."] * (count >= 4)
        for batch in facts.get("batches", ()):
            if batch["position"] == facts["position"]:
                indices = batch["indices"]
                which = (
                    f", with the indices {_listed(indices[:4], len(indices))}" if indices else ""
                )
                yield f"That is batch {batch['position']} of the loader's epoch{which}."
        return
    named = sorted(rows["worst"][: min(carriers, _MOST_ROWS)], key=lambda each: each["row"])
    numbers, theirs = _listed([each["row"] for each in named], carriers), rows["their_loss"]
    if carriers == 1:
        yield f"Row {numbers} of the batch's {count} carries it, with a loss of {theirs:.3g}"
    else:
        yield f"Rows {numbers} of the batch's {count} carry it, with a loss of about {theirs:.3g}"
    yield f"where the others have {others:.3g}."
    if (parts := facts.get("micro_batches", 1)) > 1:
        yield f"Rows count on through the step's {parts} micro-batches."
    if all("index" in each for each in named):
        indices = _listed([each["index"] for each in named], carriers)
        yield f"In the loader's dataset {'they are' if carriers > 1 else 'it is'} {indices}."


def _of_layers(facts: Facts, step: int | None) -> Iterator[str]:
    """`step` is that of a jump. A climb has none."""
    if weights := facts.get("weights"):
        first, *others = weights
        yield (
            f"{first['name']} is {first['norm'] / first['before']:.3g} times its size at step "
            f"{first['since']}, which its updates cannot explain."
        )
        if others:
            names = _listed([each["name"] for each in others[:_MOST_LAYERS]], len(others))
            yield f"{names} changed too."
    if layers := facts.get("layers"):
        since = layers[0]["since"]
        first = [each for each in layers if each["since"] == since][:_MOST_LAYERS]
        names = _listed([f"{x['layer']} ({x['norm'] / x['usual']:.3g} times)" for x in first])
        if since == step:
            yield f"Gradients rose on this step and not before, most in {names}."
        else:
            yield f"Gradients rose first in {names}, from step {since}."
