"""What the profiler stores in a run: tensors of Kind.TIMING, and notes. Times are in seconds."""

from smhook.profiler.phases import PHASE_NAMES

#: Numbers on every profiled step: its start since the epoch, its length, each phase's length,
#: and the part of `other` that lies between the backward pass and the update.
START, STEP = "profile/start", "profile/step"
TIMES = tuple(f"profile/{name}" for name in (*PHASE_NAMES, "before_update"))

#: An accelerator's times are known only once it has caught up. A step that has ON_DEVICE gets
#: them with a later one, which names it in DEVICE_STEP.
ON_DEVICE, DEVICE_STEP = "profile/on_device", "profile/device/global_step"
DEVICE_TIMES = tuple(f"profile/device/{name}" for name in (*PHASE_NAMES, "before_update"))

#: Bytes on some steps: resident in the process, and held by tensors on the accelerator.
MEMORY, DEVICE_MEMORY = "profile/memory", "profile/device/memory"
#: From the job's start to the end of its first step.
INITIALIZATION = "profile/initialization"
#: 1 where a window's profiler slowed the step, and where it waited for loader workers to start.
IN_WINDOW, WORKERS_STARTED = "profile/in_window", "profile/workers_started"
#: 1 on the steps that hold the matrices below.
BATCH = "profile/batch"

NUMBERS = (
    *(START, STEP, *TIMES, ON_DEVICE, DEVICE_STEP, *DEVICE_TIMES),
    *(MEMORY, DEVICE_MEMORY, INITIALIZATION, IN_WINDOW, WORKERS_STARTED, BATCH),
)

#: Matrices with the rows gathered since the last one was stored, and their columns.
EVENTS, SYSTEM, GPUS = "profile/events", "profile/system", "profile/gpus"
COLUMNS = {
    # `kind` is a Phase, with the global step as `index` and the hook's own time as `part`; or
    # LOAD_BATCH, with the loader worker's number (-1 for none) and the time in collate.
    EVENTS: ("kind", "start", "seconds", "pid", "index", "part"),
    SYSTEM: (
        *("time", "cpu_percent", "iowait_percent", "process_cpu_percent"),
        *("memory_used_bytes", "memory_total_bytes", "process_bytes"),
        *("read_bytes_per_sec", "write_bytes_per_sec"),
    ),
    GPUS: ("time", "index", "utilization_percent", "memory_used_bytes", "memory_total_bytes"),
}
LOAD_BATCH = 100

#: Kinds of note: the process and the phases that it cannot tell apart; a loader; a closed window.
PROCESS_NOTE, LOADER_NOTE, WINDOW_NOTE = "profile_process", "profile_loader", "profile_window"
