"""Where a training's weights are between calls, by which its checkpoints are known again."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from smhook.adapter import Trainee
from smhook_jax.backend import Result, on_own_devices
from smhook_jax.marks import COUNT
from smhook_jax.stages import Layout

_samples = jax.jit(Trainee().samples, static_argnums=1)


class JaxTrainee(Trainee):
    """Before a call they are among its arguments. After it, they are the results that the script
    passed back as those arguments the last time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._arrays: dict[str, Any] = {}
        self._layout: Layout | None = None
        self._is_called = False
        self._results: dict[str, int] = {}
        self._last_results: list[weakref.ref[Any]] = []

    def before_call(self, outline: Sequence[Layout], args: Sequence[Any]) -> None:
        layout = next((each for each in outline if each.optimizer == 0), None)
        self._is_called = layout is not None
        if layout is None:
            return
        if layout is not self._layout:
            self._layout, self._results, self._last_results = layout, {}, []
        self._arrays = {name: args[at] for name, at in layout.arguments.items()}
        if self._last_results:
            places = {id(result()): at for at, result in enumerate(self._last_results)}
            found = {name: places.get(id(array)) for name, array in self._arrays.items()}
            self._results = {name: at for name, at in found.items() if at is not None}

    def after_call(self, results: Sequence[Any]) -> None:
        if self._is_called:
            self._arrays = {name: results[at] for name, at in self._results.items()}
            self._last_results = [] if self._results else [weakref.ref(x) for x in results]

    def weights(self) -> Mapping[str, Any]:
        return {name: x for name, x in self._alive().items() if name != COUNT}

    def samples(self, tensors: Sequence[Any], count: int) -> list[Result]:
        """Of one device's part, since no other process takes part in this."""
        with on_own_devices():
            return [*map(Result, _samples([x.addressable_data(0) for x in tensors], count))]

    def updates(self) -> Any | None:
        count = self._alive().get(COUNT)
        return None if count is None or count.shape else count.addressable_data(0)

    def hyperparameters(self) -> Mapping[str, object]:
        sizes = [array.size for array in self.weights().values()]
        return {"parameters": sum(sizes)} if sizes else {}

    def _alive(self) -> dict[str, Any]:
        arrays = self._arrays.items()
        return {name: x for name, x in arrays if isinstance(x, jax.Array) and not x.is_deleted()}
