"""A job that stands still."""

import math
import time
from dataclasses import dataclass

import numpy as np

from smhook.model.mode import Mode
from smhook.reader.journal import Journal
from smhook.reader.stalls import stalls_beside
from smhook.rules.context import place_of
from smhook.rules.finding import STALLED, Finding, Severity
from smhook.rules.hangs import Hang
from smhook.rules.parameters import Amount
from smhook.rules.rule import Rule
from smhook.storage import Store
from smhook.values.step import Step

#: Where no rank waits, a pause holds up nobody else, and may be the script's own choice.
_TIMES_AS_PATIENT_ALONE = 5
#: How much later than another a rank may store its stack, or its last step.
_LATE_SECS = 5.0


@dataclass(kw_only=True, eq=False)
class StalledTrainingRule(Rule):
    """No step comes for a long time. The finding lasts only as long as that does."""

    #: The seconds after which a job that does nothing hangs, and after which any job does.
    patience: Amount = 60.0
    threshold: Amount = 1800.0
    #: SageMaker's means of stopping a job. Here `on_finding` is that.
    stop_training_on_fire: bool = False
    training_job_name_prefix: str | None = None

    name = STALLED
    needs = "two saved steps, or a job that is still running"

    def start(self) -> None:
        self._last: Step | None = None
        self._usual_gap = 0.0

    def observe(self, step: Step) -> Finding | None:
        last, self._last = self._last, step
        if last is None:
            return None
        self.has_data = True
        gap, usual = step.wall_time - last.wall_time, self._usual_gap
        if gap <= usual:
            return None
        # A sparse schedule leaves long gaps between saved steps while the job makes progress.
        steps = 1 if usual else step.global_step - last.global_step
        if gap <= max(self.threshold * steps, 3 * usual):
            self._usual_gap = gap
            return None
        message = f"No step came for {gap:.0f} s after this one, and then the job went on."
        severity: Severity = "error" if self.stop_training_on_fire else "info"
        return self.finding(
            place_of(last), message, "Nothing, unless it recurs.", severity=severity
        )

    def wait(self, seconds: float) -> None:
        self.has_data |= self._last is not None

    def judge_running(self, store: Store, chief: Journal) -> Finding | None:
        """From outside, on a job that has not ended."""
        now, times = time.time(), chief.rows["wall_time"]
        if stalls := stalls_beside(store, chief):
            hang = Hang(stalls)
            if chief.worker not in hang.silent:
                return self.judge(hang, now)
            if not (len(times) and times[-1] > hang.since + _LATE_SECS):
                return self.judge(hang, now, is_sure=False)
        longest = float(np.diff(times).max(initial=0))
        if not len(times) or now - chief.last_written <= max(self.threshold, 3 * longest):
            return None
        row = chief.rows[-1]
        place = int(row["global_step"]), Mode(int(row["mode"])), int(row["mode_step"])
        return self.finding(
            Step(*place, worker=chief.worker),
            f"No step has come for over {self.threshold:g} s after this one, and no stack either; "
            f"the longest wait before was {longest:.2g} s.",
            "Look for a frozen process, a lost machine or a full disk. `py-spy dump` shows where "
            "a process is.",
            severity=self._severity,
        )

    def judge(self, hang: Hang, now: float, is_sure: bool = True) -> Finding | None:
        """`is_sure` unless the chief has stored no stack, and so may be evaluating by itself."""
        stalls, seconds = hang.stalls, now - hang.since
        if any(x.activity == "paused" for x in stalls):
            return None
        unusual = max(max(1.2 * x.stored_after, 1.5 * x.longest) for x in stalls)
        if hang.waiting:
            timeout = min(x.timeout or math.inf for x in hang.waiting)
            patience = max(min(self.patience, timeout / 3), unusual)
        else:
            patience = max(_TIMES_AS_PATIENT_ALONE * self.patience, unusual)
        is_working = any(x.activity != "idle" and not x.waits for x in hang.suspects)
        if hang.silent and not hang.suspects:
            is_sure &= any(x.is_in_step and x.mode == Mode.TRAIN.name for x in hang.waiting)
            patience += _LATE_SECS
        # Until a job has its pace, its ranks may be compiling or filling their loaders.
        is_sure &= not is_working and any(x.usual or x.trained > 1 for x in stalls)
        is_done = all(x.has_left_loop for x in stalls)
        is_sure &= not is_done
        is_overdue = seconds > max(self.threshold, unusual) and not is_done
        if is_overdue or (is_sure and seconds > patience):
            return hang.finding(self.name, self._severity, "The job hangs.")
        if is_sure or seconds > patience:
            return hang.finding(self.name, "info", "The job stands still, and may yet go on.")
        return None

    @property
    def _severity(self) -> Severity:
        return "error" if self.stop_training_on_fire else "warning"
