"""Every box of a lazy tensor holds what NumPy gives, however the tensor was put together."""

import zlib

import ml_dtypes
import numpy as np
import pytest

from tests.torch_shim.helpers import block_scaled
from torch_shim import CheckpointError
from torch_shim.formats.spans import Checksum, Span, unchecked_parts
from torch_shim.formats.tensors import FLOAT32, Tensor, concatenate, stack
from torch_shim.formats.weights import Fp8Weight, join_weights, plain

VALUES = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
ROWS = np.array([4, 0, 3, 3, 1])
# What to do to a tensor, and the same for an array.
CHANGES = {
    "nothing": (lambda t: t, lambda a: a),
    "transposed": (lambda t: t.mT, lambda a: a.mT),
    "an entry": (lambda t: t.at(2, 1), lambda a: a[2, 1]),
    "a value": (lambda t: t.at(2, 1, 3), lambda a: a[2, 1, 3]),
    "a range": (lambda t: t.part(1, 4, axis=-1), lambda a: a[..., 1:4]),
    "rows": (lambda t: t.take(ROWS, -2), lambda a: a[:, ROWS]),
    "joined": (lambda t: concatenate([t.part(3, 5, 1), t], 1), lambda a: np.concatenate([a[:, 3:], a], 1)),
    "stacked": (lambda t: stack([t.at(3), t.at(0)]), lambda a: a[[3, 0]]),
    "halves": (
        lambda t: join_weights([t, t.map(np.negative)], -1, halves=True),
        lambda a: np.concatenate([a[..., :3], -a[..., :3], a[..., 3:], -a[..., 3:]], -1),
    ),
}


def assert_same_boxes(tensor, expected):
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(tensor.read(), expected, strict=True)
    rng = np.random.default_rng(0)
    for _ in range(30):
        box = tuple(slice(*sorted(rng.integers(size + 1, size=2).tolist())) for size in expected.shape)
        np.testing.assert_array_equal(tensor.read_box(box), expected[box], strict=True)


def stored(checksum=None):
    return Tensor.stored(Span.of(VALUES.tobytes()), VALUES.shape, VALUES.dtype, checksum)


@pytest.mark.parametrize("name", CHANGES)
def test_boxes_of_a_rearranged_tensor(name):
    change, in_numpy = CHANGES[name]
    assert_same_boxes(change(stored()), in_numpy(VALUES))


def test_a_box_reads_only_the_parts_that_it_touches():
    def unreadable():
        raise AssertionError

    joined = concatenate([stored(), Tensor.computed(VALUES.shape, VALUES.dtype, unreadable)])
    np.testing.assert_array_equal(joined.part(1, 4).read(), VALUES[1:])


@pytest.mark.parametrize("block", [(4, 3), (1, 7), (200, 1)])
def test_boxes_of_an_fp8_weight_with_partial_blocks(block):
    data, scales, expected = block_scaled((301, 7), block)
    weight = Fp8Weight(Tensor.of(data), Tensor.of(scales), block, FLOAT32)
    assert_same_boxes(weight.dequantized(), expected)
    assert_same_boxes(plain(weight.mT, np.dtype(ml_dtypes.bfloat16)), expected.T.astype(ml_dtypes.bfloat16))
    assert_same_boxes(plain(join_weights([weight, weight])), np.concatenate([expected, expected]))


def test_a_part_is_checked_against_the_checksum_of_the_whole():
    damaged = stored(Checksum(Span.of(VALUES.tobytes()), zlib.crc32(VALUES) ^ 1, "it is damaged"))
    with unchecked_parts():
        np.testing.assert_array_equal(damaged.at(0).read(), VALUES[0])
    for tensor in (damaged.at(0), damaged):
        with pytest.raises(CheckpointError, match="it is damaged"):
            tensor.read()
