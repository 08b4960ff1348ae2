import json

import numpy as np
import pytest

import smhook
from smhook.cluster import launchers
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.exceptions import ConfigError
from tests.helpers import record, saving_all
from tests.jobs import finish, start_job


@pytest.fixture
def resolve(monkeypatch, tmp_path):
    """Rank and size under these variables. A dict is put in a file, whose path is the value."""

    def resolve(variables, framework=None, **arguments):
        for name, value in variables.items():
            if isinstance(value, dict):
                (path := tmp_path / f"{name}.json").write_text(json.dumps(value))
                value = path
            monkeypatch.setenv(name, str(value))
        worker = launchers.resolve_worker(Settings("run", **arguments), framework)
        return worker.rank, worker.world_size

    return resolve


def tf_config(role, index, **counts):
    cluster = {name: ["127.0.0.1:1"] * count for name, count in counts.items()}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


def servers(*ranks):
    return [{"device": [{"device_id": "0", "rank_id": str(x)} for x in each]} for each in ranks]


def pods(**devices):
    instances = [
        {"pod_name": name.replace("_", "-"), "devices": ids and [{"device_id": x} for x in ids]}
        for name, ids in devices.items()
    ]
    return {"status": "completed", "group_list": [{"instance_list": instances}]}


TABLE = {"status": "completed", "version": "1.0", "server_list": servers([0, 1], [2, 3])}
NESTED = {"status": "completed", "server_group_list": [{"server_list": servers([0], [1, 2])}]}
PODS = pods(job_10=["4"], job_2=["0", "1"], job_1=["7"], job_3=None)
HOSTS = json.dumps(["algo-1", "algo-10", "algo-2"])
GROUPS = {
    "SM_HOSTS": HOSTS,
    "SM_DISTRIBUTION_INSTANCE_GROUPS": '["gpu"]',
    "SM_INSTANCE_GROUPS_DICT": '{"gpu": {"hosts": ["algo-10", "algo-2"]}}',
}

#: In order of precedence.
SOURCES = [
    {"RANK": 1, "WORLD_SIZE": 20},
    {"HOROVOD_RANK": 2, "HOROVOD_SIZE": 20},
    {"RANK_ID": 3, "RANK_SIZE": 20},
    tf_config("worker", 4, worker=20),
    {"DMLC_ROLE": "worker", "DMLC_TASK_ID": 5, "DMLC_NUM_WORKER": 20},
    {"OMPI_COMM_WORLD_RANK": 6, "OMPI_COMM_WORLD_SIZE": 20},
    {"PMI_RANK": 7, "PMI_SIZE": 20},
    {"MV2_COMM_WORLD_RANK": 8, "MV2_COMM_WORLD_SIZE": 20},
    {"SLURM_PROCID": 9, "SLURM_STEP_NUM_TASKS": 20},
    {"SM_CURRENT_HOST": "k", "SM_HOSTS": json.dumps(list("abcdefghijklmnopqrst"))},
]


def test_each_source_beats_those_after_it(resolve):
    assert resolve({}) == (0, 1)
    for rank, variables in reversed(list(enumerate(SOURCES, 1))):
        assert resolve(variables) == (rank, 20)
    assert resolve({}, Worker(0, 2, "a framework")) == (0, 2)
    assert resolve({}, Worker(0, 2, "a framework"), rank=2, world_size=3) == (2, 3)


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"RANK": 3}, (0, 1)),
        ({"RANK": "", "WORLD_SIZE": 4, "PMI_RANK": 1, "PMI_SIZE": 2}, (1, 2)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, (0, 1)),
        ({"TF_CONFIG": "{}"}, (0, 1)),
        (tf_config("worker", 0, chief=1, worker=2, ps=2), (1, 3)),
        (tf_config("chief", 0, chief=1, worker=2), (0, 3)),
        (tf_config("worker", 1, master=1, worker=2), (2, 3)),
        ({"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 2}, (0, 1)),
        ({"SM_CURRENT_HOST": "algo-2", "SM_HOSTS": HOSTS}, (2, 3)),
        ({"SM_CURRENT_HOST": "algo-10", **GROUPS}, (0, 2)),
        ({"SM_CURRENT_HOST": "algo-1", **GROUPS}, (None, 2)),
        ({"RANK_ID": 3, "RANK_TABLE_FILE": TABLE}, (3, 4)),
        ({"RANK_ID": 2, "RANK_TABLE_FILE": NESTED}, (2, 3)),
        ({"RANK_ID": 1, "RANK_TABLE_FILE": {"status": "initializing"}}, (0, 1)),
        ({"RANK_ID": 1, "RANK_SIZE": 2, "RANK_TABLE_FILE": "not-mounted.json"}, (1, 2)),
        ({"RANK_ID": "job-10", "RANK_TABLE_FILE": PODS}, (3, 4)),
        ({"RANK_ID": "job-2", "DEVICE_ID": 1, "RANK_TABLE_FILE": PODS}, (2, 4)),
        ({"RANK_ID": 0, "JOB_ID": 7, "POD_NAME": "job-10", "RANK_TABLE_FILE": PODS}, (3, 4)),
        ({"RANK_ID": 2, "JOB_ID": 7, "POD_NAME": "job-2", "RANK_TABLE_FILE": PODS}, (2, 4)),
        ({"JOB_ID": 7, "POD_NAME": "job-1", "RANK_SIZE": 2}, (1, 2)),
        ({"JOB_ID": 7, "POD_NAME": "web-1"}, (0, 1)),
        ({"SMHOOK_JOB_INFO": {"device_info": {"Index": "1"}, "rank_size": 8}}, (1, 8)),
    ],
)
def test_launchers(resolve, variables, place):
    assert resolve(variables) == place


