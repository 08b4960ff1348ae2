"""Steps and trials that notice whether a user's rule got any value out of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from smhook.values.statistics import Array, Floats
from smhook.values.step import Step

#: The members of a trial, its tensors and the context that give values, not names or steps.
_VALUES = frozenset(
    {"value", "values", "reduction_value", "reduction_values", "series", "shape", "dtype"}
    | {"inputs", "labels", "predictions", "table", "to_pandas", "iter_steps", "notes"}
    | {"training_loss", "validation_loss", "level", "learning_rate"}
)


class Watch:
    """What one rule has been given in one attempt."""

    def __init__(self) -> None:
        self.has_values = False

    def saw(self, value: Any) -> Any:
        is_nan = isinstance(value, float) and value != value
        is_empty = isinstance(value, list | dict) and not value
        self.has_values |= not (value is None or is_nan or is_empty)
        return value

    def over(self, source: Any) -> Any:
        """A stand-in for a trial or the context."""
        return None if source is None else _Source(source, self)

    def step(self, step: Step) -> Step:
        if self.has_values:
            return step
        watched = _Step(*(getattr(step, each.name) for each in fields(Step)))
        watched.scalars, watched.specs = _Dict(step.scalars, self), _Dict(step.specs, self)
        watched.tensors = _Tensors(step.tensors, self)
        watched.origin = (step, self)
        return watched


class _Source:
    def __init__(self, source: Any, watch: Watch) -> None:
        self._source, self._watch = source, watch

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source)

    def __getattr__(self, name: str) -> Any:
        member, watch = getattr(self._source, name), self._watch
        if watch.has_values or not (name in _VALUES or name == "tensor"):
            return member
        use = watch.over if name == "tensor" else watch.saw
        return (lambda *a, **k: use(member(*a, **k))) if callable(member) else use(member)


class _Step(Step):
    origin: tuple[Step, Watch] | None = None

    def __getattribute__(self, name: str) -> Any:
        member = super().__getattribute__(name)
        if name in ("blocks", "notes", "wall_time") and self.origin is not None:
            self.origin[1].saw(member)
        return member

    def table(self, names: Sequence[str], columns: Sequence[str]) -> tuple[list[str], Floats]:
        if self.origin is None:
            return super().table(names, columns)
        step, watch = self.origin
        found, matrix = step.table(names, columns)
        return watch.saw(found), matrix


class _Dict(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any], watch: Watch) -> None:
        super().__init__(values)
        self._watch = watch

    def __getitem__(self, name: str) -> Any:
        self._watch.has_values |= name in self
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # so that a copy goes through __getitem__
        return super().__iter__()

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]


class _Tensors(Mapping[str, Array]):
    """Not a copy, because a reader loads each tensor on access."""

    def __init__(self, tensors: Mapping[str, Array], watch: Watch) -> None:
        self._tensors, self._watch = tensors, watch

    def __getitem__(self, name: str) -> Array:
        self._watch.has_values |= name in self
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
