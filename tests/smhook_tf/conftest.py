import keras
import pytest

from tests.smhook_tf.support import clear_session


@pytest.fixture(autouse=True)
def fresh_keras():
    clear_session()
    yield
    keras.config.set_dtype_policy("float32")
