"""`smhook sync`."""

import os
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
    results, failures = [], []
    for spool in _spools(folder):
        try:
            results.append(_sync(spool))
        except OSError as error:
            failures.append(f"{error} The rest stays in {spool.path}.")
    if as_json:
        output.print_json({"spools": results})
    else:
        for result in results:
            sent = f"sent {human_bytes(result['bytes'])} to {result['destination']}"
            output.say(f"{result['spool']}: {'in use by a job' if result['in_use'] else sent}.")
        if not (results or failures):
            output.say("Nothing is waiting to be sent.")
    if failures:
        raise StorageError(" ".join(failures))


def _spools(place: str | None) -> list[Spool]:
    if place is None or os.path.isdir(place):
        return Spool.find(place)
    found = [x for x in Spool.find(None) if x.location.rstrip("/") == place.rstrip("/")]
    if not found:
        raise StorageError(
            f"There is no spool at or for {place}: give the folder that the job named."
        )
    return found


def _sync(spool: Spool) -> dict[str, Any]:
    store = open_store(spool.location)
    unsent: dict[str, int] = {}
    try:
        if is_free := spool.claim():
            unsent = spool.unsent()
            if unsent:
                store.check_writable()
            for path in output.with_progress(unsent, "Uploading"):
                spool.send(path, store)
            spool.remove()
    finally:
        spool.release()
    sent = {"files": len(unsent), "bytes": sum(unsent.values())}
    return {"spool": spool.path, "destination": store.url, "in_use": not is_free, **sent}
