"""What the profiler knows of SageMaker's containers, and of smdebug's folders in them."""

import json
import os
import re
import socket
import time
from pathlib import Path

from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder

_CONFIG_FOLDER = Path("/opt/ml/input/config")


def profiler_config_path() -> Path | None:
    """Where profilerconfig.json is or may come to be; None outside SageMaker."""
    if named := os.environ.get("SMPROFILER_CONFIG_PATH"):
        return Path(named).expanduser().absolute()
    return _CONFIG_FOLDER / "profilerconfig.json" if os.path.isdir(_CONFIG_FOLDER) else None


def node_id() -> str:
    """`current_host` from resourceconfig.json, else the host name."""
    config = profiler_config_path()
    for folder in (_CONFIG_FOLDER, *([config.parent] if config else [])):
        try:
            host = json.loads((folder / "resourceconfig.json").read_bytes())["current_host"]
        except (OSError, ValueError, LookupError, TypeError):
            continue
        if isinstance(host, str) and re.fullmatch(r"\w[\w.-]*", host):
            return host
    return socket.gethostname()


def uses_model_parallelism() -> bool:
    try:
        parameters = json.loads(os.environ.get("SM_HPS", ""))["mp_parameters"]
        return "partitions" in parameters or "pipeline_parallel_degree" in parameters
    except (ValueError, LookupError, TypeError):
        return False


def window_folder(recorder: Recorder, profiler: str, first: OpenStep, began: float) -> Path:
    """Where smdebug left the files of a window that began with step `first` and ends now."""
    folder = Path(profiler)
    node = f"{recorder.worker.rank}-{node_id()}".replace("_", "-")
    if profiler == "detailed_profiling":
        hour = time.strftime("%Y%m%d%H", time.localtime(began))
        return folder / hour / f"{first.global_step:09d}" / node
    last = recorder.step or first
    start = f"{first.mode.name.lower()}-{first.global_step}-stepstart-{began * 1e6:.0f}"
    end = f"{last.mode.name.lower()}-{last.global_step}-stepend-{time.time() * 1e6:.0f}"
    return folder / node / f"{start}_{end}"
