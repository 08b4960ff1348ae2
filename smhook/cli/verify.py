"""`smhook verify`."""

from typing import Annotated

import typer

from smhook._messages import human_bytes
from smhook.cli import output
from smhook.reader.trial import create_trial
from smhook.reader.verification import verify
from smhook.storage import open_store

_REPAIR = "Rebuild missing and damaged indexes from the event files, which are never changed."


def command(
    run: output.RunArgument,
    repair: Annotated[bool, typer.Option("--repair", help=_REPAIR)] = False,
    training: output.TrainingOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Check every checksum in a run, and name the file and offset of any damage.

    The exit status is 1 if damage remains.

    Example: smhook verify runs/a --repair
    """
    store = open_store(run)
    only = None
    if training is not None:
        only = {each.number for each in create_trial(run, training=training).attempts()}
    verdict = verify(store, repair, lambda names: output.with_progress(names, "Verifying"), only)
    if as_json:
        faults = {key: [x._asdict() for x in vars(verdict)[key]] for key in ("damage", "repaired")}
        output.print_json({"run": store.url, "ok": not verdict.damage, **vars(verdict), **faults})
    else:
        for fault in verdict.damage:
            output.say(fault.message, "red")
        for fault in verdict.repaired:
            output.say(f"Repaired {fault.file}.")
        for remark in verdict.remarks:
            output.say(remark)
        if repair:
            output.say(f"Indexes written: {verdict.indexes_written}.")
        found = f"damage in {len(verdict.damage)} place(s)" if verdict.damage else "no damage"
        output.say(
            f"Checked {verdict.step_records} step records and {verdict.tensors} whole tensors "
            f"({human_bytes(verdict.bytes_read)}): {found}."
        )
    if verdict.damage:
        raise typer.Exit(1)
