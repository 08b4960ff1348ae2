"""What a twin takes of each marked value."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from smhook.adapter import Function, Kind, Spec, reductions
from smhook.probes import MOST_CLASSES, sample_batch, sample_rows, sample_units
from smhook_jax.flow import Flow
from smhook_jax.marks import Label, Mark, Role
from smhook_jax.measuring import measure, widened

#: A NaN in the input of one of these reaches every feature, so a look at one is enough. Not in
#: float16, where single values overflow.
_MIXES_FEATURES = re.compile(
    r"(Dense|Linear)(General)?|Conv|(Layer|RMS)Norm|(Self|MultiHead\w*)Attention"
)
#: Tensors of one shape and up to these sizes are reduced together: for statistics, which is less
#: to compile; and for the sums of every step, which is less to launch.
_MOST_STACKED_FOR_ROWS, _MOST_STACKED_FOR_SUMS = 1 << 16, 1 << 12


class Origin(NamedTuple):
    #: The program's argument that a value is, if any; and the first operation that uses it.
    argument: int | None = None
    first_use: int | None = None
    #: JAX fills in zeros for a gradient that the loss does not give, Optax for a frozen update.
    is_zeros: bool = False


class Facts(NamedTuple):
    """What is known of a marked value before the program runs."""

    mark: Mark
    label: Label
    spec: Spec
    origin: Origin
    #: The function that takes a layer's output; or the one that made a loss's logits.
    activation: str | None = None


@functools.partial(jax.tree_util.register_dataclass, meta_fields=["facts"], data_fields=["values"])
@dataclass
class Seen:
    """`values` has `number`, and may have `whole`, `row` and samples. Unused ones cost nothing."""

    facts: Facts
    values: dict[str, Any]


def look(
    equation: Any,
    inputs: list[Any],
    origins: list[Origin],
    flow: Flow,
    columns: tuple[str, ...],
    due: Any,
) -> list[Seen]:
    """`columns` are the statistics to take; if there is a `due`, only when its first is true."""
    mark, values, found = equation.params["mark"], [*map(jnp.asarray, inputs)], []
    if mark.labels[0].kind is Kind.LABEL:
        return [_compared(equation, values, flow)] if columns else []
    for label, value, origin, result in zip(
        mark.labels, values, origins, equation.outvars, strict=True
    ):
        has_units = label.kind is Kind.OUTPUT and value.ndim > 1
        activation = flow.activation_of(result) if has_units else None
        taken = {"whole": value}
        if activation and columns:
            taken["sample"] = _sample(functools.partial(sample_units, unit_axis=-1), value)
        elif label.kind is Kind.BATCH and value.ndim and columns:
            taken["sample"] = _sample(sample_batch, value)
        spec = Spec(value.dtype.name, value.shape)
        found.append(Seen(Facts(mark, label, spec, origin, activation), taken))
    for group in _in_groups(found, _MOST_STACKED_FOR_SUMS, apart=(Kind.GRADIENT, Kind.UPDATE)):
        number = functools.partial(_number, group[0].facts.label)
        for each, value in zip(group, _of_each(number, group), strict=True):
            each.values["number"] = value
    measured = [x for x in found if x.facts.label.kind not in (Kind.SIGNAL, Kind.LOSS)]
    if columns and mark.role is not Role.GIVEN:
        for group in _in_groups(measured, _MOST_STACKED_FOR_ROWS):
            for each, row in zip(group, _rows(group, columns, due), strict=True):
                each.values["row"] = row
    return found


def _number(label: Label, value: Any) -> Any:
    """What is taken on every step. A sum shows a NaN or an infinity anywhere in the tensor."""
    kind, spec = label.kind, jax.typeof(value).sharding.spec
    is_mixed = kind is Kind.OUTPUT and _MIXES_FEATURES.fullmatch(label.layer_type or "")
    if is_mixed and value.ndim and value.dtype != jnp.float16 and not any(spec[-1:]):
        value = value[..., :1]
    wide = widened(value)
    if kind in (Kind.LOSS, Kind.SIGNAL):
        return jnp.mean(wide)
    return jnp.sum(wide * wide if kind is Kind.GRADIENT else wide)


def _in_groups(found: list[Seen], most: int, apart: tuple[Kind, ...] = ()) -> list[list[Seen]]:
    groups: dict[object, list[Seen]] = {}
    for each in found:
        whole, kind = each.values["whole"], each.facts.label.kind
        is_small = whole.size <= most and kind not in (Kind.SIGNAL, Kind.LOSS)
        key = (kind in (Kind.OPTIMIZER, *apart) and kind, jax.typeof(whole))
        groups.setdefault(key if is_small else id(each), []).append(each)
    return list(groups.values())


def _of_each(reduce: Function, group: list[Seen]) -> list[Any]:
    wholes = [each.values["whole"] for each in group]
    return list(jax.vmap(reduce)(jnp.stack(wholes))) if wholes[1:] else [reduce(wholes[0])]


def _rows(group: list[Seen], columns: tuple[str, ...], due: Any) -> list[Any]:
    def rows() -> list[Any]:
        return _of_each(lambda x: measure(x, columns).astype(float), group)

    if due is None:
        return rows()
    zero = jnp.zeros_like(group[0].values["number"], float)
    blank = jnp.tile(zero, len(reductions.to_measure(columns)))
    return list(jax.lax.cond(due[0], rows, lambda: [blank] * len(group)))


def _compared(equation: Any, values: list[Any], flow: Flow) -> Seen:
    """A cross-entropy's mark has its result, its logits and its labels."""
    mark, (_, scores, truth), made = equation.params["mark"], values, equation.invars[1]
    spec = Spec(scores.dtype.name, scores.shape)
    seen = Seen(Facts(mark, mark.labels[0], spec, Origin(), flow.squash_of(made)), {})
    seen.values["number"] = jnp.zeros(())
    has_rows = all(1 <= x.ndim <= 2 and max((1, *x.shape[1:])) <= MOST_CLASSES for x in values[1:])
    # Whoever weights the examples knows that classes are uneven. Reshaped rows are tokens.
    if has_rows and flow.is_only_summed(equation.outvars[0]) and flow.maker_of(made) != "reshape":
        seen.values |= {
            "sample": _sample(sample_rows, scores),
            "truth": _sample(sample_rows, truth),
        }
    return seen


def _sample(take: Function, value: Any) -> Any:
    sharding = jax.typeof(value).sharding
    if any(sharding.spec):  # on explicit axes, among which a few rows may not divide
        take = jax.sharding.auto_axes(take, out_sharding=sharding.update(spec=jax.P()))
    return take(value)
