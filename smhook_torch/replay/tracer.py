"""Follows non-finite values through a replay, operator by operator, back to where they arose.

The first one to appear is often harmless, such as a mask's -inf. So each is labelled with its
source, the label travels with the data, and the label that reaches the end is the culprit.
"""

import bisect
import contextlib
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from smhook.probes import Origin
from smhook_torch import _private
from smhook_torch.replay.sandbox import Containment, flat, storage_of
from smhook_torch.tensors.graph import latest_node_number
from smhook_torch.tensors.nested import values_of, worst_value

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_UNINITIALISED = ("empty", "new_empty", "resize")


@dataclass(frozen=True)
class Site:
    """The innermost module, by its path, and the innermost line outside PyTorch."""

    layer: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class Cause:
    origin: Origin
    #: "nan" or "inf"; None for a tensor that has not been looked at yet.
    value: str | None = None
    site: Site = Site()
    op: str | None = None
    #: The name of the input, parameter or buffer that held the value from the start.
    holder: str | None = None
    #: It is -inf alone, and was given or written rather than computed.
    may_be_mask: bool = False
    #: The lower, the earlier it arose; 0 for when it is first used.
    rank: float = 0


class Tracer(Containment):
    def __init__(self, paths: Mapping[int, str]) -> None:
        """`paths` has each module's path by its id."""
        super().__init__()
        self._is_paused = False
        self._paths = paths
        self._causes = WeakIdKeyDictionary()  # by storage; None for one seen to be finite
        self._node_numbers: list[int] = []
        self._node_sites: list[Site] = []
        self._count = 0

    def admit(self, tensor: Tensor, cause: Cause, *, is_copy: bool) -> None:
        """Name a tensor that exists before the replay, in case it is non-finite."""
        if (storage := storage_of(tensor)) is None:
            return
        if is_copy:
            self._own[storage] = True
        self._causes[storage] = cause

    def cause_of(self, tensor: Tensor) -> Cause | None:
        """Where the tensor's non-finite values came from; None if it has none."""
        storage = storage_of(tensor)
        if storage is None or self._causes.get(storage, True) is None:
            return None
        value = worst_value(tensor)
        if value is None:
            return None
        # One that is not known is a constant of the script's: an attribute, or a global.
        cause: Cause = self._causes.get(storage) or Cause(
            "forward", site=self._site(), rank=self._count
        )
        if cause.value is None:
            rank = cause.rank or self._count
            return replace(cause, value=value, may_be_mask=_may_be_mask(tensor), rank=rank)
        return cause

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        self._count += 1
        site = self._site()
        self._place_node(site)
        if func.is_view:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        arguments = list(flat([*args, *kwargs.values()]))
        inherited = [
            x for each in arguments if isinstance(each, Tensor) and (x := self.cause_of(each))
        ]
        result, changed = self.run(func, args, kwargs)
        for tensor, storage, is_new in changed:
            if is_new:
                self._causes[storage] = None
            if not name.startswith(_UNINITIALISED) and worst_value(tensor):
                self._causes[storage] = self._blame(name, tensor, site, inherited, arguments)
        return result

    def _blame(
        self, op: str, result: Tensor, site: Site, inherited: list[Cause], arguments: list[Any]
    ) -> Cause:
        if faults := [cause for cause in inherited if not cause.may_be_mask]:
            return min(faults, key=lambda cause: cause.rank)
        may_be_mask = _may_be_mask(result)
        if inherited:
            # These are a mask's proper users, so a NaN is their doing: a row masked whole, or
            # 0 * -inf. Anywhere else the -inf was no mask.
            takes_masks = "softmax" in op or "attention" in op
            takes_masks |= op.strip("_") == "mul" and inherited[0].origin == "forward"
            if may_be_mask or not takes_masks:
                return replace(inherited[0], may_be_mask=may_be_mask)
        may_be_mask &= any(isinstance(each, float) and each == -math.inf for each in arguments)
        value, node = worst_value(result), _private.running_node()
        origin: Origin
        if node is None or torch.is_grad_enabled():  # the latter: a checkpoint's second pass
            origin, op = "forward", op.strip("_")
        else:
            origin, op, site = "backward", node.name(), self._site_of(node) or site
        return Cause(origin, value, site, op, None, may_be_mask, self._count)

    def _site_of(self, node: Any) -> Site | None:
        place = bisect.bisect_right(self._node_numbers, _private.node_number(node))
        return self._node_sites[place - 1] if place else None

    def _place_node(self, site: Site) -> None:
        """Autograd makes each node just before its operator runs."""
        number = latest_node_number()
        if not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._node_sites.append(site)

    def _site(self) -> Site:
        source = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_filename.startswith(_OWN_FOLDER):
                if code.co_filename != __file__:
                    break
            elif not code.co_filename.startswith(_TORCH_FOLDER):
                source = source or f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            if "self" in code.co_varnames[:1] + code.co_freevars:
                layer = self._paths.get(id(frame.f_locals.get("self")))
                if layer is not None:
                    return Site(layer, source)
            frame = frame.f_back
        # No module is running: this is a checkpointed function, run again by its node.
        node = _private.running_node()
        made_at = None if node is None else self._site_of(node)
        return Site(made_at.layer if made_at else "", source)


def _may_be_mask(tensor: Tensor) -> bool:
    values = values_of(tensor)
    return values is not None and bool(values.max() < math.inf)
