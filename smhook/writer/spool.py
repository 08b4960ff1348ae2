"""A local folder of files that wait to be sent to a remote run, laid out as in the run."""

import contextlib
import glob
import json
import os
import posixpath
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator

from smhook.cluster.claim import Claim
from smhook.cluster.process import is_alive, this_process
from smhook.exceptions import StorageError
from smhook.format import paths
from smhook.storage import LocalStore, Store

_PREFIX = "smhook-spool-"
_MANIFEST = "spool.json"
_FILES = "files"
#: Names the process that fills the spool, until it lets go.
_OWNER = "owner.json"
#: Locked by whoever sends a spool that was left.
_SENDER = "sender"


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path
        self.files = LocalStore(os.path.join(path, _FILES))
        #: Where it goes; empty if the manifest is gone or damaged.
        self.location = str(self._read(_MANIFEST).get("destination", ""))
        self._claims: list[Claim] = []

    @classmethod
    def create(cls, parent: str | None, location: str) -> "Spool":
        if parent is not None:
            os.makedirs(parent, exist_ok=True)
        path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        claim = Claim(path)  # before the manifest, so that `smhook sync` never finds it free
        for name, content in ((_OWNER, this_process()), (_MANIFEST, {"destination": location})):
            LocalStore(path).put(name, json.dumps(content).encode())
        spool = cls(path)
        spool._claims.append(claim)
        return spool

    @classmethod
    def find(cls, folder: str | None) -> list["Spool"]:
        """This user's spools in `folder`."""
        folder = os.path.abspath(folder or tempfile.gettempdir())
        found = []
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), f"{_PREFIX}*"))):
            with contextlib.suppress(OSError):  # its job may remove it at any moment
                # Anyone can make a folder in the temporary one, and so name a place to write to.
                is_own = not hasattr(os, "getuid") or os.lstat(path).st_uid == os.getuid()
                if is_own and (spool := cls(path)).exists:
                    found.append(spool)
        return found

    @property
    def exists(self) -> bool:
        return os.path.isfile(os.path.join(self.path, _MANIFEST))

    @property
    def sync_command(self) -> str:
        return f"smhook sync {shlex.quote(self.path)}"

    def is_for(self, location: str) -> bool:
        return self.location.rstrip("/") == location.rstrip("/")

    def claim(self) -> str | None:
        """Take it in order to send it, until `release`; or say who has it, "job" or "sender"."""
        # Asked before any lock is touched: a process's own locks do not keep it out.
        if is_alive(self._read(_OWNER)):
            return "job"
        for holder, folder in (("sender", os.path.join(self.path, _SENDER)), ("job", self.path)):
            try:
                self._claims.append(Claim(folder))
            except OSError:
                if self.exists:
                    raise
                return None  # it was sent and removed just now
            if not self._claims[-1].is_first:
                return holder
        return None

    def release(self) -> None:
        while self._claims:
            self._claims.pop().release()

    def leave(self) -> None:
        """As its job, give it up for another to send."""
        self.release()
        with contextlib.suppress(OSError):
            os.remove(os.path.join(self.path, _OWNER))

    def unsent(self) -> dict[str, int]:
        sizes = self.files.sizes("")
        return {path: sizes[path] for path in in_sending_order(sizes) if not paths.is_draft(path)}

    def send(self, path: str, store: Store, progressed: Callable[[], None] = lambda: None) -> int:
        """Move one file to the store, and return its size."""
        place = self.files.locate(path)
        sent = os.stat(place)
        if path == paths.RUN_FILE or paths.parse_attempt_file(path):
            store.put_new(path, self.files.read(path))
        else:
            store.put_file(path, place, progressed)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(sent, os.stat(place)):  # else it was put again meanwhile
                os.remove(place)
        return sent.st_size

    def send_all(self, store: Store) -> Iterator[int]:
        """Move a claimed spool to the store, giving the size of each file that has gone."""
        unsent = self.unsent()
        self._check_run_is_there(unsent, store)
        for path in unsent:
            yield self.send(path, store)
        self.remove()

    def remove(self) -> None:
        with contextlib.suppress(OSError):  # first, so that whoever claims it next finds it gone
            os.remove(os.path.join(self.path, _MANIFEST))
        self.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def _check_run_is_there(self, unsent: Iterable[str], store: Store) -> None:
        """The end of a stream is unreadable alone, and would be damage in a new run."""
        for path in unsent:
            if (name := paths.parse_segment(path)) and name.stream == paths.STEPS:
                is_continuation = name.start > 0 or name.is_index
                if is_continuation and not store.sizes(posixpath.dirname(path)):
                    raise StorageError(
                        f"{store.url} no longer has the attempt that this spool continues. "
                        "If it was deleted or overwritten on purpose, remove the spool."
                    )
                return

    def _read(self, name: str) -> dict[str, object]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(LocalStore(self.path).read(name)))
        return {}


def in_sending_order(files: Iterable[str]) -> list[str]:
    """Nothing reaches the store before what it points at: tensors, then steps, then indexes."""
    return sorted(files, key=lambda x: (x.startswith(f"{paths.STEPS}/"), x.endswith(".index"), x))
