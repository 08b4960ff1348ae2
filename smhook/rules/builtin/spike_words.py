"""A spike's evidence as sentences. `facts` are those of its notes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Facts = Mapping[str, Any]

_MOST_ROWS, _MOST_LAYERS = 8, 3


def listed(items: Sequence[object], total: int = 0) -> str:
    *first, last = [*map(str, items), *[f"{total - len(items)} more"] * (total > len(items))]
    return f"{', '.join(first)} and {last}" if first else last


def of_rows(facts: Facts) -> Iterator[str]:
    rows = facts.get("rows", {})
    count, carriers, others = rows.get("count", 0), rows.get("carriers"), rows.get("other_loss")
    if not carriers:
        yield from [f"It is spread over the batch's {count} rows."] * (count >= 4)
        for batch in facts.get("batches", ()):
            if batch["position"] == facts["position"]:
                indices = batch["indices"]
                which = f", with the indices {listed(indices[:4], len(indices))}" if indices else ""
                yield f"That is batch {batch['position']} of the loader's epoch{which}."
        return
    named = sorted(rows["worst"][: min(carriers, _MOST_ROWS)], key=lambda each: each["row"])
    numbers, theirs = listed([each["row"] for each in named], carriers), rows["their_loss"]
    if carriers == 1:
        yield f"Row {numbers} of the batch's {count} carries it, with a loss of {theirs:.3g}"
    else:
        yield f"Rows {numbers} of the batch's {count} carry it, with a loss of about {theirs:.3g}"
    yield f"where the others have {others:.3g}."
    if (parts := facts.get("micro_batches", 1)) > 1:
        yield f"Rows count on through the step's {parts} micro-batches."
    if all("index" in each for each in named):
        indices = listed([each["index"] for each in named], carriers)
        yield f"In the loader's dataset {'they are' if carriers > 1 else 'it is'} {indices}."


def of_layers(facts: Facts, step: int | None) -> Iterator[str]:
    """`step` is that of a jump. A climb has none."""
    if weights := facts.get("weights"):
        first, *others = weights
        yield (
            f"{first['name']} is {first['norm'] / first['before']:.3g} times its size at step "
            f"{first['since']}, which its updates cannot explain."
        )
        if others:
            names = listed([each["name"] for each in others[:_MOST_LAYERS]], len(others))
            yield f"{names} changed too."
    if layers := facts.get("layers"):
        since = layers[0]["since"]
        first = [each for each in layers if each["since"] == since][:_MOST_LAYERS]
        names = listed([f"{x['layer']} ({x['norm'] / x['usual']:.3g} times)" for x in first])
        if since == step:
            yield f"Gradients rose on this step and not before, most in {names}."
        else:
            yield f"Gradients rose first in {names}, from step {since}."
