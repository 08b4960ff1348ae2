"""What the profiler stores in a run: tensors of Kind.TIMING, and notes. Times are in seconds."""

from smhook.profiler.phases import PHASE_NAMES

#: Numbers on every profiled step: its start since the epoch, its length, and each phase's.
START, STEP = "profile/start", "profile/step"
PHASES = tuple(f"profile/{name}" for name in PHASE_NAMES)
#: Numbers on some steps: the process's resident bytes; the time from the job's start to its first
#: step's end; and 1 where a window's profiler slowed the step.
MEMORY, INITIALIZATION, IN_WINDOW = "profile/memory", "profile/initialization", "profile/in_window"

#: Matrices with the rows gathered since the last one was stored, and their columns.
EVENTS, DEVICE, SYSTEM, GPUS = "profile/events", "profile/device", "profile/system", "profile/gpus"
COLUMNS = {
    # `kind` is a Phase, with the global step as `index` and the hook's own time as `part`; or
    # LOAD_BATCH, with the loader worker's number (-1 for none) and the time in collate.
    EVENTS: ("kind", "start", "seconds", "pid", "index", "part"),
    # An accelerator's phases are known only when it has caught up, so they come with a later step.
    DEVICE: ("global_step", *PHASE_NAMES),
    SYSTEM: (
        *("time", "cpu_percent", "iowait_percent", "process_cpu_percent"),
        *("memory_used_bytes", "memory_total_bytes", "process_bytes", "device_allocated_bytes"),
        *("read_bytes_per_sec", "write_bytes_per_sec"),
    ),
    GPUS: ("time", "index", "utilization_percent", "memory_used_bytes", "memory_total_bytes"),
}
LOAD_BATCH = 100

#: Kinds of note: the process and the phases that it cannot tell apart; a loader; a closed window.
PROCESS_NOTE, LOADER_NOTE, WINDOW_NOTE = "profile_process", "profile_loader", "profile_window"
