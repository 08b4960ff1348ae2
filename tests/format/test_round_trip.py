import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import smhook
from smhook.format import dtypes, events, frames
from smhook.values.info import Kind
from tests.helpers import record, saving_all

# The ml_dtypes that TensorFlow 2.16 allows has no float8_e8m0fnu.
NUMERIC = sorted(name for name in dtypes.NUMPY if dtypes.NUMPY.get(name) is not None)
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
names = st.text(st.characters(blacklist_categories=["Cs"]), min_size=1, max_size=30)


@st.composite
def arrays(draw):
    """Any bit pattern of any dtype, in any memory order."""
    dtype, shape = dtypes.NUMPY[draw(st.sampled_from(NUMERIC))], draw(shapes)
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    array = (raw & 1 if dtype.kind == "b" else raw).view(dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


def assert_same_bits(stored, original):
    assert (stored.dtype, stored.shape) == (original.dtype, original.shape)
    assert stored.tobytes() == original.tobytes()


@seeded
@given(st.lists(st.dictionaries(names, arrays(), min_size=1, max_size=4), min_size=1, max_size=3))
def test_any_run_reads_back_bit_for_bit(steps):
    with tempfile.TemporaryDirectory() as folder:
        with saving_all(folder) as hook:
            for tensors in steps:
                record(hook, {f"t{name}": array for name, array in tensors.items()})
        trial = smhook.create_trial(folder)
        assert trial.steps() == list(range(len(steps)))
        for step, tensors in enumerate(steps):
            assert trial.tensor_names(step=step) == sorted(f"t{name}" for name in tensors)
            for name, array in tensors.items():
                assert_same_bits(trial.tensor(f"t{name}").value(step), array)
                assert trial.tensor(f"t{name}").shape(step) == array.shape


@seeded
@given(st.lists(st.binary(max_size=200), min_size=1, max_size=5))
def test_frames_give_back_their_payloads(payloads):
    data = b"".join(map(frames.frame, payloads))
    assert [bytes(payload) for payload in frames.payloads(data)] == payloads


@pytest.mark.parametrize("name", NUMERIC)
def test_every_dtype_as_tensor_and_as_scalar(out_dir, name):
    array = np.array([[1, 2], [4, 8]]).astype(dtypes.NUMPY[name])
    with saving_all(out_dir) as hook:
        record(hook, {"tensor": array, "loss": array[1, 1]})
    trial = smhook.create_trial(out_dir)
    assert_same_bits(trial.tensor("tensor").value(0), array)
    assert_same_bits(trial.tensor("loss").value(0), np.asarray(array[1, 1]))
    assert trial.tensor("tensor").dtype(0) == name


def test_values_that_a_float64_would_spoil(out_dir):
    values = {"large": np.int64(2**53 + 1), "huge": np.uint64(2**64 - 1), "wave": np.complex64(1j)}
    with saving_all(out_dir) as hook:
        record(hook, values, kind=Kind.METRIC)
    for name, value in values.items():
        assert_same_bits(smhook.create_trial(out_dir).tensor(name).value(0), np.asarray(value))


def test_strings_and_foreign_byte_order(out_dir):
    words = np.array([["yes", ""], ["naïve", "木"]])
    with saving_all(out_dir) as hook:
        record(hook, {"words": words, "swapped": np.array([1, 258], ">i4")})
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("words").value(0).tolist() == words.tolist()
    assert trial.tensor("swapped").value(0).tolist() == [1, 258]


def test_large_bfloat16_has_exact_values_and_finite_statistics(out_dir):
    array = np.full(1000, 1e30, ml_dtypes.bfloat16)
    config = smhook.ReductionConfig(["sum", "std"], norms=["l2"], save_raw_tensor=True)
    with saving_all(out_dir, reduction_config=config) as hook:
        record(hook, {"w": array})
    tensor, one = smhook.create_trial(out_dir).tensor("w"), float(array[0])
    assert_same_bits(tensor.value(0), array)
    expected = {("sum", False): 1000 * one, ("std", False): 0, ("l2", False): 1000**0.5 * one}
    assert tensor.reduction_values(0) == pytest.approx(expected)


def test_a_tensor_above_the_message_limit_is_split(out_dir, monkeypatch):
    monkeypatch.setattr(events, "LARGEST_CONTENT", 100_000)
    monkeypatch.setattr(events, "PART_BYTES", 64_000)
    array = np.arange(50_000.0).reshape(5, -1)
    encoded = b"".join(events.encode_tensor(events.stamp(0, 0), "w", array))
    assert len(frames.payloads(encoded)) == 7
    with saving_all(out_dir) as hook:
        record(hook, {"w": array})
    assert_same_bits(smhook.create_trial(out_dir).tensor("w").value(0), array)


def test_the_example_record_of_the_format_page():
    array = np.array([1, -2], np.int16)
    encoded = b"".join(events.encode_tensor(events.stamp(1.5, 3), "w", array))
    payload = "09000000000000f83f 1003 2a15 0a13 0a0177 420e 0805 120412020802 2204 0100feff"
    assert encoded[:8] == (34).to_bytes(8, "little")
    assert encoded[12:-4] == bytes.fromhex(payload)


def test_checksum_is_masked_crc32c():
    crc = 0xE3069283  # the published check value of CRC32C
    assert frames.checksum(b"123456789") == (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32
