"""on_finding="stop" for a group whose only channel is its collectives, which a hook must not use.

The ranks agree through the run's store. One with a reason posts an order for a later step. No
rank can reach that step without this one's part in the step before, so all find the order in
time. Each then signs it, and they stop only if all have signed.
"""

import json
import secrets
import time
from collections.abc import Callable

from smhook.capture.listener import Listener
from smhook.capture.recorder import Recorder
from smhook.storage import LocalStore, Store, open_store

_FOLDER = "stop"
_ORDER = f"{_FOLDER}/order.json"
#: A look at an object store is a request, so it is not made on every step.
_STEPS_BETWEEN_REMOTE_LOOKS = 25
PATIENCE_SECS = 15.0


class GroupStop(Listener):
    """`catch_up` waits for the steps so far, in a framework whose calls only queue work."""

    def __init__(self, recorder: Recorder, catch_up: Callable[[], object] = lambda: None) -> None:
        self._recorder = recorder
        self._catch_up = catch_up
        self._agree = recorder.guard("agreeing to stop", self._look_for_agreement)
        self._store: Store | None = None
        self._is_group = False
        recorder.add_listeners([self])

    def attempt_began(self) -> None:
        settings = self._recorder.settings
        self._is_group = self._recorder.worker.world_size > 1 and settings.may_stop
        self._store = None
        self._steps = 0
        self._wish: str | None = None
        self._agreed: str | None = None
        if self._is_group and not settings.dry_run:
            store = open_store(settings.out_dir)
            self._old_order = _read_order(store)
            self._store = store

    @property
    def is_alone(self) -> bool:
        return not self._is_group

    def reason(self) -> str | None:
        """Why to stop now, if at all. Ask once before each training step."""
        recorder = self._recorder
        if not self._is_group or not recorder.started:
            return recorder.stop_reason
        self._steps += 1
        self._wish = self._wish or recorder.stop_reason
        if self._agreed is None and self._store is not None:
            self._agreed = self._agree(self._store)
        if self._wish and self._agreed is None and self._store is None:
            recorder.notice(
                "failed:stopping together",
                "A rule asked to stop, but training goes on, or the other workers would hang: "
                'each needs a hook with on_finding="stop" and an out_dir that they share.',
            )
        # The run must not say "stopped" unless it does stop.
        recorder.stop_reason = self._agreed
        return self._agreed

    def _look_for_agreement(self, store: Store) -> str | None:
        period = 1 if isinstance(store, LocalStore) else _STEPS_BETWEEN_REMOTE_LOOKS
        if self._steps % period:
            return None
        self._catch_up()
        posted = _read_order(store)
        if posted is None or posted == self._old_order:
            if self._wish:
                order = {"id": secrets.token_hex(8), "at": self._steps + period, "why": self._wish}
                store.put(_ORDER, json.dumps(order).encode())
            return None
        order = json.loads(posted)
        if self._steps < int(order["at"]):
            return None
        self._store = None  # one try: a second could only wait in vain again
        is_signed = self._all_sign(store, f"{_FOLDER}/{int(order['id'], 16):x}-{self._steps}")
        return str(order["why"]) if is_signed else None

    def _all_sign(self, store: Store, folder: str) -> bool:
        worker, deadline = self._recorder.worker, time.monotonic() + PATIENCE_SECS
        store.put(f"{folder}/{worker.rank}", b"")
        while _signatures(store, folder) < worker.world_size:
            if time.monotonic() > deadline:
                store.delete([f"{folder}/{worker.rank}"])  # or a latecomer would stop alone
                return False
            time.sleep(0.05)
        return True


def _read_order(store: Store) -> bytes | None:
    return store.read_present([(_ORDER, 0, 1 << 16)])[0]


def _signatures(store: Store, folder: str) -> int:
    """A file that is still being written has another name."""
    return sum(path.rpartition("/")[2].isdigit() for path in store.sizes(folder))
