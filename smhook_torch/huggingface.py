"""The hook as a callback of the Hugging Face Trainer."""

from typing import Any

from transformers import TrainerCallback

from smhook.adapter import Resume
from smhook_torch.hook import Hook

__all__ = ["HuggingFaceHook"]


class HuggingFaceHook(Hook, TrainerCallback):
    """Takes the Hook's arguments: `Trainer(..., callbacks=[HuggingFaceHook("runs/a")])`.

    `train(resume_from_checkpoint=...)` carries on at the checkpoint's step.
    """

    how_to_attach = "pass the hook in Trainer(callbacks=[...]), then train or evaluate"

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.register_module(kwargs["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin_fit(kwargs["model"])  # `model_init` makes a new one for each training
        if state.global_step and self.recorder.active:
            self.flush()
            self._resume_from(Resume(train_step=state.global_step))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step + 1 == state.max_steps:
            self.recorder.look_closely(1)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self._trainers.log(metrics or {})  # the only ones that the Trainer does not log
        self.flush()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.flush()  # so that a job resumed from this checkpoint leaves no hole

    on_train_end = on_evaluate = on_save
