"""The answers that S3 documents: throttling, conflicts, expired keys, errors under a 200."""

import itertools
import os
import secrets

import pytest

import smhook
from smhook import exceptions
from smhook.exceptions import StorageError
from smhook.storage import open_store, remote, s3
from tests.helpers import notices, saving_all
from tests.jobs import assert_holds, train
from tests.s3.proxy import SLOW_DOWN, Answer, refusal
from tests.s3.server import KEY, SECRET

DENIED = refusal(403, "AccessDenied")


@pytest.fixture
def store(s3_run, s3_proxy, monkeypatch):
    monkeypatch.setattr(remote, "_LONGEST_PAUSE_SECS", 0.02, raising=False)
    return open_store(s3_run)


def is_put(method, path):
    return method == "PUT"


def test_throttling_outlasts_the_tries_of_every_kind_of_request(store, s3_proxy):
    hasty = store.limited(60, tries=1)
    requests = [
        (lambda: hasty.put("a/x", b"1"), None),
        (lambda: hasty.put_new("a/y", b"2"), True),
        (lambda: hasty.read("a/x"), b"1"),
        (lambda: hasty.delete(["a/x"]), None),
        (lambda: hasty.sizes("a"), {"a/y": 1}),
    ]
    for request, result in requests:
        left = s3_proxy.fail([SLOW_DOWN, refusal(500, "InternalError"), Answer(502, b"Gateway")])
        assert (request(), left) == (result, [])


def test_throttling_at_set_up_and_at_a_ranks_first_step_costs_nothing(store, s3_run, s3_proxy):
    for rank in (0, 20):
        left = s3_proxy.fail([SLOW_DOWN] * 4)
        with saving_all(s3_run, rank=rank, world_size=32, save_all_workers=True) as hook:
            assert not left
            left = s3_proxy.fail([SLOW_DOWN] * 4)
            train(hook, 2)
            assert hook.flush() and not left
    assert smhook.create_trial(s3_run).workers() == ["worker_0", "worker_20"]


@pytest.mark.parametrize(
    ("fault", "is_busy"), [(SLOW_DOWN, True), ("reset", False), (DENIED, False)]
)
def test_only_a_store_that_asks_for_patience_is_busy(store, s3_proxy, monkeypatch, fault, is_busy):
    monkeypatch.setattr(remote, "_SET_UP_SECS", 0.3)
    s3_proxy.fault = fault
    with pytest.raises(StorageError, match=store.url) as raised:
        store.check_writable()
    assert isinstance(raised.value, exceptions.StoreBusy) == is_busy


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "RequestTimeout"), (400, "ExpiredToken"), (409, "ConditionalRequestConflict")],
)
def test_a_refused_conditional_write_spares_a_rivals_file(store, s3_server, s3_proxy, status, code):
    bucket, _, folder = store.url.removeprefix("s3://").partition("/")

    def rival_writes(method, path):
        if method == "PUT" and not left:  # just ahead of the second try
            s3_server.client.put_object(Bucket=bucket, Key=f"{folder}/x", Body=b"rival")
        return method == "PUT"

    left = s3_proxy.fail([refusal(status, code)], rival_writes)
    assert (store.put_new("x", b"mine"), store.read("x"), left) == (False, b"rival", [])


def test_an_unknown_400_fails_a_conditional_write(store, s3_proxy):
    s3_proxy.fail([refusal(400, "InvalidRequest")], is_put)
    with pytest.raises(StorageError, match="InvalidRequest"):
        store.put_new("x", b"mine")
    assert store.sizes("") == {}


