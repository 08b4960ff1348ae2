"""smdebug's flag files. AWS's TensorFlow profiles tf.data while only the start flag exists."""

import contextlib
import time
from pathlib import Path

from smhook.capture.recorder import Recorder

START_FLAG, END_FLAG = "tf_dataloader_start_flag.tmp", "tf_dataloader_end_flag.tmp"


class LoaderFlags:
    """Every process of a node tries to write each flag, and the first one does."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: Flags from before this time are an earlier window's or an earlier job's.
        self._stale_before = time.time()

    def open(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            if (folder / END_FLAG).stat().st_mtime <= self._stale_before:
                (folder / END_FLAG).unlink()
        self._write(folder / START_FLAG)

    def close(self, folder: Path) -> None:
        self._write(folder / END_FLAG)
        self._stale_before = time.time()

    def _write(self, flag: Path) -> None:
        try:
            flag.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                flag.touch(exist_ok=False)
        except OSError as error:
            message = f"The loader flag {flag} could not be written: {error.strerror}."
            self._recorder.notice(f"failed:{flag}", message)
