"""The line that a job logs as it starts: where it records, and whether it continues a training."""

import os

from smhook._messages import log
from smhook.cluster.process import LAUNCH_VARIABLE, this_launch
from smhook.job.joining import Joining

#: By launch, what this process has said, so that a sweep does not repeat it for each fit.
_said: dict[str, set[tuple[str, bool]]] = {}


def announce(url: str, way_in: Joining, is_routine: bool) -> None:
    """`is_routine` if the hook has had an attempt before, and this one is no resume."""
    ticket, said = way_in.ticket, _said.setdefault(this_launch(), set())
    if not (ticket.attempt.number or ticket.is_resumed):
        if not said:
            log.info("smhook: recording to %s", url)
        said.add(("", False))
        return
    if is_routine or (url, ticket.is_resumed) in said:
        return
    # Another process has spoken for the launch, or the verdict will count its trainings.
    is_covered = not said or LAUNCH_VARIABLE in os.environ
    if is_covered and not way_in.is_restart and way_in.follows_own_launch():
        return
    said.add((url, ticket.is_resumed))
    if ticket.is_resumed:
        log.warning(
            "smhook: continuing the training in %s from step %d, as attempt %d.",
            *(url, way_in.start.global_step, ticket.attempt.number),
        )
    else:
        log.info("smhook: a new training begins in %s. The earlier ones are kept.", url)
