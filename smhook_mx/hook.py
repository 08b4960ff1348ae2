"""The hook for Gluon."""

import functools
from collections.abc import Mapping
from typing import Any

import mxnet
from mxnet import gluon

from smhook import modes
from smhook.adapter import Backend, BaseHook, OpenStep, Worker, hook_getter, running_in
from smhook.exceptions import ConfigError
from smhook_mx import _private, kvstore
from smhook_mx.backend import MXNetBackend
from smhook_mx.follower import Follower
from smhook_mx.taps import Taps
from smhook_mx.trainee import GluonTrainee


class Hook(BaseHook):
    """Records the blocks given to `register_block`. The training loop stays as it is."""

    framework = "mxnet"
    oldest_version = "1.9"
    how_to_attach = "call hook.register_block(net) before training"

    def _setup(self) -> None:
        _private.NAMES.report_to(self.recorder)
        self._follower = Follower(self.recorder, self._stopping)
        self._training.trainee = GluonTrainee(self._follower.models)
        self._taps: Taps | None = None

    def register_block(self, block: gluon.Block, name: str | None = None) -> None:
        """Record a network or a loss: hybridized or not, initialised or not.

        `name` replaces the block's own in the names of its inputs and outputs.
        """
        if not isinstance(block, gluon.Block):
            raise ConfigError(f"register_block takes a gluon.Block, not {type(block).__name__}.")
        if name is not None and not (isinstance(name, str) and name):
            raise ConfigError(f"name must be a non-empty string, not {name!r}.")
        if not self.recorder.active:
            return
        if block.collect_params().keys() and id(block) not in self._follower.models.layers:
            self._take_over(block)
            if self._training.steps and not self.recorder.manual:
                losses = [x.block for x in self._follower.models.layers.values() if x.is_loss]
                self._begin_next_training(functools.partial(self._add_block, block, name))
                for loss in losses:
                    self._add_block(loss, None)
        self._add_block(block, name)

    def _add_block(self, block: gluon.Block, name: str | None) -> None:
        if block.collect_params().keys():
            self._hold(block)
        self._follower.register(block, name)
        self._taps = self._taps or Taps(self.recorder, self._profiler, self._follower)

    register_hook = register_block  # smdebug's older name

    def record_loss(self, loss: Any) -> None:
        """Store the step's `loss`, in place of the detected one. Calls within a step add up."""
        super().record_loss(loss)
        if self.recorder.active and (step := self.recorder.step) is not None:
            self._follower.signals.stored.batch_size(step, 1)  # it is a mean already

    def _locate_failure(self, error: BaseException) -> Mapping[str, Any]:
        layers = self._follower.models.layers
        called = [layers[id(each)] for each in running_in(error) if id(each) in layers]
        return {"phase": "forward", "layer": called[-1].path} if called else {}

    def _show_model(self, step: OpenStep) -> None:
        self._follower.show_weights(step)

    def _detach(self) -> None:
        if self._taps is not None:
            self._taps.remove()
        self.recorder.end_step()
        self.recorder.listeners.remove([self._follower])
        self._setup()  # afresh: a closed hook must not keep the user's blocks and arrays alive

    def _begin_manual_step(self, mode: modes) -> None:
        self._follower.clock.begin(mode)

    def _backend(self) -> Backend:
        return MXNetBackend()

    def _framework_version(self) -> str:
        return str(mxnet.__version__)

    def _framework_worker(self) -> Worker | None:
        return kvstore.find_worker(self._follower.models.trainers())


get_hook = hook_getter(Hook)
