"""`smhook sync`."""

import os
import tempfile
from typing import Annotated, Any

import typer

from smhook._messages import human_bytes
from smhook.cli import output
from smhook.exceptions import StorageError
from smhook.storage import open_store
from smhook.writer.spool import Spool

_HELP = (
    "The folder that the job named at exit, or its spool_dir. By default, the temporary folder. "
    "A run's URL means that run's spools there."
)


def command(
    folder: Annotated[str | None, typer.Argument(metavar="[SPOOL]", help=_HELP)] = None,
    as_json: output.JsonOption = False,
) -> None:
    """Upload what jobs on this machine could not send before they ended.

    It uses this shell's AWS settings, passes over spools that a job is still using, and can be
    run again if it is interrupted.

    Example: smhook sync /tmp/smhook-spool-k2x9w1ab
    """
    results = [_sync(spool) for spool in _spools(folder)]
    if as_json:
        output.print_json({"spools": results})
    else:
        for result in results:
            output.say(_describe(result))
        if not results:
            output.say("Nothing is waiting to be sent.")
    if failures := [f"{x['error']} The rest stays in {x['spool']}." for x in results if x["error"]]:
        raise StorageError(" ".join(failures))


def _spools(place: str | None) -> list[Spool]:
    if place is not None and os.path.isdir(place):
        # The temporary folder itself is no spool, whatever someone has put there.
        is_shared = os.path.samefile(place, tempfile.gettempdir())
        spool = Spool(os.path.abspath(place))
        return [spool] if spool.exists and not is_shared else Spool.find(place)
    found = [spool for spool in Spool.find(None) if place is None or spool.is_for(place)]
    if place is not None and not found:
        raise StorageError(
            f"There is no spool at or for {place}: give the folder that the job named."
        )
    return found


def _sync(spool: Spool) -> dict[str, Any]:
    sent: list[int] = []
    destination = holder = failure = None
    try:
        if not spool.location:
            raise StorageError(f"{spool.path} names no destination.")
        store = open_store(spool.location)
        destination, holder = store.url, spool.claim()
        if holder is None:
            if count := len(spool.unsent()):
                store.check_writable()
            for size in output.with_progress(spool.send_all(store), "Uploading", count):
                sent.append(size)  # one by one, as the next may fail
    except OSError as error:
        failure = str(error)
    finally:
        spool.release()
    left = spool.unsent()
    return {
        "spool": spool.path,
        "destination": destination,
        "in_use": holder is not None,
        "files": len(sent),
        "bytes": sum(sent),
        "files_left": len(left),
        "bytes_left": sum(left.values()),
        "error": failure,
    }


def _describe(result: dict[str, Any]) -> str:
    said = f"sent {human_bytes(result['bytes'])} to {result['destination'] or 'nowhere'}"
    if result["in_use"]:
        said = "in use by another process"
    if result["files_left"]:
        said += f"; {human_bytes(result['bytes_left'])} is left"
    return f"{result['spool']}: {said}."
