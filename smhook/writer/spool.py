"""A local folder of files that wait to be sent to a remote run, laid out as in the run."""

import contextlib
import glob
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable

from smhook.cluster.claim import Claim
from smhook.exceptions import StorageError
from smhook.format import paths
from smhook.storage import LocalStore, Store

_PREFIX = "smhook-spool-"
_MANIFEST = "spool.json"
_FILES = "files"


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path
        self.files = LocalStore(os.path.join(path, _FILES))
        try:
            self.location = str(json.loads(LocalStore(path).read(_MANIFEST))["destination"])
        except (ValueError, KeyError, TypeError):
            raise StorageError(f"{path}/{_MANIFEST} names no destination.") from None
        self._claim: Claim | None = None

    @classmethod
    def create(cls, parent: str | None, location: str) -> "Spool":
        if parent is not None:
            os.makedirs(parent, exist_ok=True)
        path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        claim = Claim(path)  # before the manifest, so that `smhook sync` never finds it free
        LocalStore(path).put(_MANIFEST, json.dumps({"destination": location}).encode())
        spool = cls(path)
        spool._claim = claim
        return spool

    @classmethod
    def find(cls, folder: str | None) -> list["Spool"]:
        """The spool at `folder`, or this user's spools in it."""
        folder = os.path.abspath(folder or tempfile.gettempdir())
        if os.path.isfile(os.path.join(folder, _MANIFEST)):
            return [cls(folder)]
        found = sorted(glob.glob(os.path.join(glob.escape(folder), f"{_PREFIX}*", _MANIFEST)))
        # Anyone can make a folder in the temporary one, and so name a place to write to.
        own = [x for x in found if not hasattr(os, "getuid") or os.stat(x).st_uid == os.getuid()]
        return [cls(os.path.dirname(manifest)) for manifest in own]

    @property
    def sync_command(self) -> str:
        return f"smhook sync {shlex.quote(self.path)}"

    def claim(self) -> bool:
        """False while a job is using it."""
        self._claim = Claim(self.path)
        return self._claim.is_first

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()

    def unsent(self) -> dict[str, int]:
        sizes = self.files.sizes("")
        return {path: sizes[path] for path in in_sending_order(sizes) if not paths.is_draft(path)}

    def send(self, path: str, store: Store, progressed: Callable[[], None] = lambda: None) -> None:
        """Move one file to the store."""
        place = self.files.locate(path)
        sent = os.stat(place)
        if path == paths.RUN_FILE or paths.parse_attempt_file(path):
            store.put_new(path, self.files.read(path))
        else:
            store.put_file(path, place, progressed)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(sent, os.stat(place)):  # else it was put again meanwhile
                os.remove(place)

    def remove(self) -> None:
        self.release()
        shutil.rmtree(self.path, ignore_errors=True)


def in_sending_order(files: Iterable[str]) -> list[str]:
    """Nothing reaches the store before what it points at: tensors, then steps, then indexes."""
    return sorted(files, key=lambda x: (x.startswith(f"{paths.STEPS}/"), x.endswith(".index"), x))
