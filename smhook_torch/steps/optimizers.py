"""Which optimizers train the registered models, and which of them make up one step."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from smhook.adapter import live_instances
from smhook_torch.models.model import Model, Variable
from smhook_torch.steps.variables import Variables

#: An optimizer that has been idle for this many steps is no longer waited for.
_PATIENCE = 16


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in getattr(optimizer, "param_groups", ()) for x in group["params"]]


def held_by(optimizer: Optimizer) -> set[int]:
    """The ids of its parameters. A bare tensor, such as an attack's, belongs to no model."""
    return {id(each) for each in parameters_of(optimizer) if isinstance(each, nn.Parameter)}


def optimizers_holding(identities: set[int]) -> list[Optimizer]:
    return [x for x in live_instances(Optimizer) if not identities.isdisjoint(held_by(x))]


@dataclass(eq=False, slots=True)
class KnownOptimizer:
    """An optimizer that holds registered parameters."""

    optimizer: weakref.ref[Optimizer]
    sizes: list[int] = field(default_factory=list)
    identities: frozenset[int] = frozenset()
    #: Its place among the job's optimizers, by first use.
    number: int | None = None


class Optimizers:
    def __init__(self, variables: Variables) -> None:
        #: Those that a step waits for, and that are alive.
        self.in_use: list[Optimizer] = []
        self._variables = variables
        self._seen: dict[int, KnownOptimizer] = {}
        #: The optimizers that a step waits for, with the last step in which each was used.
        self._expected: dict[KnownOptimizer, int] = {}
        #: The one of them, if there is only one, as in most jobs.
        self.sole: KnownOptimizer | None = None
        self._has_searched = False
        #: Optimizers made since the last update, and whether a model has joined since then.
        self._made: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_news = False
        #: The one that goes first, in a loop where several take turns.
        self._leader: KnownOptimizer | None = None
        self._numbers = itertools.count()
        self._steps = 0

    def model_joined(self) -> None:
        for known in self._seen.values():
            known.sizes = []
        self._has_searched, self._has_news, self.sole = False, True, None
        if self._expected and not self._steps:
            self._introduce(next(iter(self._expected)))  # the first round may still be going on

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._made.add(optimizer)
        self._has_news, self.sole = True, None

    def know(self, optimizer: Optimizer) -> KnownOptimizer | None:
        """None for an optimizer of other models."""
        known = self._seen.get(id(optimizer))
        if known is None or known.optimizer() is not optimizer:
            self._seen = {key: x for key, x in self._seen.items() if x.optimizer() is not None}
            known = self._seen[id(optimizer)] = KnownOptimizer(weakref.ref(optimizer))
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if sizes != known.sizes:
            self._variables.refresh()
            held = map(id, parameters_of(optimizer))
            known.sizes, known.identities = sizes, self._variables.identities.intersection(held)
        return known if known.identities else None

    def adopt(self, optimizer: Optimizer) -> KnownOptimizer | None:
        """Take a first optimizer that has no gradients to apply for the registered models' own.

        It was made for an earlier copy of the model. Its steps must count, or there would be
        none, and no rule could say that nothing is learnt.
        """
        if self.in_use or any(each.grad is not None for each in parameters_of(optimizer)):
            return None
        known = self._seen[id(optimizer)]
        known.identities = self._variables.identities
        return known

    def claim(self, optimizer: Optimizer, model: Model) -> KnownOptimizer:
        """Take an optimizer for this model's own, though it holds only copies of the parameters."""
        known = self.know(optimizer)
        if known is None:
            known = self._seen[id(optimizer)]
            known.identities = frozenset(id(each.tensor) for each in model.parameters)
        if known not in self._expected:
            self._introduce(known)
        return known

    def search(self) -> list[KnownOptimizer]:
        """Every optimizer in the process that holds registered parameters, used or not."""
        built = (each for each in live_instances(Optimizer) if hasattr(each, "param_groups"))
        return [known for known in map(self.know, built) if known is not None]

    def by_identity(self, identity: int) -> Optimizer | None:
        """The optimizer that a GradScaler's records mean."""
        known = self._seen.get(identity)
        if known is not None and (optimizer := known.optimizer()) is not None:
            return optimizer
        return next((each for each in live_instances(Optimizer) if id(each) == identity), None)

    def used(self, known: KnownOptimizer) -> None:
        if known not in self._expected or known.number is None or self._has_news:
            self._introduce(known)
        self._expected[known] = self._steps

    def _introduce(self, known: KnownOptimizer) -> None:
        for other in [x for x in self._expected if x is not known]:
            if other.identities == known.identities and self._expected[other] < self._steps:
                del self._expected[other]  # replaced, as when SGD takes over from Adam
                known.number = other.number
        if known.number is None:
            known.number = next(self._numbers)
        self._expected[known] = self._steps
        # The other parameters may have an optimizer whose turn is still to come in this step.
        # Frozen ones count: a GAN rests each half so.
        others: list[KnownOptimizer] = []
        if not self._has_searched and known.identities != self._variables.identities:
            self._has_searched, others = True, self.search()
        for other in (*others, *filter(None, map(self.know, self._made))):
            if not other.identities <= known.identities:
                self._expected.setdefault(other, self._steps)
        self._made.clear()
        self._has_news = False
        self._publish()

    def note_turns(self, updated: Sequence[KnownOptimizer | None]) -> None:
        """After an evaluation the order is learnt afresh."""
        if not updated:
            self._leader = None
        elif len(updated) > 1 and self._leader not in self._expected:
            self._leader = updated[0]

    def begins_a_round(self, known: KnownOptimizer | None) -> bool:
        return known is not None and (known is self._leader or known not in self._expected)

    def step_ended(self) -> None:
        if self.sole is not None:
            self._expected[self.sole] = self._steps
        self._steps += 1
        if len(self._expected) > 1:
            oldest = min(self._steps - _PATIENCE, max(self._expected.values()))
            self._expected = {x: last for x, last in self._expected.items() if last >= oldest}
            self._publish()

    def _publish(self) -> None:
        self.sole = next(iter(self._expected)) if len(self._expected) == 1 else None
        alive = (known.optimizer() for known in self._expected)
        self.in_use[:] = [optimizer for optimizer in alive if optimizer is not None]

    def awaits_more_than(self, used: Collection[KnownOptimizer | None]) -> bool:
        return len(self._expected) > 1 and any(known not in used for known in self._expected)

    def variables_of(self, known: KnownOptimizer) -> list[Variable]:
        return [x for x in self._variables.parameters if id(x.tensor) in known.identities]

    def strays_beside(self, known: KnownOptimizer) -> list[Variable]:
        """The parameters of this optimizer's models that have a gradient and no optimizer."""
        parameters = self._variables.parameters
        if len(known.identities) == len(parameters):
            return []
        models = {variable.layer.model for variable in self.variables_of(known)}
        owned = known.identities.union(*(other.identities for other in self._expected))
        return [
            x
            for x in parameters
            if x.layer.model in models and id(x.tensor) not in owned and x.tensor.grad is not None
        ]
