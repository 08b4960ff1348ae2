"""Sparing a step JAX's checks of its arguments in Python, which take 10 µs for each array.

JAX makes them on each call that comes to the hook. The twin's call makes them again, in C++.
"""

import weakref
from typing import Any

import jax
from jax.api_util import shaped_abstractify

from smhook.adapter import Function, Patches
from smhook_jax import _private

#: The option under which a call's arguments travel past the checks.
UNCHECKED = "smhook_arguments"
_MOST_FUNCTIONS = 64


class Dispatch:
    def __init__(self) -> None:
        #: The programs that have twins.
        self.jaxprs: weakref.WeakSet[Any] = weakref.WeakSet()
        #: By the id of a step's function: what its last arrays were, and the types of those.
        self._last: dict[int, tuple[list[Any], tuple[Any, ...]]] = {}
        self._is_on = True

    def patch(self, patches: Patches) -> None:
        if all(
            (
                _private.find_types,
                _private.check_and_run,
                _private.is_outside_traces,
                _private.Array,
            )
        ):
            patches.wrap(_private.pjit, _private.FIND_TYPES, self._around_types)
            patches.wrap(_private.pjit, _private.CHECK_AND_RUN, self._around_checks)

    def _around_types(self, infer: Function, /, *given: Any) -> Any:
        if len(given) != 3 or id(given[0]) not in self._last:
            return infer(*given)
        function, args, array = id(given[0]), given[2], _private.Array
        arrays = [(x.aval, x.sharding) if type(x) is array else None for x in args]
        last, types = self._last[function]
        if arrays == last:
            each = zip(arrays, types, args, strict=True)
            types = tuple([old if key else shaped_abstractify(x) for key, old, x in each])
        else:
            types = infer(*given)
        self._last[function] = arrays, types
        return types

    def _around_checks(self, run: Function, call: Any, args: Any, /, *more: Any) -> Any:
        is_step = self._is_on and call.params["jaxpr"] in self.jaxprs
        if not (is_step and _private.is_outside_traces()) or jax.config.jax_debug_key_reuse:
            return run(call, args, *more)
        if len(self._last) < _MOST_FUNCTIONS:
            self._last.setdefault(id(more[0]), ([], ()))
        parcel = [args]
        try:
            return run(call._replace(params={**call.params, UNCHECKED: parcel}), [], *more)
        except Exception:
            if not parcel:
                raise
        self._is_on = False  # it never reached the hook: this release of JAX goes another way
        return run(call, args, *more)