def test_sagemakers_file(resolve, tmp_path, monkeypatch):
    (path := tmp_path / "resources.json").write_text('{"current_host": "b", "hosts": ["a", "b"]}')
    monkeypatch.setattr(launchers, "SAGEMAKER_RESOURCES", str(path))
    assert resolve({}) == (1, 2)


@pytest.mark.parametrize(
    "variables",
    [
        tf_config("ps", 0, worker=2, ps=1),
        tf_config("evaluator", 0, worker=2),
        {"DMLC_ROLE": "server", "DMLC_NUM_WORKER": 2},
        {"DMLC_ROLE": "scheduler"},
    ],
)
def test_servers_and_evaluators_never_write(resolve, variables, tmp_path):
    assert resolve(variables | {"RANK": 0, "WORLD_SIZE": 2}, Worker(0, 2, "a framework"))[0] is None
    with saving_all(tmp_path / "run", save_all_workers=True) as hook:
        record(hook, {"w": np.ones(2)})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"RANK": "one", "WORLD_SIZE": 2}, "RANK must be"),
        ({"RANK": -1, "WORLD_SIZE": 2}, "RANK must be"),
        ({"RANK": 0, "WORLD_SIZE": 0}, "WORLD_SIZE"),
        ({"PMI_RANK": 2, "PMI_SIZE": 2}, "PMI_RANK is 2, but PMI_SIZE"),
        ({"TF_CONFIG": "{"}, "TF_CONFIG"),
        ({"TF_CONFIG": "[1]"}, "TF_CONFIG"),
        (tf_config("worker", 2, worker=2), "TF_CONFIG"),
        ({"DMLC_ROLE": "boss"}, "DMLC_ROLE"),
        ({"SM_CURRENT_HOST": "algo-7", "SM_HOSTS": HOSTS}, "SM_HOSTS"),
        ({"RANK_ID": "x", "RANK_SIZE": 2}, "RANK_ID"),
        ({"RANK_ID": "job-9", "RANK_TABLE_FILE": PODS}, "RANK_ID"),
        ({"RANK_ID": 0, "RANK_TABLE_FILE": {"status": "completed"}}, "RANK_TABLE_FILE.json"),
        ({"RANK_ID": 0, "RANK_TABLE_FILE": "missing.json"}, "missing.json"),
        (
            {"SMHOOK_JOB_INFO": {"device_info": {"Index": -1}, "rank_size": 2}},
            "Index in .*INFO.json",
        ),
        ({"SMHOOK_JOB_INFO": {"rank_size": 2}}, "INFO.json.*device_info"),
    ],
)
def test_a_malformed_value_names_its_variable_or_file(resolve, variables, named):
    with pytest.raises(ConfigError, match=named):
        resolve(variables)
    assert resolve({}, Worker(1, 2, "a framework")) == (1, 2)


def test_the_rank_is_resolved_at_the_first_step(resolve, tmp_path):
    with saving_all(tmp_path / "run") as hook:
        resolve({"RANK": 1, "WORLD_SIZE": 2})
        record(hook, {"w": np.ones(2)})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rank", "size", "local"),
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ],
)
def test_two_nodes_of_two_processes_have_one_chief(out_dir, rank, size, local):
    places = [{rank: str(n), size: "4", local: str(n % 2)} for n in range(4)]
    finish(*[start_job(out_dir, env=place, steps=2) for place in places])
    trial = smhook.create_trial(out_dir)
    assert (trial.workers(), trial.steps()) == (["worker_0"], [0, 1])
    assert [attempt.world_size for attempt in trial.attempts()] == [4]


def test_another_rank_can_be_the_chief(out_dir):
    for rank in range(2):
        with saving_all(out_dir, rank=rank, world_size=2, chief_worker="worker_1") as hook:
            record(hook, {"w": np.full(2, rank)})
    assert smhook.create_trial(out_dir).tensor("w").value(0).tolist() == [1, 1]
