"""What incidents="full" keeps of a faulty call, and the way back from it to the fault."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import smhook
from smhook import Trial
from smhook.adapter import Note, Recorder, names
from smhook.exceptions import ConfigError, TensorUnavailable, UnsupportedTensor
from smhook_torch.losses.rows import losses_of
from smhook_torch.models.model import Model
from smhook_torch.replay.packing import pack, unpack
from smhook_torch.replay.rerun import replay, set_random_state
from smhook_torch.replay.sandbox import sandbox
from smhook_torch.replay.tape import Output, TapedCall
from smhook_torch.replay.verdict import judge
from smhook_torch.tensors.nested import map_tensors, tensors_held_by, tensors_in

_SETTINGS = ("random_state", "device_random_state", "autocast", "grad_enabled", "training")


@dataclass(frozen=True)
class Reproduction:
    """What `reproduce` found when it ran the stored batch through the model."""

    #: "forward", "backward", "batch", "weights", "loss" or "spike"; "unknown" if it did not show.
    origin: str
    #: The innermost module's path, and the operator or autograd node.
    layer: str | None
    operation: str | None
    message: str
    global_step: int
    #: The batch: `model(*args, **kwargs)` is the faulty call.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Of a spike: what the loss compared the outputs with, and each row's loss on replay.
    targets: Tensor | None = None
    row_losses: list[float] | None = None


def store(
    recorder: Recorder,
    name: str,
    call: TapedCall,
    loss: float | None,
    loss_scale: float | None,
    spike: dict[str, Any] | None = None,
) -> str | None:
    """Attach the call to the run. Returns `name`, or None after saying why it is not stored."""
    model = call.model
    outputs = {
        path: [x.value if x.is_intact else None, x.is_whole, x.gradient, x.reached]
        for path, x in (call.outputs or {}).items()
    }
    content = {
        "called": next(path for path, x in model.layers.items() if x.module is call.module),
        "name": model.name,
        "inputs": call.inputs,
        "outputs": outputs,
        "loss": loss,
        "loss_scale": loss_scale,
        "spike": spike,
        "training_layers": [path for path, x in model.layers.items() if x.module.training],
        **{key: getattr(call, key) for key in _SETTINGS},
    }
    earlier = {id(x): (call.buffers or {}).get(path, x) for path, x in call.module.named_buffers()}
    state = {name: earlier.get(id(x), x) for name, x in _state_of(model).items()}
    bound = recorder.settings.queue_bytes
    try:
        if _size_of(content) > bound:
            raise UnsupportedTensor(f"the batch is larger than queue_bytes={bound}")
        if _size_of([content, state]) <= bound:
            content["state"] = state
        else:
            message = f"An incident is stored without weights: they exceed queue_bytes={bound}."
            say(recorder, message)
        recorder.attach(name, pack(content))
    except UnsupportedTensor as error:
        say(recorder, f"An incident is stored without its batch and weights: {error}.")
        return None
    return name


def reproduce(
    run: Trial | str | os.PathLike[str],
    model: nn.Module,
    *,
    step: int | None = None,
    worker: str | None = None,
) -> Reproduction:
    """Load an incident's weights, modes and random state, and replay its batch in `model`.

    The run must have been recorded with `incidents="full"`. `step` (global) and `worker` choose
    among several incidents; the default is the first. Afterwards `model(*args, **kwargs)` repeats
    the faulty call, for a debugger. If the weights were too large to store, the model's are used.
    """
    trial = run if isinstance(run, Trial) else smhook.create_trial(run)
    note = _choose(trial, step, worker)
    data = trial.read_attachment(_attachment(note), note.worker, note.attempt)
    device = next((each.device for each in model.parameters()), torch.device("cpu"))
    content = unpack(data, device)
    loaded = Model(model, content["name"])
    _load_state(loaded, content)
    call = TapedCall(loaded, loaded.layers[content["called"]].module, 0, content["training"])
    for key in _SETTINGS:
        setattr(call, key, content[key])
    call.inputs, call.device, call.outputs = content["inputs"], device, {}
    if device.type == "cpu":
        call.device_random_state = None
    for path, (value, is_whole, gradient, reached) in content["outputs"].items():
        output = call.outputs[path] = Output(torch.empty(0) if value is None else value, is_whole)
        output.version -= value is None
        output.gradient, output.reached = gradient, reached
    if content.get("spike"):
        return _reproduce_spike(call, content["spike"]["term"], note.global_step or 0)
    verdict = judge([call], content["loss"], content["loss_scale"])
    set_random_state(call)
    layer = verdict.layer
    return Reproduction(
        verdict.cause.origin,
        layer.name if layer else None,
        verdict.cause.op,
        verdict.detail,
        note.global_step or 0,
        *call.inputs,
    )


def _reproduce_spike(call: TapedCall, term: Any, step: int) -> Reproduction:
    args, kwargs = map_tensors(torch.clone, call.inputs)
    precision = torch.autocast(call.device.type, call.autocast, call.autocast is not None)
    with torch.no_grad():
        with sandbox(call.module, call.device, None), precision:
            set_random_state(call)
            outputs = tensors_held_by(call.module(*args, **kwargs))
        losses = term and losses_of(outputs.values(), term)
    origin, message = "spike", "The model gives the outputs that it gave in training."
    if losses:
        message = "Each row has the loss that it had in training."
    elif not replay(call).matches:
        origin, message = "unknown", "The replay gave other outputs than training did."
    set_random_state(call)
    targets = term and term["fields"]["target"]
    return Reproduction(origin, None, None, message, step, *call.inputs, targets, losses)


def _attachment(note: Note) -> str:
    return str(note.data.get("incident", note.data).get("attachment") or "")


def _choose(trial: Trial, step: int | None, worker: str | None) -> Note:
    """A NaN comes before any spike."""
    found = (filter(_attachment, trial.notes(kind)) for kind in (names.NON_FINITE, names.SPIKE))
    notes = [x for each in found for x in sorted(each, key=lambda x: (-x.attempt, x.global_step))]
    if not notes:
        raise TensorUnavailable(
            f"{trial.path} has no incident with a batch: that takes a NaN or a spike under "
            'incidents="full".'
        )
    for note in notes:
        if step in (None, note.global_step) and worker in (None, note.worker):
            return note
    stored = ", ".join(f"step {each.global_step} of {each.worker}" for each in notes)
    raise TensorUnavailable(f"{trial.path} has no such incident. It has: {stored}.")


def _load_state(model: Model, content: dict[str, Any]) -> None:
    ours = _state_of(model)
    stored = content.get("state", ours)
    misfits = [
        name
        for name in ours | stored
        if name not in ours or name not in stored or ours[name].shape != stored[name].shape
    ]
    if misfits or content["called"] not in model.layers:
        raise ConfigError(
            f"This is not the incident's model, {model.name}: "
            f"they differ in {', '.join(misfits[:5]) or content['called']}."
        )
    with torch.no_grad():
        for name, tensor in ours.items():
            tensor.copy_(stored[name])
    training = set(content["training_layers"])
    for path, layer in model.layers.items():
        layer.module.training = path in training


def _state_of(model: Model) -> dict[str, Tensor]:
    return {each.name: each.tensor for each in (*model.parameters, *model.buffers)}


def _size_of(value: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(value).values())


def say(recorder: Recorder, message: str) -> None:
    recorder.notice(f"failed:incident:{message}", message)  # that prefix is heard on every rank
