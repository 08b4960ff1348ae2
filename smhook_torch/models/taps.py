"""Intercepting a module's calls without leaving a trace in its copies, files or graphs.

A tap sits in the slot that `Module.compile` uses. Unlike a forward hook, that slot is left out of
copies, is ignored by TorchScript and Dynamo, and does not turn off fast paths such as
TransformerEncoderLayer's, which would change results.
"""

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import cuda, nn
from torch.compiler import is_dynamo_compiling

from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled
from smhook_torch.models.model import Layer

SLOT, _PLAIN_CALL = _private.CALL_SLOT, _private.PLAIN_CALL

#: Takes the tap, Dynamo's frame callback if a compiled call is under way, and the arguments.
Handler = Callable[["Tap", Any, tuple[Any, ...], dict[str, Any]], Any]


class Tap:
    """Sends a module's calls to `handler`, which must answer with `run`."""

    def __init__(self, module: nn.Module, layer: Layer, handler: Handler) -> None:
        self.module = module
        self.layer = layer
        self.handler = handler
        self.displaced: Callable[..., Any] | None = vars(module).get(SLOT)
        self._thread = get_ident()
        self._set_eval_frame = _private.set_eval_frame  # found now, while Dynamo is not looking
        if _private.plain_call is not None:
            vars(module)[SLOT] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return (self.displaced or getattr(self.module, _PLAIN_CALL))(*args, **kwargs)
        if get_ident() != self._thread:
            # DataParallel's replicas share their original's attributes, and so its tap.
            called = sys._getframe(1).f_locals.get("self")
            if called is not self.module and isinstance(called, nn.Module):
                return getattr(called, _PLAIN_CALL)(*args, **kwargs)
        compiling = self._set_eval_frame(None)  # or Dynamo would compile the handler too
        try:
            return self.handler(self, compiling, args, kwargs)
        finally:
            self._set_eval_frame(compiling)

    def run(self, compiling: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.displaced or getattr(self.module, _PLAIN_CALL)
        if compiling is None:
            return call(*args, **kwargs)
        self._set_eval_frame(compiling)
        try:
            return call(*args, **kwargs)
        finally:
            self._set_eval_frame(None)

    def run_anew(self, compiling: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `run`, for a tap that was removed during the call: by way of any in its place."""
        self.displaced = vars(self.module).get(SLOT)
        return self.run(compiling, args, kwargs)

    @property
    def is_installed(self) -> bool:
        """False once removed, or overwritten by `Module.compile`."""
        return vars(self.module).get(SLOT) is self or self._tap_above() is not None

    def remove(self) -> None:
        attributes = vars(self.module)
        if attributes.get(SLOT) is not self:
            if (above := self._tap_above()) is not None:
                above.displaced = self.displaced
        elif self.displaced is None:
            del attributes[SLOT]
        else:
            attributes[SLOT] = self.displaced

    def _tap_above(self) -> "Tap | None":
        """Another hook's tap that was put over this one."""
        tap = vars(self.module).get(SLOT)
        while isinstance(tap, Tap) and tap.displaced is not self:
            tap = tap.displaced
        return tap if isinstance(tap, Tap) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Becomes None in a copy: RNNs and parametrized modules copy all their attributes."""
        return type(None), ()


uncompiled(Tap.__call__)


def is_not_a_real_pass() -> bool:
    """Whether a model is being recomputed, traced or transformed, so that it must be left alone."""
    return bool(
        _private.backward_pass() != -1
        or _private.is_tracing()
        or _private.is_transformed()
        or (_private.dispatch_modes() and _private.fake_mode())
        or is_capturing_a_graph()
    )


def is_capturing_a_graph() -> bool:
    return cuda.is_initialized() and cuda.is_current_stream_capturing()
