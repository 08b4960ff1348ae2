"""A model that follows another, as in folds and trials, or that moves to another hook."""

from collections.abc import Callable
from typing import TypeVar

from smhook.job import lifecycle
from smhook.job.choices import Choices
from smhook.job.session import Session
from smhook.reader.journal import VOID, Ending

H = TypeVar("H", bound="Succession")


class Succession(Session):
    """All of a training's state is in the hook's attributes, so a copy of them can hold it."""

    def _take_over(self, model: object) -> None:
        """Have any other hook let go of a model, or optimizer, that this one is given."""
        hooks = () if self.recorder.settings.dry_run else lifecycle.open_hooks(Succession)
        for other in hooks:
            if other not in (self, self._earlier) and id(model) in other._given:
                message = (
                    f"{type(model).__name__} was given to a new hook, on {self.out_dir}, so the "
                    f"one on {other.out_dir} records it no more."
                )
                other.recorder.notice(f"moved:{id(model)}", message)
                other._let_go_of(model)

    def _has(self: H, model: object) -> H | None:
        """This hook, or that of the training before, if it follows the model."""
        return next((x for x in (self, self._earlier) if x and id(model) in x._given), None)

    def _hold(self, model: object) -> None:
        """Note a model that is now followed. One that comes back may continue its own training."""
        self._is_known_new &= bool(self._given) or self._once_held.get(id(model)) is not model
        self._given.add(id(model))
        self._once_held[id(model)] = model

    def _let_go_of(self, model: object) -> None:
        self._close(None, at_exit=True)

    def _begin_next_training(self, rejoin: Callable[[], None] | None = None) -> None:
        """Start afresh, with the same settings and no model.

        With `rejoin`, the new model may instead have joined the running loop. The earlier
        training then stays attached for some steps: if it takes one, it is the current one again,
        and `rejoin` adds the new model to it.
        """
        self._leave_earlier_training()
        earlier, old = object.__new__(type(self)), self.recorder
        vars(earlier).update(vars(self))
        lifecycle.register_before(earlier, self)
        self._build(old.settings)
        Choices.of(old).apply(self.recorder)
        self._earlier, self._is_known_new = earlier, True
        self._add_listeners()
        self._setup()
        if rejoin is None or self._resume is not None:
            self._leave_earlier_training()
            return

        def go_back() -> None:
            dropped = object.__new__(type(self))
            vars(dropped).update(vars(self), _earlier=None)
            vars(self).update(vars(earlier))
            lifecycle.unregister(earlier)
            self._training.on_update = None
            dropped._close_with(Ending(VOID))
            rejoin()

        earlier._training.on_update = go_back
        self._training.on_established = self._leave_earlier_training
