"""Handling arrays that may be a model's weights, and so must not be copied whole."""

import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from opdiff.cases.dtypes import Array

_ALIGNMENT = 64
_PIECE = 1 << 18


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """XLA on a CPU computes on such an array where it lies, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: np.dtype[Any]) -> Array:
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy


def bits_of(array: Array) -> Array:
    """A view in which equal elements have equal bits."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


class MappedFile(mmap.mmap):
    """Arrays in it take memory only from their reading until their `release`."""

    @classmethod
    def of(cls, descriptor: int) -> Self:
        return cls(descriptor, 0, access=mmap.ACCESS_READ)


def owner_of(array: Array) -> Array:
    """The array that it is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def release(*arrays: Array) -> None:
    for array in arrays:
        if isinstance(array, np.ndarray) and isinstance(file := owner_of(array).base, MappedFile):
            file.madvise(mmap.MADV_DONTNEED)


def in_pieces(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Matching flat pieces of arrays of one shape, in order and whatever their strides."""
    shape = arrays[0].shape
    if arrays[0].size <= _PIECE:
        yield tuple(one.reshape(-1) for one in arrays)
        return
    rows = _PIECE // math.prod(shape[1:])
    for start in range(0, shape[0], rows or 1):
        yield from in_pieces(*(one[start : start + rows] if rows else one[start] for one in arrays))
        release(*arrays)


def largest(measure: Callable[..., Array], *arrays: Array) -> tuple[float, tuple[Any, ...]]:
    """The largest value of an elementwise `measure` of arrays that are not empty, and its first index."""
    best, place, start = -math.inf, 0, 0
    for pieces in in_pieces(*arrays):
        values = measure(*pieces)
        if values.max() > best:
            best, place = float(values.max()), start + int(values.argmax())
        start += len(values)
    return best, np.unravel_index(place, arrays[0].shape)


def identical(left: Array, right: Array) -> bool:
    """In dtype, shape and every bit."""
    return (left.dtype, left.shape) == (right.dtype, right.shape) and all(
        ours.tobytes() == theirs.tobytes() for ours, theirs in in_pieces(left, right)
    )
