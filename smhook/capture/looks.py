"""When `health` looks at the layers, unless the user has given it a schedule."""

import functools

from smhook.config.schedule import SaveConfig
from smhook.model.mode import Mode

FIRST_LOOKS = 10
#: Steps between looks: while something is in doubt, and while all is calm.
WATCHFUL, CALM = 25, 100
_MOST_SAVED_UP = 24


@functools.lru_cache(maxsize=16)
def default_schedule(first_step: int, is_sharded: bool) -> SaveConfig:
    """The looks that all ranks take, whatever happens. `first_step` is the attempt's.

    A look at shards needs every rank, so no rank can ask for one, and they do not thin out.
    """
    settling = range(-(-first_step // WATCHFUL) * WATCHFUL, first_step + 3 * WATCHFUL, WATCHFUL)
    steps = {*range(FIRST_LOOKS), *settling}
    return SaveConfig(save_interval=WATCHFUL if is_sharded else CALM, save_steps=steps)


class Allowance:
    """A store of looks that fills slowly, so that a noisy run cannot make them usual."""

    def __init__(self, steps_for_one: int) -> None:
        self._steps_for_one = steps_for_one
        self._left, self._counted_at = float(_MOST_SAVED_UP), 0

    def take(self, now: int) -> bool:
        earned = max(now - self._counted_at, 0) / self._steps_for_one
        self._left, self._counted_at = min(self._left + earned, _MOST_SAVED_UP), now
        is_granted = self._left >= 1
        self._left -= is_granted
        return is_granted


class AskedLooks:
    """The looks that this process takes beside those of the schedule."""

    def __init__(self) -> None:
        #: Apart, so that a restless loss cannot use up what a rule needs to make sure.
        self.for_events = Allowance(2 * CALM)
        self.for_rules = {mode: Allowance(CALM) for mode in Mode}
        self._steps: dict[Mode, set[int]] = {mode: set() for mode in Mode}

    def add(self, mode: Mode, step: int, now: int) -> None:
        """`now` is the mode's next step. The one before it may still be open."""
        self._steps[mode] = {step, *(each for each in self._steps[mode] if each >= now - 1)}

    def next_from(self, mode: Mode, step: int) -> float:
        return min((each for each in self._steps[mode] if each >= step), default=float("inf"))