@pytest.mark.parametrize("fault", ["lose", refusal(501, "NotImplemented")])
def test_a_conditional_write_that_landed_unheard_or_is_unsupported_wins(store, s3_proxy, fault):
    s3_proxy.fail([fault], is_put)
    assert (store.put_new("x", b"mine"), store.read("x")) == (True, b"mine")


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A file of three parts."""
    monkeypatch.setattr(s3, "_PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(os.urandom(11 << 20))
    return tmp_path / "large"


def test_a_failed_part_is_sent_again_alone(store, s3_proxy, large):
    faults = [refusal(500, "InternalError"), "reset", refusal(400, "BadDigest")]
    left = s3_proxy.fail(faults, lambda _, x: "Number=2" in x)
    store.limited(20, tries=1).put_file("x", str(large), lambda: None)
    assert (left, sum("partNumber" in x.path for x in s3_proxy.requests)) == ([], 3)
    assert store.read("x") == large.read_bytes()


def test_an_upload_that_fails_is_aborted_and_its_own_error_is_reported(store, s3_proxy, large):
    aborts = []

    def fault(method, path):
        if method == "DELETE":
            aborts.append(path)
            return DENIED
        return refusal(400, "EntityTooLarge") if "partNumber=2" in path else None

    s3_proxy.fault = fault
    with pytest.raises(StorageError, match="EntityTooLarge"):
        store.put_file("x", str(large), lambda: None)
    assert len(aborts) == 1 and store.sizes("") == {}


def test_an_error_under_the_status_200_is_no_success(store, s3_proxy, large):
    error = [refusal(200, "InternalError")]
    left = s3_proxy.fail(error, lambda method, path: method == "POST" and "uploadId" in path)
    store.put_file("x", str(large), lambda: None)
    assert not left and not any(x.method == "DELETE" for x in s3_proxy.requests)
    s3_proxy.fail(error)
    assert store.sizes("") == {"x": 11 << 20}


def test_an_answer_that_breaks_off_is_fetched_again(store, s3_proxy):
    store.put("x", b"0123456789")
    s3_proxy.fail(["cut"])
    assert store.read("x") == b"0123456789"


def test_a_listing_repeats_only_the_page_that_failed(store, s3_proxy):
    folder = store.url.split("/", 3)[3]

    def page(name, rest):
        file = f"<Contents><Key>{folder}/{name}</Key><Size>1</Size></Contents>"
        return Answer(200, f"<ListBucketResult>{file}{rest}</ListBucketResult>".encode())

    more = "<IsTruncated>true</IsTruncated>"
    first = page("a", f"{more}<NextContinuationToken>next</NextContinuationToken>")
    asked = []
    s3_proxy.fail([first, SLOW_DOWN, page("b", "")], lambda _, path: not asked.append(path))
    assert store.sizes("") == {"a": 1, "b": 1}
    assert ["continuation-token=next" in path for path in asked] == [False, True, True]
    s3_proxy.fail([page("a", more)])
    with pytest.raises(StorageError, match="cut short"):
        store.sizes("")


def not_deleted(code):
    error = f"<Error><Key>x</Key><Code>{code}</Code><Message>{code}</Message></Error>"
    return Answer(200, f"<DeleteResult>{error}</DeleteResult>".encode())


def test_one_key_of_a_bulk_deletion_can_be_throttled_or_refused(store, s3_proxy):
    store.put("x", b"1")
    s3_proxy.fail([not_deleted("AccessDenied")])
    with pytest.raises(StorageError, match=r"x: AccessDenied.*s3:DeleteObject"):
        store.delete(["x"])
    s3_proxy.fail([not_deleted("SlowDown"), not_deleted("InternalError")])
    store.delete(["x"])
    assert store.sizes("") == {}


def test_expired_keys_are_read_again_from_their_file(s3_run, s3_proxy, tmp_path, monkeypatch):
    keys = tmp_path / "credentials"
    profile = "[default]\naws_access_key_id = {}\naws_secret_access_key = " + SECRET
    keys.write_text(profile.format("made-up-expired"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    store = open_store(s3_run)
    keys.write_text(profile.format(KEY))
    s3_proxy.fail([refusal(400, "ExpiredToken")])
    store.put("x", b"1")
    assert store.read("x") == b"1"


def test_flush_says_when_the_runs_objects_were_deleted(store, s3_run, caplog):
    hook = saving_all(s3_run)
    train(hook, 2)
    assert hook.flush()
    store.delete(store.sizes(""))
    train(hook, 2)
    assert not hook.flush() and "files were removed" in caplog.text


def test_flush_says_when_the_spool_was_cleaned_away(s3_run, s3_proxy, spool_dir, caplog):
    hook = saving_all(s3_run)
    train(hook, 1)
    s3_proxy.fault = "reset"
    train(hook, 1)
    while not (waiting := list(spool_dir.glob("*/files/steps/*/*"))):
        assert not hook.flush(0.05)
    waiting[0].unlink()
    s3_proxy.fault = None
    assert not hook.flush() and "removed before it was sent" in caplog.text


@pytest.fixture(scope="module")
def versioned_bucket(s3_server):
    name = f"versioned-{secrets.token_hex(4)}"
    s3_server.client.create_bucket(Bucket=name)
    s3_server.client.put_bucket_versioning(
        Bucket=name, VersioningConfiguration={"Status": "Enabled"}
    )
    return name


@pytest.fixture
def versioned_run(versioned_bucket, s3_proxy):
    return f"s3://{versioned_bucket}/{secrets.token_hex(4)}"


def test_a_versioned_bucket_keeps_nothing_that_was_merged_evicted_or_overwritten(
    versioned_run, s3_server
):
    for steps in (1, 17):
        with saving_all(versioned_run, overwrite=True, max_bytes=100_000) as hook:
            for _ in range(steps):
                train(hook, 1, size=2000)
                assert hook.flush()
    bucket, folder = versioned_run.removeprefix("s3://").split("/")
    held = s3_server.client.list_object_versions(Bucket=bucket, Prefix=f"{folder}/")
    visible = open_store(versioned_run).sizes("")
    assert sorted(x["Key"] for x in held["Versions"]) == sorted(f"{folder}/{x}" for x in visible)
    assert "DeleteMarkers" not in held and sum(visible.values()) <= 100_000
    assert sum(path.startswith("steps/") for path in visible) < 8
    assert smhook.create_trial(versioned_run).tensor("loss").steps() == list(range(17))


@pytest.mark.parametrize("right", ["ListBucketVersions", "DeleteObjectVersion"])
def test_freeing_space_is_refused_without_the_right_to_versions(versioned_run, s3_proxy, right):
    if right == "ListBucketVersions":
        s3_proxy.fail([DENIED], lambda method, path: "versions" in path)
    else:
        s3_proxy.fail([None, not_deleted("AccessDenied")], lambda method, path: method == "POST")
    with pytest.raises(StorageError, match=f"s3:{right}.*max_bytes"):
        open_store(versioned_run).check_writable(must_delete=True)


def test_a_versioned_bucket_records_without_the_right_to_versions(versioned_run, s3_proxy):
    s3_proxy.fail(itertools.repeat(DENIED, 100), lambda method, path: "versions" in path)
    with saving_all(versioned_run, strict=True) as hook:
        for _ in range(17):
            train(hook, 1)
            assert hook.flush()
    (notice,) = notices(assert_holds(versioned_run, 17))
    assert "s3:DeleteObjectVersion" in notice
