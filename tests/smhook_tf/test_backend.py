import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from smhook.adapter import reductions
from smhook.testing.conformance import AWKWARD
from smhook.values import statistics
from smhook_tf.tensors.backend import TENSORFLOW
from smhook_tf.tensors.device_statistics import measure_on_device
from tests.smhook_tf.support import hook_for, read

ARRAYS = [
    *AWKWARD.values(),
    np.array([1e30, -3], ml_dtypes.bfloat16),
    np.array([1e200, -3e200]),
    np.array([[True, False]]),
    np.array([-128, 5], np.int8),
    np.array([3 + 4j], np.complex64),
    np.zeros((0, 3), np.float32),
    np.float32(2),
]


def test_the_accelerators_statistics_are_numpys_in_one_tensor():
    found = measure_on_device([tf.constant(each) for each in ARRAYS], statistics.MEASURED)
    expected = [statistics.measure(each, statistics.MEASURED) for each in ARRAYS]
    assert isinstance(found, tf.Tensor)
    pieces = enumerate(each.size for each in ARRAYS)
    merged = reductions.merge(len(ARRAYS), pieces, found.numpy(), statistics.MEASURED)
    np.testing.assert_allclose(merged, expected, rtol=1e-9)


def test_values_read_back_exactly(out_dir):
    hook = hook_for(out_dir)
    with hook.step():
        for index, array in enumerate(ARRAYS):
            hook.save_tensor(str(index), tf.constant(array))
        hook.save_tensor("sparse", tf.SparseTensor([[1], [0]], [2.0, 1.0], [3]))
        hook.save_tensor(
            "slices", tf.IndexedSlices(tf.ones([2]), tf.constant([1, 1]), tf.constant([3]))
        )
    trial = read(hook)
    for index, array in enumerate(ARRAYS):
        stored = trial.tensor(str(index)).value(0)
        assert (stored.dtype, stored.shape) == (array.dtype, array.shape)
        assert stored.tobytes() == array.tobytes()
    assert trial.tensor("sparse").value(0).tolist() == [1, 2, 0]
    assert trial.tensor("slices").value(0).tolist() == [0, 2, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda variable: variable.assign_add([1.0, 1.0]),
        lambda variable: variable.scatter_add(tf.IndexedSlices([1.0], [0])),
        tf.function(lambda variable: variable.assign_add([1.0, 1.0]), jit_compile=True),
    ],
)
def test_a_snapshot_of_a_variable_survives_its_updates(change):
    variable, arrays = tf.Variable([0.0, 0.0]), []
    for _ in range(3):
        arrays += TENSORFLOW.fetch(TENSORFLOW.snapshot([variable], None))
        change(variable)
    assert [array[0] for array in arrays] == [0, 1, 2]
