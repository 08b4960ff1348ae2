"""Which rows of a batch carry a spike, which layers moved first, and which weights changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from smhook.values.names import LEARNING_RATE
from smhook.values.spread import LAG, Jump
from smhook.values.statistics import Floats
from smhook.values.step import Step

_MOST_ROWS, _MOST_LAYERS = 32, 8
#: A layer's gradient has moved if it is this many times its median, and beyond its noise.
_MOVED = 2.0
_RESCALED = 3.0


def carrying_rows(losses: Floats, counts: Floats, jump: Jump) -> dict[str, Any]:
    """From each row's mean loss, and how many terms that is over.

    The rows carry the spike if the step's loss would have been about as usual without them. Their
    losses need only be in proportion to it.
    """
    order = np.flatnonzero(counts > 0)
    order = order[np.argsort(-losses[order], kind="stable")]
    values, weights = losses[order], counts[order]
    mean = float(np.average(values, weights=weights))
    carriers, others, is_clean = 0, mean, False
    if len(values) >= 4 and mean > 0 and jump.value > 0:
        # The cut between high and low rows that leaves the least variance within each.
        above = np.cumsum(weights)[:-1]
        excess = np.cumsum((values - mean) * weights)[:-1]
        cut = int(np.argmax(excess**2 / (above * (weights.sum() - above)))) + 1
        rest = float(np.average(values[cut:], weights=weights[cut:]))
        left_over = rest / mean * jump.value - jump.level
        if left_over < jump.size / 3 and cut <= 0.75 * len(values):
            carriers, others = cut, rest
            # Bad weights may spare some rows too, but seldom leave them just as they were.
            is_usual = abs(left_over) < max(2 * jump.jitter, 0.2 * jump.level)
            is_clean = bool(is_usual and values[cut - 1] > 1.5 * values[cut])
    return {
        "count": len(losses),
        "carriers": carriers,
        "their_loss": float(values[:carriers].mean()) if carriers else None,
        "other_loss": others,
        "is_clean": is_clean,
        "worst": [{"row": int(row), "loss": float(losses[row])} for row in order[:_MOST_ROWS]],
    }


def moved_layers(
    layers: Sequence[str], steps: Sequence[int], norms: Floats, usual: int
) -> list[dict[str, Any]]:
    """Those that are high on the last step, the earliest first and then the highest.

    `norms` has a row for each step, of which the first `usual` are from before anything happened.
    """
    level, most = np.median(norms[:usual], axis=0), norms[:usual].max(axis=0)
    is_high = norms[usual:] > np.maximum(_MOVED * level, 1.5 * most)
    # Among many layers one is always a little high, so leading the others takes more.
    is_high[:-1] &= norms[usual:-1] > np.maximum(1.5 * _MOVED * level, 2 * most)
    lasted = np.cumprod(is_high[::-1], axis=0).sum(axis=0) * (level > 0)
    moved = sorted(
        lasted.nonzero()[0].tolist(), key=lambda x: (-lasted[x], -norms[-1, x] / level[x])
    )
    return [
        {
            "layer": layers[x],
            "since": steps[-lasted[x]],
            "usual": float(level[x]),
            "norm": float(norms[-1, x]),
            "course": [[at, float(f"{y:.3g}")] for at, y in zip(steps, norms[:, x], strict=True)],
        }
        for x in moved[:_MOST_LAYERS]
    ]


def rescaled_weights(
    norms: Mapping[str, float], step: int, rate: float, looks: Sequence[Step]
) -> list[dict[str, Any]]:
    """Those that have grown or shrunk since their last look, beyond what its update could do."""
    found, unseen = [], set(norms)
    for look in reversed(looks):
        names, before = look.table(sorted(unseen), ["l2"])
        updated, updates = look.table([f"update/{name}" for name in names], ["l2"])
        pace = dict(zip(updated, updates[:, 0], strict=True))
        if step - look.mode_step > 4 * LAG:  # a later one may have come after the change
            unseen.difference_update(names)
        rate_then = look.scalars.get(LEARNING_RATE, 0.0)
        steps = (step - look.mode_step) * max(1.0, rate / rate_then if rate_then else 1.0)
        for name, (old,) in zip(names, before.tolist(), strict=True):
            new = norms[name]
            update = pace.get(f"update/{name}", 0.0)
            factor = _RESCALED if update else 10 * _RESCALED
            is_far = abs(new - old) > 3 * steps * update
            if old > 0 and is_far and not 1 / factor < new / old < factor:
                place = {"name": name, "layer": look.infos[name].layer, "since": look.mode_step}
                unseen.discard(name)
                found.append({**place, "before": old, "norm": new})
    found.sort(key=lambda x: min(x["norm"], x["before"]) / max(x["norm"], x["before"]))
    return found[:_MOST_LAYERS]
