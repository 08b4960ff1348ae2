"""Findings and the main series, for a wandb or MLflow run that the script has started."""

import functools
import os
import re
import sys
import time
from typing import Any

from smhook.alerts.notifier import as_text
from smhook.alerts.outbox import Outbox
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.model.mode import Mode
from smhook.rules.finding import Finding
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

PERIOD_SECS = 1.0
_MOST_WAITING = 4
_SERIES = (names.LOSS, names.GRADIENT_NORM, names.LEARNING_RATE, names.LOSS_SCALE)


class Trackers(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._outboxes = {name: _outbox(name, os.getpid()) for name in recorder.settings.log_to}
        self._runs: dict[str, Any] = {}
        self._look_at = self._send_at = 0.0

    def step_began(self, step: OpenStep) -> None:
        """On the training thread, since each thread has its own active MLflow run."""
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + PERIOD_SECS
            for name in self._outboxes.keys() & sys.modules.keys():
                module = sys.modules[name]
                if run := module.run if name == "wandb" else module.active_run():
                    self._runs[name] = run

    def step_ended(self, step: Step) -> None:
        if time.monotonic() >= self._send_at and step.mode is Mode.TRAIN and self._is_chief:
            self._send_at = time.monotonic() + PERIOD_SECS
            chosen = (x for x in step.scalars if x in _SERIES or step.infos[x].kind is Kind.METRIC)
            self._post(step.mode_step, {_key(x): step.scalars[x] for x in chosen}, {})

    def attempt_ending(self) -> None:
        for name in self._outboxes.keys() - self._runs.keys() if self._is_chief else ():
            self._recorder.notice(f"log_to:{name}", f"log_to: the script had no active {name} run.")

    def tell(self, finding: Finding) -> None:
        if finding.severity != "info":
            self._post(finding.step, {}, {_key(f"finding/{finding.rule}"): as_text(finding)})

    @property
    def _is_chief(self) -> bool:
        return self._recorder.worker.name == self._recorder.settings.chief_worker

    def _post(self, step: int, numbers: dict[str, float], texts: dict[str, str]) -> None:
        for name, run in list(self._runs.items()):
            jobs, write = self._outboxes[name].jobs, _to_wandb if name == "wandb" else _to_mlflow
            if texts or (
                numbers and jobs.qsize() < _MOST_WAITING
            ):  # a slow server gets fewer points
                jobs.put(functools.partial(write, run, step, numbers, texts))


def _to_wandb(run: Any, step: int, numbers: dict[str, float], texts: dict[str, str]) -> None:
    if run is not sys.modules["wandb"].run:  # the script has finished it
        return
    if numbers:  # they join the script's next row, since a row of their own would move its step
        run.define_metric("smhook/*", step_metric="smhook/step")
        run.log({**numbers, "smhook/step": step}, commit=False)
    else:
        run.summary.update(texts)


def _to_mlflow(run: Any, step: int, numbers: dict[str, float], texts: dict[str, str]) -> None:
    mlflow, now = sys.modules["mlflow"], int(time.time() * 1000)
    metrics = [mlflow.entities.Metric(key, value, now, step) for key, value in numbers.items()]
    tags = [mlflow.entities.RunTag(key, text) for key, text in texts.items()]
    mlflow.MlflowClient().log_batch(run.info.run_id, metrics, tags=tags, synchronous=True)


def _key(name: str) -> str:
    return "smhook/" + re.sub(r"[^\w/-]", "_", name)


@functools.cache
def _outbox(name: str, pid: int) -> Outbox:
    return Outbox(name)
