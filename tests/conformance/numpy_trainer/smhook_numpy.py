"""smhook for tinytrain, as a third party would write it."""

import tinytrain

from smhook import StopTraining, modes
from smhook.adapter import Adapter, BaseHook, Kind, Patches

KINDS = {"weight": Kind.WEIGHT, "bias": Kind.BIAS}


class Hook(BaseHook):
    framework = "tinytrain"
    how_to_attach = "call hook.register(model) before model.fit"

    def register(self, model):
        if self.recorder.active and model not in self._models:
            model.callbacks.append(self._callback)
            self._models.append(model)

    def _setup(self):
        self._models = []
        self._callback = self.recorder.guard("recording a step", self._record)

    def _detach(self):
        while self._models:
            self._models.pop().callbacks.remove(self._callback)

    def _record(self, model, predictions, loss, gradients):
        recorder = self.recorder
        declare, step = recorder.declare, recorder.begin_step(modes.TRAIN)
        step.scalar(declare("loss", Kind.LOSS), loss)
        step.capture([declare("output", Kind.PREDICTION)], [predictions])
        for name, value in model.parameters.items():
            gradient = declare(f"gradient/{name}", Kind.GRADIENT, source=name)
            step.capture([declare(name, KINDS[name]), gradient], [value, gradients[name]])
        recorder.end_step()
        if recorder.stop_reason is not None:
            raise StopTraining(recorder.stop_reason)


def auto_attach(make_hook):
    def hooked_fit(fit, model, *arguments, **options):
        if (hook := make_hook(Hook)) is not None:
            hook.register(model)
        return fit(model, *arguments, **options)

    patches = Patches()
    patches.wrap(tinytrain.Model, "fit", hooked_fit)
    return patches.undo


adapter = Adapter(Hook, auto_attach)
