"""One contract for every kind of store."""

import pytest

from smhook.exceptions import StorageError
from smhook.storage import open_store


@pytest.fixture(params=["out_dir", "s3_run", "memory"])
def store(request, tmp_path):
    if request.param == "memory":
        return open_store(f"memory://{tmp_path.name}/run")
    return open_store(request.getfixturevalue(request.param))


def test_files_are_listed_read_and_deleted(store):
    for path in ("a/one", "a/deep/two", "ab/three"):
        store.put(path, b"0123456789")
    assert store.sizes("a") == {"a/one": 10, "a/deep/two": 10}
    assert (store.sizes("b"), len(store.sizes(""))) == ({}, 3)
    spans = [(2, 5), (8, 99), (10, 12), (3, 3), (5, 2), (1, 2**62)]
    found = store.read_many([("a/one", *span) for span in spans])
    assert found == [b"234", b"89", b"", b"", b"", b"123456789"]
    store.delete(["a/one", "a/never"])
    assert store.read_present([("a/one", 0, 1), ("ab/three", 0, 1)]) == [None, b"0"]
    with pytest.raises(FileNotFoundError, match="a/one"):
        store.read("a/one")


def test_a_prefix_chooses_among_a_folders_own_entries(store):
    for path in ("a/1-x/one", "a/1-y", "a/2-x/1-deep", "ab/1-z"):
        store.put(path, b"0")
    assert store.sizes("a", prefix="1-") == {"a/1-x/one": 1, "a/1-y": 1}
    assert (store.sizes("a", "3"), store.sizes("", "ab")) == ({}, {"ab/1-z": 1})


def test_put_new_leaves_an_existing_file(store):
    assert [store.put_new("x", data) for data in (b"first", b"second")] == [True, False]
    assert (store.read("x"), store.sizes("")) == (b"first", {"x": 5})


def test_an_empty_file_exists(store):
    store.put("empty", b"")
    assert (store.exists("empty"), store.exists("other"), store.read("empty")) == (True, False, b"")


def test_no_path_leads_out_of_the_run(store):
    with pytest.raises(StorageError, match="leads out"):
        store.read("a/../../secret")


def test_a_password_in_a_url_is_never_shown():
    with pytest.raises(StorageError) as raised:
        open_store("nosuch://me:made-up-password@127.0.0.1/run")
    assert "nosuch://me@127.0.0.1/run" in str(raised.value) and "password" not in str(raised.value)


def test_an_s3_url_needs_a_bucket():
    with pytest.raises(StorageError, match="names no bucket"):
        open_store("s3://")
