"""Where the hook meets MXNet.

Gluon has no callback for a backward pass or an update, and its forward hooks would be copied and
pickled with the model, and make `hybridize` warn. So a few of its functions are wrapped while a
hook is open. The user's blocks are not touched.
"""

from typing import Any

from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

from smhook.adapter import Function, Patches, Phase, Profiler, Recorder
from smhook_mx import _private
from smhook_mx.arrays import leaves, wait_on_host
from smhook_mx.follower import Follower
from smhook_mx.profiling import PhaseMarks


class Taps:
    def __init__(self, recorder: Recorder, profiler: Profiler, follower: Follower) -> None:
        self._recorder = recorder
        self._follower = follower
        self._marks = PhaseMarks(profiler)
        self._layers = follower.models.layers
        self._updating: gluon.Trainer | None = None
        self._is_reduced = False
        guard = recorder.guard
        self._before_model = guard("beginning a forward pass", follower.before_model)
        self._after_model = guard("ending a forward pass", follower.after_model)
        self._before_loss = guard("beginning a loss", follower.before_loss)
        self._after_loss = guard("reading a loss", follower.after_loss)
        self._before_backward = guard("beginning a backward pass", follower.before_backward)
        self._after_backward = guard("ending a backward pass", follower.after_backward)
        self._before_reduction = guard("measuring gradients", follower.before_reduction)
        self._before_update = guard("beginning an update", follower.before_update)
        self._before_optimizer = guard("capturing gradients", follower.before_optimizer)
        self._after_update = guard("ending an update", follower.after_update)
        self._patches = patches = Patches()
        patches.wrap(gluon.Block, "__call__", self._call_block)
        patches.wrap(NDArray, "backward", self._backward_of_array)
        patches.wrap(autograd, "backward", self._backward_of_heads)
        patches.wrap(gluon.Trainer, "allreduce_grads", self._reduce)
        patches.wrap(gluon.Trainer, "step", self._update)
        patches.wrap(gluon.Trainer, "update", self._update)
        if _private.run_optimizer is not None:
            patches.wrap(gluon.Trainer, _private.run_optimizer.__name__, self._run_optimizer)

    def remove(self) -> None:
        self._patches.undo()
        self._marks.remove()

    def _call_block(self, call: Function, block: gluon.Block, *arguments: Any) -> Any:
        layer, passes = self._layers.get(id(block)), self._follower.passes
        if passes.state.is_inside:
            return passes.run_inner(call, layer, arguments) if layer else call(block, *arguments)
        is_loss = isinstance(block, gluon.loss.Loss)
        if not ((layer or is_loss) and self._recorder.active and (inputs := leaves(arguments))):
            return call(block, *arguments)
        if layer is not None and not is_loss:
            viewer, self._is_reduced = self._before_model(layer, inputs[0]), False
            with self._marks.phase(Phase.FORWARD, inputs[0]):
                result = passes.run(call, layer, arguments, viewer)
            self._after_model(layer, arguments, result)
            return result
        viewer = self._before_loss(layer)
        with self._marks.phase(Phase.FORWARD, inputs[0]):
            result = (
                passes.run(call, layer, arguments, viewer) if layer else call(block, *arguments)
            )
        if not autograd.is_recording():
            wait_on_host(leaves(result))
        self._after_loss(block, arguments, result)
        return result

    def _backward_of_array(
        self, backward: Function, head: NDArray, out_grad: Any = None, *more: Any, **options: Any
    ) -> None:
        self._backward_of_heads(backward, head, out_grad, *more, **options)

    def _backward_of_heads(
        self, backward: Function, heads: Any, head_grads: Any = None, *more: Any, **options: Any
    ) -> None:
        arrays = leaves(heads)
        self._before_backward()
        with self._marks.phase(Phase.BACKWARD):
            backward(heads, head_grads, *more, **options)
        is_listed = isinstance(head_grads, list | tuple)
        self._after_backward(arrays, head_grads if is_listed else [head_grads] * len(arrays))
        self._is_reduced = False

    def _reduce(self, reduce: Function, trainer: gluon.Trainer) -> None:
        self._measure_before_reduction()
        with self._marks.phase(Phase.OPTIMIZER):
            reduce(trainer)

    def _measure_before_reduction(self) -> None:
        if not self._is_reduced:
            self._is_reduced = True
            self._before_reduction()

    def _update(
        self, update: Function, trainer: gluon.Trainer, batch_size: Any, *more: Any, **options: Any
    ) -> None:
        follower = self._follower
        if not (self._recorder.active and follower.models.are_trained_by(trainer)):
            return update(trainer, batch_size, *more, **options)  # type: ignore[no-any-return]
        self._measure_before_reduction()
        for vector in follower.signals.queued():
            vector.wait_to_read()  # outside the guard, for the reasons in `wait_on_host`
        step = self._before_update(trainer, batch_size)
        self._updating = trainer
        try:
            with self._marks.phase(Phase.OPTIMIZER):
                update(trainer, batch_size, *more, **options)
        finally:
            self._updating = None
        if step is not None:
            self._after_update(step, trainer)
        return None

    def _run_optimizer(
        self, run: Function, trainer: gluon.Trainer, *more: Any, **options: Any
    ) -> None:
        """Gradients have been summed over devices and workers by now, if they ever are."""
        if trainer is self._updating:
            self._before_optimizer(trainer)
        run(trainer, *more, **options)
