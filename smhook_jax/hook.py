"""The hook for JAX: it wraps an Optax optimizer, and the training loop stays as it is."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import optax

from smhook.adapter import (
    COMPUTING,
    Backend,
    BaseHook,
    Kind,
    OpenStep,
    Patches,
    Phase,
    Worker,
    hook_getter,
    names,
)
from smhook.exceptions import ConfigError
from smhook_jax import _private
from smhook_jax.backend import JaxBackend
from smhook_jax.marks import Label, Mark, Role
from smhook_jax.optimizers import Optimizers, around_accumulation
from smhook_jax.passes import around_scaling, around_vjp
from smhook_jax.steps import Steps


class Hook(BaseHook):
    """Train with `hook.wrap(optimizer)` in place of the optimizer. docs/jax.md has the rest."""

    framework = "jax"
    oldest_version = "0.10.2"
    how_to_attach = "train with the optimizer that `hook.wrap(optimizer)` returns"

    def wrap(self, optimizer: Any) -> Any:
        """An optimizer that does the same, with the same state, and whose updates are recorded."""
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise ConfigError(
                f"wrap takes an Optax optimizer, not {type(optimizer).__name__}. For Flax's "
                "TrainState or nnx.Optimizer, wrap the `tx` that it is made from."
            )
        if not self.recorder.active:
            return optimizer
        self._attach()
        return self._optimizers.wrap(optimizer)

    def record_loss(self, loss: Any) -> None:
        self._give(Label(Kind.LOSS, names.LOSS), loss)

    def _save(self, name: str, kind: Kind, value: Any, collections: Iterable[str]) -> None:
        self._give(Label(kind, name, collections=tuple(collections)), value)

    def _give(self, label: Label, value: Any) -> None:
        """A value that is being traced comes here again, each time that its program has run."""
        if isinstance(value, jax.core.Tracer):
            self._attach()
            mark = Mark(Role.GIVEN, (label,), self._optimizers)
            self.recorder.guard(f"saving {label.name}", mark.on)([value])
        elif label == Label(Kind.LOSS, names.LOSS):
            super().record_loss(value)
        else:
            super()._save(label.name, label.kind, value, label.collections)

    def _setup(self) -> None:
        _private.NAMES.report_to(self.recorder)
        self._profiler.cannot_tell(*COMPUTING, why="they run as one compiled function")
        self._profiler.cannot_tell(Phase.DATA_WAIT, why="the hook does not fetch the batches")
        # What was wrapped serves the next training too.
        self._optimizers: Optimizers = vars(self).get("_optimizers") or Optimizers()
        self._optimizers.recorder = self.recorder
        self._steps = Steps(self.recorder, self._optimizers, self._give, self._begins_anew)
        self._training.trainee = self._steps.trainee
        self._patches: Patches | None = None

    def _begins_anew(self) -> bool:
        """An optimizer has a fresh state. With other weights too, that is the next training."""
        training, weights = self._training, self._steps.trainee.weights()
        is_another = bool(weights) and weights.keys().isdisjoint(training.trail.names)
        if not (training.trail.samples and (is_another or training.was_reset())):
            return False
        self._steps.trainee.forget()
        self._begin_next_training()
        self._attach()
        return True

    def _attach(self) -> None:
        if self._patches is None and self.recorder.active:
            self._patches = Patches()
            self.recorder.guard("attaching", self._patch)(self._patches)
            self.recorder.guard("shortening calls", self._steps.dispatch.patch)(self._patches)

    def _patch(self, patches: Patches) -> None:
        if _private.run_compiled:
            patches.wrap(_private.pjit, _private.RUN_COMPILED, self._steps.around_call)
        patches.wrap(optax.MultiSteps, "update", around_accumulation)
        if scaling := sys.modules.get("flax.training.dynamic_scale"):
            patches.wrap(scaling.DynamicScale, "value_and_grad", around_scaling)
        around = functools.partial(around_vjp, self.recorder, self._optimizers)
        patches.wrap(_private.api, "vjp", around)

    def _detach(self) -> None:
        if self._patches is not None:
            self._patches.undo()
        self._steps.forget()

    def _backend(self) -> Backend:
        return JaxBackend()

    def _framework_version(self) -> str:
        return str(jax.__version__)

    def _framework_worker(self) -> Worker | None:
        if not jax.distributed.is_initialized():
            return None
        return Worker(jax.process_index(), jax.process_count(), "jax.distributed")

    def _show_model(self, step: OpenStep) -> None:
        weights, entries = self._steps.trainee.weights(), self.recorder.catalog.entries
        local = {entries[name]: x for name, x in weights.items() if x.is_fully_addressable}
        step.capture(local, local.values())


get_hook = hook_getter(Hook)
