"""Following forward passes: which modules are tapped, and what their calls mean."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import nn

from smhook.adapter import Kind, Mode, OpenStep, live_instances
from smhook_torch import _private
from smhook_torch.models.model import Layer, Model, unwrap, wrapper_name
from smhook_torch.models.taps import Tap, is_not_a_real_pass
from smhook_torch.steps.activations import INPUT, KINDS, OF_LAYERS, OUTPUT, Activations
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.criteria import Criteria
from smhook_torch.steps.job import Call, Job
from smhook_torch.steps.unseen import UnseenUpdates
from smhook_torch.tensors.nested import keyed_tensors_in

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_INPUTS = frozenset({Kind.INPUT, Kind.BATCH, Kind.LABEL})
_MOST_SEARCHES = 3
_REGISTER_IT = "If you compile the model, register what torch.compile returns."


class Forward:
    """Roots and loss modules are always tapped; other layers only on steps that need them.

    A model's first step is a survey, with every layer tapped. It shows the order of execution,
    and whether the loop calls the model's parts instead of the model, as Lightning's does.
    """

    def __init__(
        self,
        job: Job,
        steps: Steps,
        activations: Activations,
        criteria: Criteria,
        unseen: UnseenUpdates,
    ) -> None:
        self._job = job
        self._recorder = recorder = job.recorder
        self._steps = steps
        self._activations = activations
        self._criteria = criteria
        self._unseen = unseen
        #: Standing taps, by the module's id; and each model's passing ones.
        self._standing: dict[int, Tap] = {}
        self._passing: dict[Model, list[Tap]] = {}
        self._surveyed: set[Model] = set()
        self._compiled: set[Model] = set()
        self._searches = 0
        #: Called at each pass that takes no short cut.
        self.on_pass: Callable[[], None] = lambda: None
        #: Called once, ahead of the next forward pass. It may replace the model's taps.
        self._before_next_pass: Callable[[], object] | None = None
        #: The thread that is inside an outermost call, if any, and the layer that it called.
        self._inside: int | None = None
        self._outermost: Layer | None = None
        self._before = recorder.guard("following a forward pass", self._before_call)
        self._after = recorder.guard("following a forward pass", self._after_call)
        self._tell = recorder.guard("following a forward pass", job.observers.tell)
        self._before_layer = recorder.guard("capturing a layer's inputs", self._take_inputs)
        self._after_layer = recorder.guard("capturing a layer's outputs", self._take_outputs)

    def attach(self, model: Model, registered: nn.Module) -> None:
        """Tap the model, and the wrappers that hide its calls."""
        hiding = ("OptimizedModule", "DataParallel")
        wrappers = [each for each in unwrap(registered)[1] if wrapper_name(each) in hiding]
        for module in (*wrappers, model.module):
            self._stand(module, model.root)
        if any(isinstance(each, _private.OptimizedModule) for each in wrappers):
            self._compiled.add(model)
        for layer in model.layers.values():
            if layer.is_loss:
                self._stand(layer.module, layer)
        self._tap_layers(model, model not in self._surveyed and not self._is_compiled(model))

    def detach(self) -> None:
        for model in list(self._passing):
            self._tap_layers(model, False)
        for tap in self._standing.values():
            tap.remove()

    def before_next_pass(self, callback: Callable[[], object]) -> None:
        self._before_next_pass = callback

    def begin_manual_step(self, mode: Mode) -> None:
        self.prepare(self._steps.begin(mode, is_manual=True))

    # Which modules are tapped

    def prepare(self, step: OpenStep) -> None:
        """Tap or free the layers, as this step needs."""
        wanted = not OF_LAYERS.isdisjoint(self._activations.kinds(step))
        if not wanted and not self._passing:
            return
        for model in self._job.models:
            if self._is_compiled(model):
                self._tap_layers(model, self._activations.are_selected(step.plan, model))
            else:
                self._tap_layers(model, wanted or model not in self._surveyed)

    def step_ending(self, step: OpenStep, called: set[Layer]) -> None:
        self._activations.pass_ended()  # in case the last one raised
        self._criteria.step_ending()
        if self._steps.has_trained_unseen:
            self._search(step)
        elif len(self._surveyed) < len(self._job.models):
            for model in {layer.model for layer in called} - self._surveyed:
                self._finish_survey(model)

    def _finish_survey(self, model: Model) -> None:
        self._surveyed.add(model)
        if model.root.place.order is None:
            self._await_later_parts(model)
        self._activations.place_the_rest(model)
        if isinstance(model.module, torch.jit.ScriptModule) and len(model.layers) > 1:
            self._tell_hidden(model, "TorchScript runs its layers out of sight")
        elif any(isinstance(x, nn.DataParallel) and len(x.device_ids) > 1 for x in model.wrappers):
            self._tell_hidden(model, "DataParallel runs copies of its layers")

    def _await_later_parts(self, model: Model) -> None:
        """A loop that calls a model's parts may come to others later, as layer by layer."""
        idle = {""}
        for path, layer in model.layers.items():
            if path and layer.place.order is None and path.rpartition(".")[0] in idle:
                idle.add(path)
        taps = {tap.layer.path: tap for tap in self._passing.get(model, ())}
        for path in idle & taps.keys():
            if next(taps[path].module.parameters(), None) is not None:
                self._promote(taps[path])

    def _search(self, step: OpenStep) -> None:
        """A step was trained with no forward pass in sight: look for where it went."""
        for model in self._job.models:
            if model.root.is_loss:
                continue
            if self._searches < _MOST_SEARCHES:
                self._surveyed.discard(model)
                if not self._standing[id(model.module)].is_installed:
                    model.refresh()
                    self._stand(model.module, model.root)
                self._tap_wrappers(model)
                self._tap_layers(model, not self._is_compiled(model))
            elif model not in self._surveyed:
                self._surveyed.add(model)
                self._tap_layers(model, False)
            self._activations.place_the_rest(model)
            if not KINDS.isdisjoint(step.plan.kinds):
                why = f"its forward pass at step {step.global_step} was out of sight"
                self._tell_hidden(model, f"{why}, as in compiled code", _REGISTER_IT)
        self._searches += 1

    def _tell_hidden(self, model: Model, why: str, advice: str = "") -> None:
        step = self._recorder.step
        if step and (step.plan.health or self._activations.are_selected(step.plan, model, True)):
            message = f"Layer inputs and outputs of {model.name} are not stored: {why}."
            self._recorder.notice(
                f"hidden:{model.name}", message, unseen=OF_LAYERS, with_hook=advice
            )

    def _tap_wrappers(self, model: Model) -> list[Any]:
        """Find what torch.compile made of a model that was registered bare."""
        wrappers = live_instances(_private.OptimizedModule)
        found = [each for each in wrappers if unwrap(each)[0] is model.module]
        for wrapper in found:
            self._stand(wrapper, model.root)
            self._compiled.add(model)
        return found

    def _stand(self, module: nn.Module, layer: Layer) -> None:
        tap = self._standing.get(id(module))
        if tap is None or not tap.is_installed:
            handler = self._on_layer if layer.is_loss else self._on_entry
            self._standing[id(module)] = Tap(module, layer, handler)

    def _tap_layers(self, model: Model, on: bool) -> None:
        taps = self._passing.get(model)
        if taps is not None and not (on and [x.layer for x in taps] == self._bare(model)):
            for tap in self._passing.pop(model):
                tap.remove()
        if on and model not in self._passing:
            self._passing[model] = [Tap(x.module, x, self._on_layer) for x in self._bare(model)]

    def _bare(self, model: Model) -> list[Layer]:
        return [x for x in model.layers.values() if id(x.module) not in self._standing]

    def _is_compiled(self, model: Model) -> bool:
        return model.has_compiled_parts or model in self._compiled

    # What a call means

    def _on_entry(self, tap: Tap, compiling: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if self._inside is not None:
            return self._on_layer(tap, compiling, args, kwargs)
        if self._job.is_suspended or is_not_a_real_pass():
            return tap.run(compiling, args, kwargs)
        if (callback := self._before_next_pass) is not None:
            self._before_next_pass = None
            callback()
            if not tap.is_installed:
                return tap.run_anew(compiling, args, kwargs)
        job, layer = self._job, tap.layer
        call = Call(layer.model, layer.module, args, kwargs, False)
        is_eager = self._before(layer, call, bool(compiling))
        self._inside = job.thread = get_ident()
        self._outermost = layer
        if job.marks.on:
            job.marks.forward_begins()
        try:
            if is_eager:
                with torch.compiler.set_stance("force_eager"):
                    output = tap.run(None, args, kwargs)
            else:
                output = tap.run(compiling, args, kwargs)
        finally:
            self._inside = None
            if job.marks.on:
                job.marks.phase_ends()
        if self._passing or not self._steps.progress.is_light:
            self._after(layer, call, output)
        elif job.observers.calls["forward_ended"]:
            self._tell("forward_ended", call, output)
        return output

    def _on_layer(self, tap: Tap, compiling: Any, args: _Args, kwargs: _Kwargs) -> Any:
        layer, inside = tap.layer, self._inside
        if (
            (inside is not None and (layer is self._outermost or inside != get_ident()))
            or self._job.is_suspended
            or is_not_a_real_pass()
        ):
            return tap.run(compiling, args, kwargs)
        if inside is None and not layer.is_loss:
            is_unsure = layer.model not in self._surveyed
            has_run_whole = layer.model.root in self._steps.progress.called
            if is_unsure and not has_run_whole and keyed_tensors_in((args, kwargs)):
                self._promote(tap)
                return self._on_entry(tap, compiling, args, kwargs)
            if not self._steps.is_under_way:
                return tap.run(compiling, args, kwargs)
        elif inside is None and self._criteria.is_stray(layer):
            return tap.run(compiling, args, kwargs)
        self._before_layer(layer, args, kwargs)
        output = tap.run(compiling, args, kwargs)
        self._after_layer(layer, output)
        return output

    def _promote(self, tap: Tap) -> None:
        """The loop calls this layer itself, so its calls can begin steps."""
        self._passing[tap.layer.model].remove(tap)
        self._standing[id(tap.module)] = tap
        tap.handler = self._on_entry

    def _before_call(self, layer: Layer, call: Call, is_compiling: bool) -> bool:
        """Returns whether to run a compiled model eagerly, to show its layers."""
        model = call.model
        can_be_eager = not is_compiling
        if is_compiling and model not in self._compiled:
            self._compiled.add(model)
            wrappers = self._tap_wrappers(model)
            # fullgraph=True raises if a call that it has begun compiles nothing.
            can_be_eager = bool(wrappers) and not any(
                getattr(each.dynamo_ctx, "fullgraph", True) for each in wrappers
            )
        step = self._steps.forward_begins(layer, may_be_light=not self._passing)
        call.compiled = model.has_compiled_parts or model in self._compiled
        if not model.root.is_loss and step.plan.health:
            self._job.call = call
        if self._steps.progress.is_light and not self._passing:
            self._job.observers.tell("forward_began", call)
            return False
        self.on_pass()
        self.prepare(step)
        if not KINDS.isdisjoint(self._activations.kinds(step)):
            self._activations.pass_began(layer)
            self._take_inputs(layer, call.args, call.kwargs)
        is_eager = call.compiled and self._needs_eager(step, model, can_be_eager)
        self._job.observers.tell("forward_began", call)
        return is_eager

    def _needs_eager(self, step: OpenStep, model: Model, can_be_eager: bool) -> bool:
        if not self._activations.are_selected(step.plan, model):
            if step.plan.health_due and Kind.OUTPUT in step.plan.kinds:
                self._recorder.notice(
                    f"compiled:{model.name}",
                    f"{model.name} is compiled, so `health` leaves out its layers' outputs. "
                    "Select them to have it run eagerly on the steps that save them.",
                    quiet=True,
                )
            return False
        if can_be_eager:
            self._recorder.notice(
                f"eager:{model.name}",
                f"{model.name} is compiled, but runs eagerly on the steps that save its layers' "
                "inputs or outputs. Rounding and random numbers may differ on those steps.",
            )
        else:
            self._tap_layers(model, False)
            why = f"at step {step.global_step} it ran inside compiled code"
            self._tell_hidden(model, why, _REGISTER_IT)
        return can_be_eager

    def _after_call(self, layer: Layer, call: Call, output: Any) -> None:
        self._take_outputs(layer, output)
        self._activations.pass_ended()
        self._criteria.model_returned(layer, output)
        self._steps.forward_ends()
        if not self._job.optimizers and self._recorder.step is not None:
            self._unseen.forward_ended(self._recorder.step)
        self._job.observers.tell("forward_ended", call, output)

    def _take_inputs(self, layer: Layer, args: _Args, kwargs: _Kwargs) -> None:
        step = self._recorder.step
        if step is None:
            return
        kinds = self._activations.kinds(step)
        is_inner = layer.path and not layer.is_loss
        if Kind.INPUT in kinds if is_inner else not _INPUTS.isdisjoint(kinds):
            self._activations.capture(layer, INPUT, (args, kwargs))

    def _take_outputs(self, layer: Layer, output: Any) -> None:
        step = self._recorder.step
        if step is None:
            return
        if layer.place.order is None and (layer.path or not self._is_compiled(layer.model)):
            self._activations.place(layer)
        kinds = self._activations.kinds(step)
        if layer.is_loss:
            self._criteria.module_returned(layer, output)
            is_wanted = Kind.LOSS in kinds or Kind.OUTPUT in kinds
        else:
            is_wanted = (Kind.OUTPUT if layer.path else Kind.PREDICTION) in kinds
        if is_wanted:
            self._activations.capture(layer, OUTPUT, output)
