"""Tracing a program again, operation by operation, so that it also returns what was marked."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from smhook.adapter import Kind, Spec, reductions
from smhook.probes import ACTIVATIONS, sample_units
from smhook_jax.marks import PRIMITIVE, Label, Mark, Role
from smhook_jax.measuring import measure, widened

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
#: A longer scan is taken to be over time, and not over layers.
_MOST_LAYERS_SCANNED = 128
#: A NaN in the input of one of these reaches every feature, so a look at one is enough. Not in
#: float16, where single values overflow.
_MIXES_FEATURES = re.compile(
    r"(Dense|Linear)(General)?|Conv|(Layer|RMS)Norm|(Self|MultiHead\w*)Attention"
)


class Facts(NamedTuple):
    """What is known of a marked value before the program runs."""

    mark: Mark
    label: Label
    spec: Spec
    #: The program's argument that it is, if any; and the first operation that uses it.
    argument: int | None
    first_use: int
    #: JAX fills in zeros for a gradient that the loss does not give, Optax for a frozen update.
    is_filled_in: bool
    activation: str | None


@functools.partial(jax.tree_util.register_dataclass, meta_fields=["facts"], data_fields=["values"])
@dataclass
class Seen:
    """`values` has `whole`, and may have `number`, `row` and `sample`. Unused ones cost nothing."""

    facts: Facts
    values: dict[str, Any]


@functools.partial(jax.tree_util.register_dataclass, meta_fields=["length"], data_fields=["parts"])
@dataclass
class Loop:
    """A scan over updates. Its parts have a leading axis for the iteration."""

    length: int
    parts: list[Any]


def marks_in(jaxpr: Any) -> Iterator[tuple[Mark, int]]:
    """Those that can be read, each with how often it runs."""
    for equation in jaxpr.eqns:
        yield from _marks_of(equation)


def _marks_of(equation: Any) -> Iterator[tuple[Mark, int]]:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is PRIMITIVE:
        yield params["mark"], 1
    # The backward pass of `remat` repeats the forward pass's marks.
    elif name in (*_CALLS, "scan", "shard_map") and not params.get("differentiated"):
        for inner in core.jaxprs_in_params(params):
            yield from ((mark, n * params.get("length", 1)) for mark, n in marks_in(inner))


def count_updates(marks: Iterator[tuple[Mark, int]]) -> int:
    return sum(count for mark, count in marks if mark.role is Role.UPDATE)


class Reader:
    """`columns` are the statistics to take. `fold` packs what one iteration of a Loop saw."""

    def __init__(
        self, columns: tuple[str, ...], fold: Callable[[list[Any]], list[Any]], args: Sequence[Any]
    ) -> None:
        self._columns, self._fold = columns, fold
        self._arguments = {id(arg): (arg, index) for index, arg in enumerate(args)}
        self._manual_axes: tuple[str, ...] = ()

    def run(self, jaxpr: Any, args: Sequence[Any], due: Any) -> tuple[list[Any], list[Any]]:
        """Its results, and what it saw. `due` is None, or says for each update whether to look."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        flow, found = _Flow(jaxpr), []

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inputs = [read(atom) for atom in equation.invars]
            with _where_it_was(equation):
                if not any(_marks_of(equation)):
                    bound = equation.primitive.get_bind_params(params)
                    outputs, seen = equation.primitive.bind(*inputs, **bound), []
                elif equation.primitive is PRIMITIVE:
                    outputs, seen = inputs, self._look(equation, inputs, flow, due)
                elif name == "scan":
                    outputs, seen = self._scan(params, inputs, due)
                elif name == "shard_map":
                    outputs, seen = self._shard_map(params, inputs, due)
                else:
                    outputs, seen = self.run(
                        params.get("jaxpr") or params["call_jaxpr"], inputs, due
                    )
            outputs = outputs if equation.primitive.multiple_results else [outputs]
            known.update(zip(equation.outvars, outputs, strict=True))
            found += seen
            if due is not None and (updates := count_updates(_marks_of(equation))):
                due = due[updates:] if updates < len(due) else due[-1:]
        return [read(atom) for atom in jaxpr.outvars], found

    def _scan(self, params: Any, inputs: list[Any], due: Any) -> tuple[list[Any], list[Any]]:
        jaxpr, length, carried = params["jaxpr"], params["length"], params["num_carry"]
        consts, rest = inputs[: params["num_consts"]], inputs[params["num_consts"] :]
        updates = count_updates(marks_in(jaxpr.jaxpr))
        order = slice(None, None, -1 if params["reverse"] else 1)
        dues = None
        if updates and due is not None:
            dues = due[: length * updates].reshape(length, updates)[order]

        def body(carry: list[Any], sliced: Any) -> Any:
            self._stand_for(carry, rest)
            outputs, seen = self.run(
                jaxpr, [*consts, *carry, *sliced[0]], sliced[1] if updates else due
            )
            return outputs[:carried], (outputs[carried:], self._fold(seen) if updates else seen)

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, (stacked, seen) = jax.lax.scan(
            body, rest[:carried], (rest[carried:], dues), **options
        )
        seen = jax.tree.map(operator.itemgetter(order), seen)
        return [*carry, *stacked], [Loop(length, seen)] if updates else _unrolled(seen, length)

    def _shard_map(self, params: Any, inputs: list[Any], due: Any) -> tuple[list[Any], list[Any]]:
        axes, outer = params["newly_manual_axes"], self._manual_axes

        def body(due: Any, *shards: Any) -> Any:
            self._stand_for(shards, inputs)
            self._manual_axes = (*outer, *sorted(axes))
            outputs, seen = self.run(params["jaxpr"], shards, due)
            self._manual_axes = outer
            return tuple(outputs), seen

        outputs, seen = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(jax.P(), *params["in_specs"]),
            out_specs=(tuple(params["out_specs"]), jax.P()),
            axis_names=axes,
            check_vma=params["check_vma"],
        )(due, *inputs)
        return list(outputs), seen

    def _stand_for(self, inner: Sequence[Any], outer: Sequence[Any]) -> None:
        for new, old in zip(inner, outer, strict=False):
            if id(old) in self._arguments:
                self._arguments[id(new)] = (new, self._arguments[id(old)][1])

    def _look(self, equation: Any, inputs: list[Any], flow: "_Flow", due: Any) -> list[Seen]:
        mark, found = equation.params["mark"], []
        for label, given, atom, result in zip(
            mark.labels, inputs, equation.invars, equation.outvars, strict=True
        ):
            value, is_output = jnp.asarray(given), label.kind is Kind.OUTPUT
            facts = Facts(
                *(mark, label, Spec(value.dtype.name, value.shape)),
                argument=self._arguments.get(id(given), (None, None))[1],
                first_use=flow.first_use(atom),
                is_filled_in=flow.is_zeros(atom),
                activation=flow.activation_of(result) if is_output and value.ndim > 1 else None,
            )
            found.append(Seen(facts, {"whole": value, "number": _number(label, value)}))
            if facts.activation and self._columns:
                found[-1].values["sample"] = _sample(value)
        measured = [x for x in found if x.facts.label.kind not in (Kind.SIGNAL, Kind.LOSS)]
        if self._columns and measured and mark.role is not Role.GIVEN:
            for each in measured:
                each.values["row"] = self._row(each.values["whole"], each.values["number"], due)
        return [self._across_devices(each) for each in found] if self._manual_axes else found

    def _row(self, value: Any, number: Any, due: Any) -> Any:
        if due is None:
            return measure(value, self._columns)
        columns = self._columns
        blank = jnp.tile(jnp.zeros_like(number, float), len(reductions.to_measure(columns)))
        return jax.lax.cond(due[0], lambda: measure(value, columns).astype(float), lambda: blank)

    def _across_devices(self, seen: Seen) -> Seen:
        """Each device runs its own copy here. Numbers are averaged; all else is the first one's."""
        axes = self._manual_axes
        is_first = jax.lax.axis_index(axes) == 0
        firsts = {
            key: jax.lax.psum(jnp.where(is_first, x, jnp.zeros_like(x)), axes).astype(x.dtype)
            for key, x in seen.values.items()
        }
        return replace(seen, values=firsts | {"number": jax.lax.pmean(seen.values["number"], axes)})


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


