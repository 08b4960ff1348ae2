import keras
import pytest


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.backend.clear_session(free_memory=False)
    yield
    keras.config.set_dtype_policy("float32")
