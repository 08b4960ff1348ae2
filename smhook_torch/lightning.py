"""The hook as a PyTorch Lightning callback."""

import contextlib
import importlib
import sys
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

from torch import Tensor

from smhook.adapter import Choices, Mode, Resume
from smhook_torch.hook import Hook

__all__ = ["LightningHook"]


def _callback_classes() -> tuple[type, ...]:
    """Lightning has two package names, and each Trainer takes only its own Callback."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    for names in ([name for name in packages if name in sys.modules], packages[:1], packages[1:]):
        with contextlib.suppress(ModuleNotFoundError):
            if names:
                return tuple(importlib.import_module(name).Callback for name in names)
    raise ModuleNotFoundError("Lightning is not installed: pip install lightning", name="lightning")


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", _callback_classes(), {})


class LightningHook(Hook, _Callback):
    """Takes the Hook's arguments: `Trainer(callbacks=[LightningHook("runs/a")])`.

    Its step counts are part of every checkpoint, so `fit(ckpt_path=...)` carries on from there.
    """

    how_to_attach = "pass the hook in Trainer(callbacks=[...])"

    def _setup(self) -> None:
        super()._setup()
        self._batch = contextlib.ExitStack()
        self._is_evaluating = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_evaluating = stage != "fit"

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._is_evaluating:  # testing an earlier checkpoint must not take the run back
            super().load_state_dict(state)

    def on_load_checkpoint(
        self, trainer: Any, pl_module: Any, checkpoint: Mapping[str, Any]
    ) -> None:
        has_own_state = type(self).__qualname__ in checkpoint.get("callbacks", ())
        if not (has_own_state or self._is_evaluating):
            self._resume_from(Resume(train_step=checkpoint.get("global_step", 0)))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_fit(pl_module)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        ends_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if ends_epochs or trainer.global_step + 1 == trainer.max_steps:
            self.recorder.look_closely(1)

    def _register_model(self, trainer: Any, pl_module: Any) -> None:
        self._register(pl_module, joins=True)

    on_validation_start = on_test_start = on_predict_start = _register_model

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._batch.enter_context(self.step(Mode.EVAL))

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self._batch.enter_context(self.step(Mode.PREDICT))

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.ndim == 0:
            self.record_loss(loss)
        self._batch.close()

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self._batch.close()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._trainers.log(trainer.callback_metrics)

    on_test_end = on_validation_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process that Lightning spawns gets a hook of its own, with the same settings."""
        # Any other pickle may be a checkpoint, which must not hold the URL.
        arguments = self._arguments | ({} if get_spawning_popen() else {"notify": None})
        return _remade, (type(self), arguments, *Choices.of(self.recorder))


def _remade(kind: type[LightningHook], arguments: dict[str, Any], *choices: Any) -> LightningHook:
    hook = kind(**arguments)
    Choices(*choices).apply(hook.recorder)
    return hook