def _sample(output: Any) -> Any:
    sharding, sample = jax.typeof(output).sharding, functools.partial(sample_units, unit_axis=-1)
    if any(sharding.spec):  # on explicit axes, among which a few rows may not divide
        sample = jax.sharding.auto_axes(sample, out_sharding=sharding.update(spec=jax.P()))
    return sample(output)


def _unrolled(seen: list[Seen], length: int) -> list[Seen]:
    """A layer's outputs count on through the iterations, losses add up, and a last value stays."""
    layers = [x for x in seen if x.facts.mark.role is Role.LAYER] * (length <= _MOST_LAYERS_SCANNED)
    found = [x for at in range(length) for x in jax.tree.map(operator.itemgetter(at), layers)]
    for each in (x for x in seen if x.facts.mark.role is not Role.LAYER and length):
        values = {key: x[-1] for key, x in each.values.items()}
        found.append(replace(each, values=values | {"number": each.values["number"].sum()}))
    return found


@contextlib.contextmanager
def _where_it_was(equation: Any) -> Iterator[None]:
    """Errors and profiles then name the user's lines and scopes."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        yield


class _Flow:
    """Which operations make and use each variable of a program."""

    def __init__(self, jaxpr: Any) -> None:
        self._makers = {var: each for each in jaxpr.eqns for var in each.outvars}
        self._users: dict[int, list[tuple[int, Any]]] = {}
        for place, each in enumerate(jaxpr.eqns):
            for atom in each.invars:
                self._users.setdefault(id(atom), []).append((place, each))

    def first_use(self, atom: Any) -> int:
        return self._users[id(atom)][0][0]

    def is_zeros(self, atom: Any) -> bool:
        maker = None if isinstance(atom, core.Literal) else self._makers.get(atom)
        if maker is not None and maker.primitive.name == "broadcast_in_dim":
            atom = maker.invars[0]
        return isinstance(atom, core.Literal) and not atom.val

    def activation_of(self, var: Any) -> str | None:
        """The function that a layer's output goes to, and to nothing else."""
        users = [each for _, each in self._users.get(id(var), ())]
        users = [each for each in users if each.primitive.name not in ("gt", "lt")]  # its slope
        if len(users) != 1:
            return None
        inner = users[0].params.get("call_jaxpr")
        function = inner.eqns[0] if inner is not None and inner.eqns else users[0]
        name = function.params.get("name", function.primitive.name).replace("logistic", "sigmoid")
        # A model's probabilities are meant to saturate.
        after = [
            each.params.get("mark") for _, each in self._users.get(id(users[0].outvars[0]), ())
        ]
        is_final = any(mark and mark.labels[0].kind is Kind.PREDICTION for mark in after)
        return name if name in ACTIVATIONS and not is_final else None
