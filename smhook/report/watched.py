"""A run with its verdicts and its damage, kept up to date at the cost of what is new."""

from dataclasses import dataclass
from typing import Any

from smhook._messages import human_bytes
from smhook.format import paths
from smhook.reader.smdebug.layout import EVENTS
from smhook.reader.trial import Trial
from smhook.reader.verification import verify
from smhook.report.trainings import figures
from smhook.rules.checking import Feed
from smhook.rules.finding import Findings

#: Whole tensors may be terabytes, and a report needs few of them.
_MOST_BYTES_VERIFIED = 256 << 20


@dataclass(eq=False)
class Training:
    """A training at one moment. Any change makes a new one."""

    trial: Trial
    #: As it was then. The trial would call a job that has since exited a killed one.
    status: str
    state: object
    verdict: Findings
    figures: dict[str, Any]


class Watched:
    def __init__(self, trial: Trial, is_live: bool = False) -> None:
        """With `is_live`, the rules stay open on a running job, and see each of its steps once."""
        self.trial = trial
        self.trainings: dict[str, Training] = {}
        #: What `damage` does not cover.
        self.unverified: str | None = None
        self._is_live = is_live
        self._feeds: dict[tuple[str, ...], Feed] = {}
        self._verified: list[str] | None = None

    @property
    def damage(self) -> list[str]:
        met = (line for each in self.trainings.values() for line in each.trial.damage)
        return list(dict.fromkeys([*(self._verified or ()), *met]))

    def look(self) -> None:
        """A run that has not changed costs a listing."""
        run, before = self.trial._run, self.trainings
        run.refresh()
        if self._feeds and any(x.trial.status == "unknown" for x in before.values()):
            run.refresh()  # a job that has just gone may have written its end since the listing
        names = [run.name] if run.is_narrowed else list(run.trainings) or [run.name]
        feeds, self._feeds = self._feeds, {}
        self.trainings = {name: self._training(name, feeds) for name in names}
        if self._verified is None or (self.trainings != before and not self._feeds):
            self._verify()

    def _training(self, name: str, feeds: dict[tuple[str, ...], Feed]) -> Training:
        alone, before = self.trial._still_of(name), self.trainings.get(name)
        journals, status = alone._run.trainings.get(name, ()), alone.status
        sizes = [(x.name, len(x.rows), len(x.notes), x.passed, x.ending) for x in journals]
        state = status, sizes, alone.training, len(alone._run.trainings) > 1
        is_same = before is not None and before.state == state
        if self._is_live and status == "running":
            writers = tuple(x.name for x in journals)  # a new attempt may take back steps
            self._feeds[writers] = feeds.get(writers) or Feed(self.trial, name)
            verdict = self._feeds[writers].so_far()
        else:
            verdict = before.verdict if before and is_same else Feed(self.trial, name).finish()
        if before and is_same and before.verdict == verdict:
            return before
        return Training(alone, status, state, verdict, figures(alone, verdict) | {"status": status})

    def _verify(self) -> None:
        store = self.trial._run.store
        size = sum(sum(store.sizes(folder).values()) for folder in (paths.TENSORS, EVENTS))
        is_small = size <= _MOST_BYTES_VERIFIED
        faults = verify(store, tensors=is_small).damage
        if faults and any(x.status == "running" for x in self.trainings.values()):
            # A listing can show an index ahead of its records.
            faults = [x for x in verify(store, tensors=is_small).damage if x in faults]
        self._verified = [fault.message for fault in faults]
        advice = f"{human_bytes(size)} of whole tensors were not checked; smhook verify does that."
        self.unverified = None if is_small else advice
