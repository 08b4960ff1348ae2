"""Tracing a program again, operation by operation, so that it also returns what was marked."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import ad

from smhook.adapter import Function
from smhook_jax.flow import CALLS, Flow
from smhook_jax.looking import Origin, Seen, look
from smhook_jax.marks import PRIMITIVE, Mark, Role
from smhook_jax.stages import Loop, Packer, Runs, layouts_of

#: A longer scan is taken to be over time, and not over layers.
_MOST_LAYERS_SCANNED = 128
#: For how many iterations a `while_loop` has room: alone, and inside another loop.
_ROOM = {False: 1024, True: 32}

Read = tuple[list[Any], list[Any]]


def marks_in(jaxpr: Any, is_looped: bool = False) -> list[tuple[Mark, int]]:
    """Those that can be read, each with how often it may run."""
    return [found for equation in jaxpr.eqns for found in _marks_of(equation, is_looped)]


def _marks_of(equation: Any, is_looped: bool) -> list[tuple[Mark, int]]:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is PRIMITIVE:
        return [(params["mark"], 1)]
    # The backward pass of `remat` repeats the forward pass's marks.
    if name not in (*CALLS, "scan", "shard_map", "cond", "while") or params.get("differentiated"):
        return []
    if name == "while" and params["cond_jaxpr"].out_avals[0].shape:  # under `vmap`
        return []
    inner = [params["body_jaxpr"]] if name == "while" else core.jaxprs_in_params(params)
    times = _ROOM[is_looped] if name == "while" else params.get("length", 1)
    is_looped |= name in ("scan", "while")
    marks = [(mark, n * times) for each in inner for mark, n in marks_in(each, is_looped)]
    is_in_a_model = all(mark.role is Role.LAYER for mark, _ in marks)
    return [] if is_in_a_model and name in ("cond", "while") else marks


def count_updates(marks: list[tuple[Mark, int]]) -> int:
    return sum(count for mark, count in marks if mark.role is Role.UPDATE)


@dataclass
class Reader:
    """Each method gives results, and what was seen. `due` says for each update whether to look."""

    packer: Packer
    #: By id: a value, and what the program around this one knows of it.
    origins: dict[int, tuple[Any, Origin]] = field(default_factory=dict)
    manual_axes: tuple[str, ...] = ()
    is_looped: bool = False
    is_in_while: bool = False

    def twin(self, jaxpr: Any, args: Sequence[Any], due: Any) -> Read:
        self.origins = {id(arg): (arg, Origin(at)) for at, arg in enumerate(args)}
        return self._folded(jaxpr, args, due)

    def _folded(self, jaxpr: Any, args: Sequence[Any], due: Any) -> Read:
        outputs, seen = self._run(jaxpr, args, due)
        return outputs, self.packer.fold(seen)

    def _run(self, jaxpr: Any, args: Sequence[Any], due: Any) -> Read:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        flow, found = Flow(jaxpr), []

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inputs, marks = [*map(read, equation.invars)], _marks_of(equation, self.is_looped)
            with _where_it_was(equation):
                if not marks:
                    bound = equation.primitive.get_bind_params(params)
                    outputs, seen = equation.primitive.bind(*inputs, **bound), []
                    if name in ("cond", "while"):
                        self._report_layers(params)
                elif equation.primitive is PRIMITIVE:
                    outputs, seen = inputs, self._look(equation, inputs, flow, due)
                elif name == "cond":
                    outputs, seen = self._cond(equation, inputs, flow, due)
                elif name in CALLS:
                    outputs, seen = self._run(
                        params.get("jaxpr") or params["call_jaxpr"], inputs, due
                    )
                else:
                    rule = {"scan": self._scan, "while": self._while, "shard_map": self._shard_map}
                    outputs, seen = rule[name](params, inputs, due)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
            known.update(zip(equation.outvars, outputs, strict=True))
            found += seen
            due = _after(due, count_updates(marks))
        return [read(atom) for atom in jaxpr.outvars], found

    def _report_layers(self, params: Any) -> None:
        inner = core.jaxprs_in_params(params)
        if any(mark.role is Role.LAYER for each in inner for mark, _ in marks_in(each)):
            message = "Layers inside a lax.cond or a lax.while_loop are not recorded."
            self.packer.recorder.notice("missed:layers", message)

    def _look(self, equation: Any, inputs: list[Any], flow: Flow, due: Any) -> list[Seen]:
        origins = self._origins_of(equation, inputs, flow)
        found = look(equation, inputs, origins, flow, self.packer.columns, due)
        for each in found:
            if self.is_in_while:  # each array would need room for all iterations
                each.values = {
                    key: x for key, x in each.values.items() if key == "row" or not x.ndim
                }
            if self.manual_axes:
                mean = lax.pmean(each.values["number"], self.manual_axes)
                each.values = self._of_first_device(each.values) | {"number": mean}
        return found

    def _origins_of(self, equation: Any, inputs: list[Any], flow: Flow) -> list[Origin]:
        origins = []
        for atom, value in zip(equation.invars, inputs, strict=True):
            _, outer = self.origins.get(id(value), (None, Origin()))
            first_use = flow.first_use(atom) if outer.first_use is None else outer.first_use
            origins.append(Origin(outer.argument, first_use, outer.is_zeros or flow.is_zeros(atom)))
        return origins

    def _stand_for(self, inner: Sequence[Any], outer: Sequence[Any]) -> None:
        for new, old in zip(inner, outer, strict=False):
            if id(old) in self.origins:
                self.origins[id(new)] = (new, Origin(self.origins[id(old)][1].argument))

    def _scan(self, params: Any, inputs: list[Any], due: Any) -> Read:
        jaxpr, length, carried = params["jaxpr"], params["length"], params["num_carry"]
        consts, rest = inputs[: params["num_consts"]], inputs[params["num_consts"] :]
        inner, updates = replace(self, is_looped=True), count_updates(marks_in(jaxpr, True))
        order = slice(None, None, -1 if params["reverse"] else 1)
        dues = None
        if updates and due is not None:
            dues = due[: length * updates].reshape(length, updates)[order]

        def body(carry: list[Any], sliced: Any) -> Any:
            self._stand_for(carry, rest)
            outputs, seen = inner._run(
                jaxpr, [*consts, *carry, *sliced[0]], sliced[1] if updates else due
            )
            has_stages = updates or not all(isinstance(each, Seen) for each in seen)
            seen = [Loop(length, self.packer.fold(seen))] if has_stages else seen
            return outputs[:carried], (outputs[carried:], seen)

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, (stacked, seen) = lax.scan(body, rest[:carried], (rest[carried:], dues), **options)
        seen = jax.tree.map(operator.itemgetter(order), seen)
        is_loop = any(isinstance(each, Loop) for each in seen)
        return [*carry, *stacked], seen if is_loop else _unrolled(seen, length)

    def _cond(self, equation: Any, inputs: list[Any], flow: Flow, due: Any) -> Read:
        """Each branch returns the stages of all. Those of the others are zeros."""
        known = zip(inputs, self._origins_of(equation, inputs, flow), strict=True)
        inner = replace(self, origins={id(x): (x, origin) for x, origin in known}, manual_axes=())
        jaxprs = equation.params["branches"]
        updates = [count_updates(marks_in(each, self.is_looped)) for each in jaxprs]
        branches = [
            _traced(
                functools.partial(inner._folded, each, inputs[1:], _after(due, sum(updates[:at])))
            )
            for at, each in enumerate(jaxprs)
        ]

        def take(chosen: int) -> Read:
            parts = [blank for _, blank in branches]
            outputs, parts[chosen] = branches[chosen][0]()
            return outputs, parts

        takes = [functools.partial(take, at) for at in range(len(branches))]
        outputs, parts = lax.switch(inputs[0], takes)
        is_a_guard = sum(map(bool, updates)) == 1 and flow.follows_from_floats(equation.invars[0])
        # Updates last, or a branch that only accumulates would seem to follow one.
        parts = [x for at in sorted(range(len(parts)), key=updates.__getitem__) for x in parts[at]]
        for layout in layouts_of(parts):
            is_guarded = is_a_guard and layout.optimizer is not None
            layout.runs = max(layout.runs, Runs.UNLESS_SKIPPED if is_guarded else Runs.SOMETIMES)
        return outputs, self._of_first_device(parts)

    def _while(self, params: Any, inputs: list[Any], due: Any) -> Read:
        """An iteration that finds no room takes the last place."""
        tested, room = params["cond_nconsts"], _ROOM[self.is_looped]
        given = tested + params["body_nconsts"]
        inner = replace(self, manual_axes=(), is_looped=True, is_in_while=True)
        updates = count_updates(marks_in(params["body_jaxpr"], True))

        def once(place: Any, *carry: Any) -> Read:
            self._stand_for(carry, inputs[given:])
            own = due
            if updates and due is not None:
                own = lax.dynamic_slice_in_dim(due, place * updates, updates)
            return inner._folded(params["body_jaxpr"], [*inputs[tested:given], *carry], own)

        def goes_on(state: Any) -> Any:
            return core.jaxpr_as_fun(params["cond_jaxpr"])(*inputs[:tested], *state[1])[0]

        def body(state: Any) -> Any:
            trips, carry, kept = state
            carry, parts = run(place := jnp.minimum(trips, room - 1), *carry)
            return trips + 1, carry, jax.tree.map(lambda x, new: x.at[place].set(new), kept, parts)

        run, blank = _traced(once, jnp.int32(0), *inputs[given:])
        blank = jax.tree.map(lambda x: lax.broadcast(x, (room,)), blank)
        trips, carry, kept = lax.while_loop(goes_on, body, (jnp.int32(0), inputs[given:], blank))
        return carry, self._of_first_device([Loop(room, kept, trips)])

    def _shard_map(self, params: Any, inputs: list[Any], due: Any) -> Read:
        axes = params["newly_manual_axes"]
        inner = replace(self, manual_axes=(*self.manual_axes, *sorted(axes)))

        def body(due: Any, *shards: Any) -> Any:
            self._stand_for(shards, inputs)
            outputs, seen = inner._run(params["jaxpr"], shards, due)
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

    def _of_first_device(self, tree: Any) -> Any:
        """Each runs its own copy here. Not for use inside a branch, which only some may take."""
        if not (axes := self.manual_axes):
            return tree
        is_first = lax.axis_index(axes) == 0
        return jax.tree.map(
            lambda x: lax.psum(jnp.where(is_first, x, jnp.zeros_like(x)), axes).astype(x.dtype),
            tree,
        )


def _after(due: Any, updates: int) -> Any:
    return due if due is None or not updates else due[min(updates, len(due) - 1) :]


def _traced(function: Callable[..., Read], *args: Any) -> tuple[Function, list[Any]]:
    """The same function, which will not be traced again; and zeros in place of what it sees."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    rebuild = jax.tree.structure(shapes).unflatten
    blank = jax.tree.map(ad.zeros_like_aval, rebuild(jaxpr.out_avals)[1])
    return lambda *args: rebuild(core.jaxpr_as_fun(jaxpr)(*args)), blank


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
