"""Rank and world size, from arguments, the framework or the launcher."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from smhook.cluster.ascend import ascend_worker
from smhook.cluster.ray import ray_worker
from smhook.cluster.values import is_number, json_file, number, ranked, reading, variable
from smhook.cluster.worker import Launch, Worker
from smhook.config.settings import Settings
from smhook.exceptions import ConfigError

SAGEMAKER = "SageMaker"
SAGEMAKER_RESOURCES = "/opt/ml/input/config/resourceconfig.json"

#: Variables that count a job's starts, and their value at the first.
_START_COUNTS = {"TORCHELASTIC_RESTART_COUNT": 0, "SLURM_RESTART_COUNT": 0, "DET_TRIAL_RUN_ID": 1}
#: The outer launcher comes first: when it starts the job again, the inner one takes a new name.
_JOB_NAMES = ("DET_TRIAL_ID", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")


class _Launcher(NamedTuple):
    worker: Callable[[], Worker | None]
    #: Variables that are equal on all ranks of a launch, and tend to differ between launches.
    named_by: tuple[str, ...] = ()


def resolve_worker(settings: Settings, from_framework: Worker | None) -> Worker:
    """Raises ConfigError if the source that decides is malformed."""
    in_ray = ray_worker()
    if settings.world_size is not None:
        worker = Worker(settings.rank, settings.world_size, "arguments")
    else:
        worker = _bystander() or from_framework or in_ray or _from_launcher()[0]
    if in_ray is not None:  # whose variables may be left over from the cluster's own launcher
        return replace(worker, launch=in_ray.launch)
    names: tuple[str, ...] = ()
    with contextlib.suppress(ConfigError):  # of a launcher that did not decide
        launched, named_by = _from_launcher()
        if launched.world_size == worker.world_size:
            names = _launch_names(named_by)
    job = next(filter(None, map(variable, _JOB_NAMES)), "")
    return replace(worker, launch=Launch(names, _restarts(), worker is from_framework, job))


def _from_launcher() -> tuple[Worker, tuple[str, ...]]:
    for launcher in _LAUNCHERS:
        if (worker := launcher.worker()) is not None:
            return worker, launcher.named_by
    return Worker(), ()


def _bystander() -> Worker | None:
    """A parameter server, scheduler or evaluator, which other sources may call rank 0."""
    for launcher in (_tf_config, _dmlc):
        with contextlib.suppress(ConfigError):
            if (worker := launcher()) is not None and worker.rank is None:
                return worker
    return None


def _launch_names(named_by: tuple[str, ...]) -> tuple[str, ...]:
    # Each torchrun agent counts its own restarts, so on several nodes the counts can differ.
    is_one_node = variable("LOCAL_WORLD_SIZE") in (None, variable("WORLD_SIZE"))
    return tuple(
        variable(name) or ""
        for name in named_by
        if is_one_node or name != "TORCHELASTIC_RESTART_COUNT"
    )


def _restarts() -> int:
    counts = ((variable(name), first) for name, first in _START_COUNTS.items())
    return sum(max(int(x) - first, 0) for x, first in counts if x and is_number(x))


def _pair(source: str, rank: str, size: str) -> Callable[[], Worker | None]:
    def worker() -> Worker | None:
        if variable(rank) is None or variable(size) is None:
            return None
        return ranked(source, (rank, variable(rank)), (size, variable(size)))

    return worker


def _tf_config() -> Worker | None:
    with reading("TF_CONFIG"):
        config = json.loads(variable("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster") or {}, config.get("task") or {}
        role = task.get("type")
        counts = {name: len(cluster.get(name, ())) for name in ("chief", "master", "worker")}
    size = sum(counts.values())
    if role in ("ps", "evaluator"):
        return Worker(None, max(size, 1), "TF_CONFIG")
    if not cluster or role is None:
        return None
    index = number("task.index in TF_CONFIG", task.get("index", 0))
    if not isinstance(role, str) or index >= counts.get(role, 0):
        raise ConfigError(f"TF_CONFIG names the task {role} {index}, which its cluster lacks.")
    ahead = list(counts.values())[: list(counts).index(role)]
    return Worker(sum(ahead) + index, size, "TF_CONFIG")


def _dmlc() -> Worker | None:
    role = variable("DMLC_ROLE")
    if role in ("server", "scheduler"):
        return Worker(None, number("DMLC_NUM_WORKER", variable("DMLC_NUM_WORKER") or 1, 1), "DMLC")
    if role not in (None, "worker"):
        raise ConfigError(f"DMLC_ROLE must be worker, server or scheduler, not {role!r}.")
    rank = "DMLC_RANK" if variable("DMLC_RANK") else "DMLC_TASK_ID"
    return _pair("DMLC", rank, "DMLC_NUM_WORKER")()


def _sagemaker() -> Worker | None:
    host, listed = variable("SM_CURRENT_HOST"), variable("SM_HOSTS")
    if host and listed:
        with reading(origin := "SM_HOSTS"):
            hosts = json.loads(listed)
    elif os.path.exists(SAGEMAKER_RESOURCES):
        with reading(origin := SAGEMAKER_RESOURCES):
            resources = json_file(SAGEMAKER_RESOURCES)
            host, hosts = resources["current_host"], resources["hosts"]
    else:
        return None
    if not isinstance(hosts, list) or host not in hosts:
        raise ConfigError(
            f"{origin} must list the hosts, with SM_CURRENT_HOST ({host}) among them."
        )
    hosts = _sagemaker_training_hosts() or hosts
    return Worker(hosts.index(host) if host in hosts else None, len(hosts), SAGEMAKER)


def _sagemaker_training_hosts() -> list[str]:
    """With instance groups, the hosts outside the distributed ones only serve data."""
    with reading("SM_DISTRIBUTION_INSTANCE_GROUPS or SM_INSTANCE_GROUPS_DICT"):
        groups = json.loads(variable("SM_INSTANCE_GROUPS_DICT") or "{}")
        chosen = json.loads(variable("SM_DISTRIBUTION_INSTANCE_GROUPS") or "[]") if groups else []
        return [host for name in chosen for host in groups[name]["hosts"]]


#: The inner launcher comes first: it inherits the outer one's variables.
_LAUNCHERS = (
    _Launcher(
        _pair("RANK", "RANK", "WORLD_SIZE"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT", "DET_TRIAL_RUN_ID"),
    ),
    _Launcher(_pair("Horovod", "HOROVOD_RANK", "HOROVOD_SIZE"), ("HOROVOD_GLOO_RENDEZVOUS_PORT",)),
    _Launcher(ascend_worker, ("JOB_ID",)),
    _Launcher(_tf_config),
    _Launcher(_dmlc, ("DMLC_PS_ROOT_PORT",)),
    _Launcher(
        _pair("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ),
    _Launcher(_pair("PMI", "PMI_RANK", "PMI_SIZE"), ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")),
    _Launcher(_pair("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")),
    _Launcher(
        _pair("SLURM", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
    _Launcher(_sagemaker, ("TRAINING_JOB_NAME",)),
)
