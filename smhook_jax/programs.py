"""Twins of a compiled function, which compute the same and also return the hook's numbers.

No Python runs inside a twin, so its dispatch is as asynchronous as the function's own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, Sharding

from smhook.adapter import HEALTH, NUMBER_KINDS, Kind, Mode, Recorder
from smhook_jax.marks import IS_UPDATE, Role
from smhook_jax.reading import Reader, count_updates, marks_in
from smhook_jax.stages import Entries, Layout, Loop, Packer, Runs, layouts_of


class Program:
    """It has up to three twins: for a quiet step, for `health`, and for all that is selected."""

    def __init__(
        self, recorder: Recorder, entries: Entries, options: dict[str, Any], args: Sequence[Any]
    ) -> None:
        self._recorder, self._entries, self._options = recorder, entries, options
        marks = marks_in(options["jaxpr"])
        self.updates = count_updates(marks)
        self.trains = any(mark.role in (Role.UPDATE, Role.LOSS) for mark, _ in marks)
        spread = (x.sharding for x in args if not getattr(x, "is_fully_addressable", True))
        shardings = [*spread, *options["in_shardings"], *options["out_shardings"]]
        meshes = (x.mesh for x in shardings if isinstance(x, NamedSharding))
        #: If it spans processes. They must all run the same twin, whichever of them would look.
        self.mesh = next((x for x in meshes if getattr(x, "is_multi_process", False)), None)
        self._twins: dict[object, Any] = {}
        self._calls = 0
        self._flags = functools.lru_cache(maxsize=8)(self._shared_flags)
        first = self._everything() if self.mesh else ()
        twin = self._twin(first)
        _, parts = twin.eval_shape(self._due(first, [False] * max(self.updates, 1)), *args)
        self._shared = (first, twin) if self.mesh else None
        #: Its stages, each once.
        self.outline: list[Layout] = layouts_of(parts)
        ends = [each for each in self.outline if each.optimizer is not None]
        is_sure = all(x.runs is not Runs.SOMETIMES and IS_UPDATE not in x.places for x in ends)
        # What follows an iteration of a `while_loop` has no fixed place.
        is_counted = not _has_a_while(getattr(parts[0], "parts", []) if len(parts) == 1 else parts)
        is_one = len({each.optimizer for each in ends}) < 2
        self.has_a_step_for_each_update = is_sure and is_counted and is_one

    def prepare(self, due: Sequence[frozenset[str]], args: Sequence[Any]) -> tuple[Any, Any]:
        """The twin to run and its first argument, given the collections due at each update."""
        wanted = self._with_tensors(frozenset().union(*due))
        chosen = wanted if wanted in ((), (HEALTH,)) else self._everything()
        chosen, twin = self._shared or (chosen, self._twin(chosen))
        self._calls += 1
        # Now, and not in mid-run. A first call often has arguments of types of its own.
        if self._calls == 2 and not self._shared:
            for each in {(), (HEALTH,) * self._recorder.settings.health, self._everything()}:
                self._twin(each).lower(self._due(each, [False] * len(due)), *args).compile()
        if not chosen:
            return twin, None
        return twin, self._due(chosen, [bool(self._with_tensors(each)) for each in due])

    def _everything(self) -> tuple[str, ...]:
        return self._with_tensors(self._recorder.selection.names())

    def _with_tensors(self, collections: Any) -> tuple[str, ...]:
        kinds_of = self._recorder.catalog.possible_kinds
        return tuple(sorted(x for x in collections if kinds_of(x) - NUMBER_KINDS - {Kind.CUSTOM}))

    def _due(self, chosen: tuple[str, ...], flags: list[bool]) -> Any:
        """None where the choice of the twin says it all."""
        if chosen and self.mesh:
            return self._flags(tuple(flags))
        return np.array(flags) if chosen and self.updates > 1 else None

    def _shared_flags(self, flags: tuple[bool, ...]) -> Any:
        """A row for each device. The twin looks if any of them says so."""
        mesh: Any = self.mesh
        sharding, row = NamedSharding(mesh, jax.P(mesh.axis_names)), np.array([flags])
        return jax.make_array_from_callback((mesh.size, len(flags)), sharding, lambda _: row)

    def _twin(self, collections: tuple[str, ...]) -> Any:
        selection, settings = self._recorder.selection, self._recorder.settings
        key = (selection.version if collections else None, settings.health, *collections)
        if key not in self._twins:
            checks = settings.health and settings.incidents != "off"
            plan, columns = selection.plan_for(collections, Mode.TRAIN)
            self._twins[key] = self._compile(
                Packer(self._recorder, self._entries, plan, columns, checks, keeps=not self.mesh)
            )
        return self._twins[key]

    def _compile(self, packer: Packer) -> Any:
        options = self._options

        def twin(due: Any, *args: Any) -> Any:
            due = due if due is None or due.ndim == 1 else due.any(axis=0)
            outputs, parts = Reader(packer).twin(options["jaxpr"], args, due)
            return tuple(outputs), parts

        def formats(side: str) -> tuple[Any, ...]:
            given = (x if isinstance(x, Sharding) else None for x in options[f"{side}_shardings"])
            pairs = zip(options[f"{side}_layouts"], given, strict=True)
            return tuple(x if layout is None else Format(layout, x) for layout, x in pairs)

        twin.__name__ = options["name"]
        return jax.jit(
            twin,
            in_shardings=(None, *formats("in")),
            out_shardings=(formats("out"), self.mesh and NamedSharding(self.mesh, jax.P())),
            donate_argnums=[at for at, x in enumerate(options["donated_invars"], 1) if x],
            keep_unused=options["keep_unused"],
            compiler_options=dict(options["compiler_options_kvs"]) or None,
        )


def _has_a_while(parts: Sequence[Any]) -> bool:
    """One with updates."""
    loops = [each for each in parts if isinstance(each, Loop)]
    loops = [x for x in loops if any(each.optimizer is not None for each in layouts_of([x]))]
    return any(each.trips is not None or _has_a_while(each.parts) for each in loops)
