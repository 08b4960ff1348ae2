"""Shows the probes what attention layers and routers do in a training step's forward passes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smhook.adapter import Mode, OpenStep
from smhook.probes import Probes
from smhook_torch.models.model import Layer, Model
from smhook_torch.probes.attention import Logits
from smhook_torch.probes.calls import Calls, Ear
from smhook_torch.probes.experts import Choices, mixture_around, name_of
from smhook_torch.steps.job import Call, Job, Observer

_PASSES = 4  # of a step, through each module
#: A model that has shown neither on so many steps is left alone.
_PATIENCE = 4


class Transformers(Observer):
    def __init__(self, job: Job, probes: Probes) -> None:
        self._job = job
        self._probes = probes
        self._calls: dict[Model, Calls] = {}
        self._listening: Calls | None = None
        self._logits, self._choices = Logits(), Choices()
        self._mixtures: dict[tuple[Layer, int], Layer | None] = {}
        self._routed: dict[tuple[Layer, int], list[Tensor]] = {}
        self._passes: Counter[tuple[Model, int]] = Counter()
        self._looks: Counter[Model] = Counter()
        self._transformers: set[Model] = set()

    def forward_began(self, call: Call) -> None:
        self._stop()
        step, model = self._job.probed_step(), call.model
        if step is None or step.mode is not Mode.TRAIN or not torch.is_grad_enabled():
            return
        is_hopeless = self._looks[model] >= _PATIENCE and model not in self._transformers
        if call.compiled or model.root.is_loss or is_hopeless:
            return
        self._passes[model, id(call.module)] += 1
        if self._passes[model, id(call.module)] <= _PASSES:
            self._listening = self._calls.get(model) or self._make_calls(model)
            self._listening.listen()

    def forward_ended(self, call: Call, output: Any) -> None:
        self._stop()

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        self._stop()

    def step_ending(self, step: OpenStep) -> None:
        self._stop()
        if not self._passes:
            return
        self._looks.update({model for model, _ in self._passes})
        routed, self._routed, self._passes = self._routed, {}, Counter()
        if reduced := self._logits.take():
            layers = [layer for some, _ in reduced for layer in some]
            self._transformers.update(layer.model for layer in layers)
            places = [(name_of(layer), layer.place.details) for layer in layers]
            self._probes.attention(step, places, [rows for _, rows in reduced])
        for (layer, count), chosen in routed.items():
            self._transformers.add(layer.model)
            self._probes.routing(step, name_of(layer), count, chosen, **layer.place.details)

    def detach(self) -> None:
        self._stop()

    def _stop(self) -> None:
        """A pass that raises has no end, so each later event calls this."""
        calls, self._listening = self._listening, None
        if calls is None:
            return
        calls.stop()
        for key, chosen in self._choices.take().items():
            if key not in self._mixtures:
                self._mixtures[key] = mixture_around(*key)
            if mixture := self._mixtures[key]:
                self._routed.setdefault((mixture, key[1]), []).extend(chosen)

    def _make_calls(self, model: Model) -> Calls:
        ears: dict[str, Ear] = {
            "scaled_dot_product_attention": self._logits.of_fused,
            "softmax": self._logits.of_softmax,
            "topk": self._choices.of_topk,
            "max": self._choices.of_best,
            "argmax": self._choices.of_best,
        }
        self._calls[model] = Calls(self._job.recorder, model, ears)
        return self._calls[model]
