import numpy as np
import pytest

from opdiff.cases import memory
from opdiff.cases.dtypes import DTYPES

SHAPES = [(), (0, 9), (7,), (23,), (1, 1, 30), (9, 2), (2, 3, 17)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(memory, "_PIECE", 7)


@pytest.mark.parametrize("shape", SHAPES)
def test_pieces_are_small_and_in_order_whatever_the_layout(shape):
    plain = np.random.default_rng(0).random(shape)
    pieces = list(memory.in_pieces(plain, np.array(plain, order="F")))
    assert all(len(left) == len(right) <= 7 for left, right in pieces)
    for column in zip(*pieces, strict=True):
        assert np.concatenate(column).tolist() == plain.reshape(-1).tolist()


def test_every_single_element_is_seen():
    zeros = np.zeros((2, 3, 17), np.float32)
    for index in np.ndindex(zeros.shape):
        other = zeros.copy()
        other[index] = -0.0
        assert not memory.identical(zeros, other) and memory.identical(other, other.copy(order="F"))
        assert memory.largest(np.signbit, other) == (1, index)


def test_an_aligned_copy_is_aligned_in_every_dtype():
    for dtype in DTYPES.values():
        copy = memory.aligned_copy(np.ones((3, 5), dtype.numpy), dtype.numpy)
        assert copy.ctypes.data % 64 == 0 and memory.identical(copy, np.ones((3, 5), dtype.numpy))
