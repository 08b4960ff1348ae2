"""Sending what a run's earlier jobs left in their spools on this machine."""

import os
import threading
import time
from collections import defaultdict

from smhook._messages import human_bytes, log
from smhook.config.settings import Settings
from smhook.storage import LocalStore, Store, open_store
from smhook.writer.spool import Spool

#: File locks keep other processes out, but not this one's threads. By process and run.
_turns: defaultdict[tuple[int, str], threading.Lock] = defaultdict(threading.Lock)


def send_leftovers(store: Store, settings: Settings) -> bool:
    """Send this user's spools for the run that no job is using; True if none is left.

    Ranks that call it together share the work, and each waits for all of it. The wait ends at a
    failure, or after `stall_secs`; an upload that is under way then goes on in the background.
    """
    places = [store.location, *filter(None, [settings.tensorboard_dir])]
    if isinstance(store, LocalStore) and len(places) == 1:
        return True
    spools = [x for x in Spool.find(settings.spool_dir) if any(map(x.is_for, places))]
    if not spools:
        return True
    all_sent = threading.Event()

    def work() -> None:
        turn = _turns[os.getpid(), store.location]
        if turn.acquire(timeout=settings.stall_secs):
            try:
                if _send_each(spools, store, settings.stall_secs):
                    all_sent.set()
            finally:
                turn.release()

    thread = threading.Thread(target=work, name="smhook-leftovers", daemon=True)
    thread.start()
    thread.join(settings.stall_secs)
    if thread.is_alive():
        log.warning("smhook: an earlier job's spool is still being sent to %s.", store.url)
    return all_sent.is_set()


def _send_each(spools: list[Spool], store: Store, secs: float) -> bool:
    is_whole, deadline = True, time.monotonic() + secs
    while True:
        with_others = []
        for spool in spools:
            try:
                holder = spool.claim()
                if holder is None:
                    _send(spool, store, secs)
                elif holder == "sender":
                    with_others.append(spool)
            except Exception as error:
                is_whole = False
                log.warning(
                    "smhook: what an earlier job left could not be sent: %s To try again, run: %s",
                    *(error, spool.sync_command),
                )
            finally:
                spool.release()
        spools = with_others
        if not spools or time.monotonic() >= deadline:
            return is_whole and not spools
        time.sleep(0.05)


def _send(spool: Spool, store: Store, secs: float) -> None:
    if not spool.is_for(store.location):
        store = open_store(spool.location)
    if size := sum(spool.send_all(store.limited(secs, tries=5))):
        log.warning("smhook: sent %s that an earlier job left to %s.", human_bytes(size), store.url)
