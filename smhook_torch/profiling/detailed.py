"""torch.profiler, for a window."""

import os

import torch

from smhook_torch import _private


class TorchProfiler:
    def start(self, folder: str) -> None:
        # A second session would take over the first one's events, and break it when it stops.
        if _private.is_profiling():
            raise RuntimeError("the script is running torch.profiler itself")
        self._path = os.path.join(folder, "torch.pt.trace.json")
        self._session = torch.profiler.profile()
        self._session.start()

    def stop(self) -> None:
        session = self._session
        del self._session
        session.stop()
        session.export_chrome_trace(self._path)
