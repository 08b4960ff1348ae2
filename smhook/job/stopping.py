"""Stopping all ranks at the same step, or none: one that left alone would hang the others.

A hook must use no collective, so the ranks agree through a channel. One with a reason posts an
order as a step begins. No rank can get through that step without this one's part in it, so all
find the order in time. Each then signs it, and they stop only if all have signed.
"""

import json
import secrets
import time
from collections.abc import Callable
from typing import Protocol

from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.format import paths
from smhook.model.mode import Mode
from smhook.storage import LocalStore, open_store

PATIENCE_SECS = 15.0
_ORDER, _READY = "order.json", "ready"


class Channel(Protocol):
    """Keys that all ranks see at once. No method may wait for another rank."""

    #: A look is taken once in so many steps.
    period: int

    def put(self, key: str, text: str) -> None: ...

    def get(self, key: str) -> str | None: ...

    def sign(self, key: str, is_signed: bool) -> None:
        """Add this rank to those that `count` gives, or take it off. A repeat changes nothing."""

    def count(self, key: str) -> int: ...


class _StoreChannel:
    """Files in the run, for a framework that has no key-value service."""

    def __init__(self, out_dir: str, rank: int | None) -> None:
        self._store, self._rank = open_store(out_dir), rank
        self.period = 1 if isinstance(self._store, LocalStore) else 25

    def put(self, key: str, text: str) -> None:
        self._store.put(f"{paths.STOP}/{key}", text.encode())

    def get(self, key: str) -> str | None:
        (data,) = self._store.read_present([(f"{paths.STOP}/{key}", 0, 1 << 16)])
        return None if data is None else data.decode()

    def sign(self, key: str, is_signed: bool) -> None:
        if is_signed:
            self.put(f"{key}/{self._rank}", "")
        else:
            self._store.delete([f"{paths.STOP}/{key}/{self._rank}"])

    def count(self, key: str) -> int:
        """A file that is still being written has another name."""
        return sum(x.rpartition("/")[2].isdigit() for x in self._store.sizes(f"{paths.STOP}/{key}"))


class Stopping(Listener):
    """Turns a rank's `stop_request` into every rank's `stop_reason`, as a training step ends.

    Steps are counted from the attempt's first, so a rank may be told to stop at any time.
    """

    def __init__(self, recorder: Recorder, open_channel: Callable[[], Channel | None]) -> None:
        self._recorder = recorder
        self._open_channel = open_channel
        self._channel: Channel | None = None
        self._is_ready = False
        self._first = self._looked_at = 0
        #: One that has been answered, or that an earlier launch left.
        self._last_order: str | None = None

    def agree(self) -> None:
        """Look now, and not as the step ends. Call it once the step's collectives are queued."""
        step, channel = self._recorder.step, self._channel
        if not (self._is_ready and step and channel) or step.mode is not Mode.TRAIN:
            return
        number = step.mode_step - self._first
        if number == self._looked_at or (number + 1) % channel.period:
            return
        self._looked_at = number
        self._recorder.backend.wait()  # or the host could be ahead of the other ranks
        if (posted := channel.get(_ORDER)) and posted != self._last_order:
            order = json.loads(posted)
            if number >= int(order["at"]):
                self._last_order = posted
                self._obey(channel, f"{int(order['id'], 16):x}-{int(order['at'])}", order["why"])

    def attempt_began(self) -> None:
        recorder = self._recorder
        self._channel, self._is_ready, self._looked_at = None, False, -1
        self._first = recorder.position.mode_steps[Mode.TRAIN]
        recorder.listeners.mute(self, recorder.worker.world_size == 1)

    def step_began(self, step: OpenStep) -> None:
        recorder, settings = self._recorder, self._recorder.settings
        if not (settings.may_stop or self._is_ready):
            return
        if self._channel is None:
            self._channel = self._open_channel()
            if self._channel is None and not settings.dry_run:
                self._channel = _StoreChannel(settings.out_dir, recorder.worker.rank)
            self._last_order = self._channel.get(_ORDER) if self._channel else None
        channel, number = self._channel, recorder.position.mode_steps[Mode.TRAIN] - self._first
        # Again at the second step: until then, the chief's `overwrite` may have removed it.
        if channel and (settings.may_stop != self._is_ready or number == 1):
            self._is_ready = settings.may_stop
            channel.sign(_READY, self._is_ready)
        if not recorder.stop_request or (channel and (number + 1) % channel.period):
            return
        if channel is None or channel.count(_READY) < recorder.worker.world_size:
            self._say_why_not()
        elif channel.get(_ORDER) == self._last_order:
            order = {"id": secrets.token_hex(8), "at": number, "why": recorder.stop_request}
            channel.put(_ORDER, json.dumps(order))

    def step_ending(self, step: OpenStep) -> None:
        self.agree()

    def attempt_ending(self) -> None:
        if self._channel is not None and self._is_ready:
            self._is_ready = False
            self._channel.sign(_READY, False)

    def _obey(self, channel: Channel, key: str, reason: str) -> None:
        """A launcher kills all ranks once one exits, so none may leave until all have signed."""
        recorder, deadline = self._recorder, time.monotonic() + PATIENCE_SECS
        recorder.stop_request = None
        channel.sign(key, True)
        while channel.count(key) < recorder.worker.world_size:
            if time.monotonic() > deadline:
                channel.sign(key, False)  # or a latecomer would stop alone
                self._say_why_not()
                return
            time.sleep(0.01)
        recorder.stop_reason = str(reason)

    def _say_why_not(self) -> None:
        self._recorder.notice(
            "failed:stopping together",
            "A rule asked to stop, but training goes on, or the other workers would hang: "
            'each needs a hook with on_finding="stop" and an out_dir that they share.',
        )
