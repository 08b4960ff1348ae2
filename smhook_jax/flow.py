"""What can be told of a value from the operations around it, before the program runs."""

from typing import Any

import jax.numpy as jnp
from jax.extend import core

from smhook.adapter import Kind
from smhook.probes import ACTIVATIONS
from smhook_jax.marks import PRIMITIVE

CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_MOVES = ("convert_element_type", "reshape", "squeeze", "transpose", "sharding_constraint")


class Flow:
    """Which operations make and use each variable of a program."""

    def __init__(self, jaxpr: Any) -> None:
        self._makers = {id(var): each for each in jaxpr.eqns for var in each.outvars}
        self._users: dict[int, list[tuple[int, Any]]] = {}
        for place, each in enumerate(jaxpr.eqns):
            for atom in each.invars:
                self._users.setdefault(id(atom), []).append((place, each))

    def first_use(self, atom: Any) -> int:
        return self._users[id(atom)][0][0]

    def is_zeros(self, atom: Any) -> bool:
        if self.maker_of(atom) == "broadcast_in_dim":
            atom = self._makers[id(atom)].invars[0]
        return isinstance(atom, core.Literal) and not atom.val

    def maker_of(self, atom: Any) -> str | None:
        return self._makers[id(atom)].primitive.name if id(atom) in self._makers else None

    def activation_of(self, var: Any) -> str | None:
        """The function that a layer's output goes to, and to nothing else."""
        users = [x for x in self._users_of(var) if x.primitive.name not in ("gt", "lt")]  # a slope
        if len(users) != 1:
            return None
        inner = users[0].params.get("call_jaxpr")
        function = inner.eqns[0] if inner is not None and inner.eqns else users[0]
        name = function.params.get("name", function.primitive.name).replace("logistic", "sigmoid")
        # A model's probabilities are meant to saturate.
        after = [each.params.get("mark") for each in self._users_of(users[0].outvars[0])]
        is_final = any(mark and mark.labels[0].kind is Kind.PREDICTION for mark in after)
        return name if name in ACTIVATIONS and not is_final else None

    def is_only_summed(self, var: Any) -> bool:
        return {each.primitive.name for each in self._users_of(var)} == {"reduce_sum"}

    def squash_of(self, atom: Any) -> str | None:
        """ "softmax" or "sigmoid" if that made it, else "". None if its making is out of sight."""
        name = self.maker_of(atom)
        if name in (None, "scan", "while", "cond", "shard_map"):
            return None
        maker = self._makers[id(atom)]
        if maker.primitive is PRIMITIVE or name in _MOVES:
            return self.squash_of(maker.invars[maker.outvars.index(atom)])
        if name in CALLS:
            inner = next(core.jaxprs_in_params(maker.params))
            return Flow(inner).squash_of(inner.outvars[maker.outvars.index(atom)])
        if name == "div" and self.maker_of(maker.invars[0]) == "exp":
            return "softmax"
        return "sigmoid" if name == "logistic" else ""

    def follows_from_floats(self, atom: Any) -> bool:
        """True for a test of a loss or a gradient. False for one of a counter."""
        waiting, visited = [atom], set()
        while waiting:
            atom = waiting.pop()
            if jnp.issubdtype(atom.aval.dtype, jnp.floating):
                return True
            maker = self._makers.get(id(atom))
            if id(atom) not in visited and maker is not None and len(maker.outvars) == 1:
                visited.add(id(atom))
                waiting += maker.invars
        return False

    def _users_of(self, var: Any) -> list[Any]:
        return [each for _, each in self._users.get(id(var), ())]
