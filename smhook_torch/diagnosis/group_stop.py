"""on_finding="stop" in a process group: every rank stops before the same update.

A rank with a reason posts it, with the number of its next update, before that step's backward
pass. No rank can reach that update without this one's gradients, so all see the post in time.
"""

import json
import time

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from smhook.adapter import OpenStep
from smhook.model.mode import Mode
from smhook_torch.group import Board
from smhook_torch.steps.job import Job, Observer

_PATIENCE_SECS = 30.0


class GroupStop(Observer):
    def __init__(self, job: Job) -> None:
        self._recorder = job.recorder
        self._board: Board | None = None
        self._updates = 0
        #: Counted in their place while no update has been seen, as in a loop of `hook.step()`.
        self._bare_steps = 0
        self._has_posted = False
        self._is_agreed = False

    def begin(self, step: OpenStep) -> None:
        recorder = self._recorder
        if self._board is None and Board.is_possible():
            self._board = Board("stop")
            self._board.add("members", 1)
        board = self._board
        if board is not None and recorder.stop_reason is not None and not self._has_posted:
            self._has_posted = True
            order = [self._updates + 1, self._bare_steps + 1, recorder.stop_reason]
            board.put_if_absent("order", json.dumps(order))

    def before_update(self, optimizer: Optimizer) -> None:
        self._count_update()

    def after_update(self, optimizer: Optimizer | None) -> None:
        if optimizer is None:
            self._count_update()

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        self._count_update()

    def step_ending(self, step: OpenStep) -> None:
        if not self._updates and step.mode is Mode.TRAIN:
            self._bare_steps += 1
            self._obey()

    def may_stop(self) -> bool:
        return self._is_agreed or self._board is None or not self._board.is_open

    def _count_update(self) -> None:
        self._updates += 1
        self._obey()

    def _obey(self) -> None:
        board, recorder = self._board, self._recorder
        if board is None or self._is_agreed:
            return
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()  # or the host could be ahead of the all-reduce
        if (order := board.get("order")) is None:
            return
        update, bare_step, reason = json.loads(order)
        if self._updates < update and (self._updates or self._bare_steps < bare_step):
            return
        recorder.stop_reason, self._is_agreed = reason, True
        if board.add("members", 0) < board.world_size or not self._meet(board):
            recorder.notice(
                "failed:stopping together",
                "Not every rank has a hook that can stop it, so this one leaves the process "
                "group: the others will fail rather than wait for it.",
            )
            dist.destroy_process_group()

    def _meet(self, board: Board) -> bool:
        """A launcher kills all ranks once one exits, so none may leave until all have heard."""
        deadline = time.monotonic() + _PATIENCE_SECS
        arrived = board.add("stopping", 1)
        while board.is_open and arrived < board.world_size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
            arrived = board.add("stopping", 0)
        return True
