import os
import tempfile

import pytest

import smhook
from smhook.job import lifecycle
from smhook.reader import step_axis

pytest_plugins = ["tests.s3.fixtures", "tests.alerts.fixtures"]

SETTINGS = ("AWS_", "SMDEBUG_", "SMPROFILER_", "TENSORBOARD_", "USE_SM")
LAUNCHERS = ("RANK", "WORLD_SIZE", "SLURM_", "OMPI_", "PMI_", "TF_CONFIG", "DMLC_", "TORCHELASTIC_")

# Set on import, so that every process that a test starts has them too.
for name in list(os.environ):
    is_ours = name.startswith("SMHOOK_") and not name.startswith("SMHOOK_TEST_")
    if is_ours or name.startswith(SETTINGS + LAUNCHERS):
        del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="made-up-key",
    AWS_SECRET_ACCESS_KEY="made-up-secret",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",
    XDG_STATE_HOME=os.path.join(tempfile.gettempdir(), "state-of-smhook-tests"),
    TF_CPP_MIN_LOG_LEVEL="2",
)


@pytest.fixture
def out_dir(tmp_path):
    return str(tmp_path / "run")


@pytest.fixture(autouse=True)
def reading_as_another_process(monkeypatch):
    """Or no test could tell what a hook stores by itself: a reader here would make it flush."""
    monkeypatch.setattr(step_axis, "own_writers", [])


@pytest.fixture(autouse=True)
def close_leftover_hooks():
    yield
    for hook in lifecycle.open_hooks(smhook.BaseHook):
        hook.close()
