import pytest

import smhook
from smhook.storage import open_store
from tests.smdebug_runs import NAMES, assert_equals_expected, expected_of, sample

pytest_plugins = ["tests.s3.fixtures"]


def upload(name, url):
    store, files = open_store(url), [x for x in sample(name).rglob("*") if x.is_file()]
    for file in files:
        store.put(file.relative_to(sample(name)).as_posix(), file.read_bytes())
    return files


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_sample_equals_what_smdebug_read(s3_run, name):
    upload(name, s3_run)
    trial = smhook.create_trial(s3_run)
    assert_equals_expected(trial, expected_of(name))
    assert trial.loaded_all_steps


def test_requests_follow_files_and_not_records(s3_run, s3_proxy):
    files = upload("torch_reductions", s3_run)
    s3_proxy.requests.clear()
    steps = list(smhook.create_trial(s3_run).iter_steps())
    assert sum(block.values.size for step in steps for block in step.blocks) > 200
    assert len(s3_proxy.requests) < 5 * len(files)
