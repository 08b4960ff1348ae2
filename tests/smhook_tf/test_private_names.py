import pytest

from smhook_tf import _private
from tests.adapter.private_names import train_without
from tests.smhook_tf.test_conformance import FitDriver


def test_this_version_has_every_name_that_can_be_looked_up():
    for name in _private.NAMES.spellings:
        getattr(_private, name)
    assert _private.NAMES._missing == {}


@pytest.mark.parametrize("name", _private.NAMES.spellings)
@pytest.mark.long
def test_training_goes_on_without_any_one_name(name, out_dir, monkeypatch):
    train_without(
        _private,
        name,
        FitDriver,
        out_dir,
        monkeypatch,
    )
