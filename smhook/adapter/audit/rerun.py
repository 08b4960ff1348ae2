"""What an adapter shows of one more forward pass, and the search through it.

A gradient is exactly 0 where nothing flows, so no rounding has to be told from a leak. It also
passes by what is only decided and not computed, such as which tokens fit an expert's capacity.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.values.statistics import Array

#: Of an output's gradient. Terms that cancel, as in a convolution by FFT, leave far less.
LEAK = 1e-3

Shape = tuple[int, ...]
#: What a note says of one rule: a `reason` to skip it, or the `share` that leaks and its place.
Verdict = dict[str, Any]


class CannotAudit(Exception):
    """The message completes "the audit could not run, as ..."."""


@dataclass(eq=False)
class Point:
    """A tensor that went into a layer or came out of one, and the layer whose code made it."""

    #: The adapter's own means to differentiate it.
    handle: Any
    shape: Shape
    layer: str
    layer_type: str
    line: str | None
    #: Whether the layer has a matrix of weights.
    is_learnt: bool

    def blamed(self) -> Verdict:
        return {"layer": self.layer, "layer_type": self.layer_type, "line": self.line}


@dataclass(eq=False)
class Source:
    """Where data enters: an input of floats, or the tokens that an embedding looks up."""

    handle: Any
    values: Array
    #: The handle's. After a lookup it has an axis more than `values`.
    shape: Shape

    @property
    def rank(self) -> int:
        return sum(size > 1 for size in self.shape)


@dataclass(frozen=True)
class Cut:
    """One index on an axis. A layer may move that axis, so it is known by its size alone."""

    sizes: tuple[int, ...]
    index: int
    #: The size of the axis that it may have been flattened with.
    beside: int

    def masks(self, shape: Shape, axes: int) -> Iterator[Array]:
        """Each way in which it may lie on the first `axes` axes of such a tensor."""
        for axis, size in enumerate(shape[:axes]):
            places = np.arange(size).reshape(-1, *[1] * (len(shape) - axis - 1))
            if size in self.sizes:
                yield places == self.index
            elif not axis and size / self.beside in self.sizes:
                yield places // self.beside == self.index
                yield places % (size // self.beside) == self.index


class Rerun(ABC):
    """A pass in evaluation mode, whose graph is kept."""

    output: Point

    def __init__(self) -> None:
        self.sources: list[Source] = []
        #: In the order in which they were made.
        self.points: list[Point] = []
        #: Of all the model's inputs.
        self.input_shapes: list[Shape] = []
        #: What the loss took for the truth. A negative integer is a label that it ignores.
        self.targets: list[Array] = []
        #: The sizes of the batches that loaders are giving; 0 for one that is not known.
        self.batch_sizes: Collection[int] = ()
        #: Whether the framework keeps samples on the first axis.
        self.is_batch_first = False
        #: Layers that pick rows by an index or by a fixed matrix, as a graph's layers do.
        self.routers: set[str] = set()
        self._pulled: dict[object, list[Array | None]] = {}

    @abstractmethod
    def pull(self, point: Point, mask: Array) -> list[Array | None]:
        """At each source, the magnitude of the gradient of a random sum of the masked values."""

    @abstractmethod
    def behind(self, point: Point) -> list[Point]:
        """The other points from which it was computed, in order."""

    def add_source(self, handle: Any, values: Array) -> None:
        """Unless it is a mask, or numbers positions: all samples may share those."""
        if values.size < 2:
            return
        is_count = (np.diff(values.ravel()[:64].astype(float)) == 1).all()
        is_square = values.ndim == 2 and values.shape[0] == values.shape[1]
        is_of_distances = is_square and np.array_equal(values[1:, 1:], values[:-1, :-1])
        if not (is_count or is_of_distances or values.min() <= -1e4):
            self.sources.append(Source(handle, values, tuple(handle.shape)))

    def main_sources(self) -> list[Source]:
        """Those that reach the output and have the most axes. Others may hold no samples."""
        pulled = self.pull(self.output, np.ones((), bool))
        reached = [x for x, got in zip(self.sources, pulled, strict=True) if _is_telling(got)]
        if not reached:
            raise CannotAudit("no finite gradient leads from the model's output to its input")
        most = max(each.rank for each in reached)
        return [each for each in reached if each.rank == most]

    def leak(
        self, point: Point, cut: Cut, source: Source, share: Callable[[Array], float], axes: int = 8
    ) -> float:
        """The least `share` of a gradient from the cut, however it lies. NaN if none tells."""
        least = math.nan
        for mask in cut.masks(point.shape, axes):
            key = (point, mask.shape, mask.tobytes())
            if key not in self._pulled:
                self._pulled = {key: self.pull(point, mask)}
            gradient = self._pulled[key][self.sources.index(source)]
            if gradient is not None and _is_telling(gradient):
                least = float(np.fmin(least, share(gradient)))
            if least <= LEAK:
                break
        return least

    def origin(self, leak: Callable[[Point], float]) -> Point:
        """The first point that leaks into the output, by bisection."""
        found, suspects = self.output, self.behind(self.output)
        while suspects:
            point = suspects.pop(len(suspects) // 2)
            if not math.isnan(share := leak(point)):
                earlier, leaks = set(self.behind(point)), share > LEAK
                found = point if leaks else found
                suspects = [each for each in suspects if (each in earlier) == leaks]
        return found


def summed_to(gradient: Array, *axes: int) -> Array:
    """Over all other axes."""
    first = np.moveaxis(gradient, axes, range(len(axes)))
    return np.asarray(first.sum(tuple(range(len(axes), first.ndim)), np.float64))


def _is_telling(gradient: Array | None) -> bool:
    return gradient is not None and 0 < gradient.max() < math.inf
