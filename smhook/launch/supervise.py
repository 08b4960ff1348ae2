"""Running the script as a child, where the verdict must come after it and give the exit status."""

import contextlib
import signal
import subprocess
from collections.abc import Mapping, Sequence

import psutil

from smhook.job.order import Order, read_reports

#: For the script to end by itself once it has had its steps, and then to obey SIGTERM.
_GRACE_SECS = 20.0


def supervise(command: Sequence[str], environment: Mapping[str, str], order: Order) -> int:
    """The script's status, or 0 if it was ended for having had its steps.

    A script may outlive the process that trained, as when it waits for that one's result.
    """
    child = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the child too
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    while not read_reports(order.reports)["limit"]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = child.wait(0.5)
            return 0 if read_reports(order.reports)["limit"] else status
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECS)
    for end in (psutil.Process.terminate, psutil.Process.kill):
        left = psutil.Process().children(recursive=True)
        for each in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(each)
        psutil.wait_procs(left, _GRACE_SECS)
    return 0
