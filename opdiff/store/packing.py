"""Storing a large array as its difference from one that is stored already. No bit is lost.

A model transposes its weights, scatters a few rows into zeros, and gives nearly the same outputs jitted as
op by op. The XOR of such a pair is mostly zeros, which Zstandard removes.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from opdiff.cases import Array, Dims, in_pieces
from opdiff.cases.memory import aligned_empty, bits_of, owner_of, release
from opdiff.store.index import LONGEST_CHAIN, ArrayRef

LEAST_BYTES = 1 << 20
_SAMPLE, _MOST_AXES, _MOST_TRIES = 256, 5, 256
_LEAST_ZEROS = 0.55
"""The share of a difference's bytes that must be zero. bfloat16 values that are held in float32 have half."""
_PIECE = 1 << 22


class Base(NamedTuple):
    ref: ArrayRef | None
    """None for zeros."""
    axes: Dims
    values: Array
    """With its axes in that order."""


@dataclass(frozen=True)
class _Stored:
    ref: ArrayRef
    owner: "weakref.ref[Array]"
    offset: int
    dtype: np.dtype[Any]

    def values(self) -> Array | None:
        owner = self.owner()
        return None if owner is None else np.ndarray(self.ref.shape, self.dtype, owner, self.offset)


class Bases:
    """The large arrays that a shard holds and that are still in memory. None of them may change."""

    def __init__(self) -> None:
        self._stored: dict[tuple[int, str], dict[int, _Stored]] = {}
        """By size and dtype, and then by address."""

    def _alike(self, array: Array) -> dict[int, _Stored]:
        key = array.size, array.dtype.name
        self._stored[key] = {
            at: one for at, one in self._stored.get(key, {}).items() if one.owner() is not None
        }
        return self._stored[key]

    def note(self, array: Array, ref: ArrayRef) -> None:
        owner = owner_of(array)
        if array.flags.c_contiguous and owner.flags.c_contiguous:
            offset = array.ctypes.data - owner.ctypes.data
            self._alike(array)[array.ctypes.data] = _Stored(ref, weakref.ref(owner), offset, array.dtype)

    def same(self, array: Array) -> ArrayRef | None:
        """The one that lies in the very same memory, which saves hashing a weight at each use."""
        stored = self._alike(array).get(array.ctypes.data) if array.flags.c_contiguous else None
        return stored.ref if stored else None

    def nearest(self, array: Array) -> Base | None:
        """By a sample, which decides only how small the dump gets. None if packing would gain little."""
        places = np.unravel_index(np.arange(_SAMPLE) * 2654435761 % array.size, array.shape)
        ours = _sample(array, places)
        best, most = None, _LEAST_ZEROS
        for base in islice(self._candidates(array), _MOST_TRIES):
            if (zeros := np.mean(ours == _sample(base.values, places))) > most:
                best, most = base, zeros
            if most == 1:
                break
        return best

    def _candidates(self, array: Array) -> Iterator[Base]:
        yield Base(
            None, (), np.broadcast_to(np.zeros(array.itemsize, np.uint8).view(array.dtype), array.shape)
        )
        for stored in reversed(self._alike(array).values()):
            values = stored.values()
            if values is not None and len(stored.ref.chain) < LONGEST_CHAIN and values.ndim <= _MOST_AXES:
                # The first axis counts draws.
                for axes in ((0, *others) for others in permutations(range(1, values.ndim))):
                    if (turned := values.transpose(axes)).shape == array.shape:
                        yield Base(stored.ref, axes, turned)


def _sample(array: Array, places: Any) -> Array:
    sample = array[places].view(np.uint8)
    release(array)
    return sample


def _bytes(piece: Array) -> Array:
    return np.ascontiguousarray(bits_of(piece)).view(np.uint8)


def packed(array: Array, base: Array) -> bytes:
    """A Zstandard frame for each piece."""
    codec = pa.Codec("zstd", 1)
    differences = (_bytes(ours) ^ _bytes(theirs) for ours, theirs in in_pieces(array, base))
    return b"".join(codec.compress(one.data, asbytes=True) for one in differences)


def unpacked(blob: Array, size: int, base: Array | None) -> Array:
    """The array's `size` bytes. Raises OSError or ValueError if the blob does not hold just those."""
    data = aligned_empty((size,), np.dtype(np.uint8))
    if base is None:
        data[...] = 0
    else:
        for ours, theirs in in_pieces(data.view(base.dtype).reshape(base.shape), base):
            bits_of(ours)[...] = bits_of(theirs)
    with pa.CompressedInputStream(pa.BufferReader(blob.data), "zstd") as stream:
        for at in range(0, size, _PIECE):
            part = data[at : at + _PIECE]
            if len(difference := stream.read(len(part))) < len(part):
                raise ValueError("a packed array is too short")
            part ^= np.frombuffer(difference, np.uint8)
        if stream.read(1):
            raise ValueError("a packed array is too long")
    return data
