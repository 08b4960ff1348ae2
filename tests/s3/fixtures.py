"""A pytest plugin: runs on a real S3 server, for this process and those that it starts."""

import tempfile

import pytest

import smhook
from smhook.config.settings import Settings
from smhook.job import lifecycle
from tests.s3 import server
from tests.s3.proxy import Proxy


@pytest.fixture(scope="session")
def s3_server():
    with server.running() as running:
        yield running


@pytest.fixture
def spool_dir(tmp_path, monkeypatch):
    """The temporary folder, and so where spools go by default."""
    folder = tmp_path / "spools"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def s3_run(s3_server, spool_dir, monkeypatch):
    """The URL of a run that does not exist yet."""
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    yield s3_server.new_run()
    for hook in lifecycle.open_hooks(
        smhook.BaseHook
    ):  # while the settings still lead to the server
        hook.close()


@pytest.fixture(scope="session")
def _shared_proxy(s3_server):
    with Proxy(s3_server.port) as proxy:
        yield proxy


@pytest.fixture
def s3_proxy(_shared_proxy, s3_run, monkeypatch):
    """Requests for `s3_run` go through this Proxy."""
    proxy = _shared_proxy
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    proxy.requests, proxy.most_at_once = [], 0
    yield proxy
    proxy.fault, proxy.delay = None, 0.0


@pytest.fixture
def quick_stall(monkeypatch):
    monkeypatch.setattr(Settings, "stall_secs", 1.0)


@pytest.fixture(params=["disk", "s3"])
def any_run(request):
    return request.getfixturevalue("out_dir" if request.param == "disk" else "s3_run")
