"""Runs with a hang or a leak, made without waiting for either."""

import time

import msgspec

import smhook
from smhook.format import paths
from smhook.reader.stalls import Frame, Stall
from smhook.storage import open_store
from tests.report.runs import HOSTILE


def stand_still(out_dir):
    """Stores what four ranks would, of which the third blocks. Returns the files."""
    library, loop = Frame("torch/autograd/graph.py", 9, "run", False), Frame("a.py", 37, "f", True)
    waiting = {"is_in_step": True, "waits": True, "phase": "backward", "stack": (library, loop)}
    waiting["collectives"] = ("all_reduce number 46",)
    blocked = {"stack": (Frame(HOSTILE, 32, "read_shard", True), loop)}
    blocked["threads"] = ((HOSTILE, (library,)),)
    common = {"world_size": 4, "since": time.time() - 100, "usual": 0.1, "trained": 9, "step": 9}
    files = [paths.stall(paths.AttemptId(0, 0), rank) for rank in range(4)]
    for rank, file in enumerate(files):
        stall = Stall(rank=rank, **common, **blocked if rank == 2 else waiting)
        open_store(out_dir).put(file, msgspec.json.encode(stall))
    return files


def leaking(out_dir):
    """From 100 MB by 20 MB a step, under a limit of 1 GB."""
    with smhook.BaseHook(out_dir, health=False) as hook:
        for step in range(40):
            with hook.step():
                hook.record_loss(1 / (step + 1))
            used = 100e6 + 20e6 * step
            place = {"mode": "TRAIN", "step": step, "global_step": step}
            hook.recorder.store_note("memory", **place, process=[used, 1e9 - used])
    return out_dir
