"""Threefry-2x32 with 20 rounds (Salmon et al., 2011), and how JAX lays its output into arrays."""

import math

import numpy as np

from opdiff.cases import Array, Dims

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """The two output words for each counter of two words. All are uint32."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    first, second = first + schedule[0], second + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        first, second = first + schedule[group % 3], second + schedule[(group + 1) % 3] + group
    return first, second


def random_bits(key: Array, dims: Dims, width: int, partitionable: bool) -> Array:
    """What `jax.random.bits` gives for elements of `width` bits, as uint64."""
    layout = _counter_per_element if partitionable else _counter_per_word
    bits = layout(key.astype(np.uint32), math.prod(dims), width)
    return (bits.astype(np.uint64) & np.uint64(2**width - 1)).reshape(dims)


def _joined(high: Array, low: Array) -> Array:
    return (high.astype(np.uint64) << np.uint64(32)) | low


def _counter_per_element(key: Array, size: int, width: int) -> Array:
    first, second = threefry(key, np.zeros(size, np.uint32), np.arange(size, dtype=np.uint32))
    return _joined(first, second) if width == 64 else first ^ second


def _counter_per_word(key: Array, size: int, width: int) -> Array:
    """The first half of the counters is paired with the second, and an odd one out with zero."""
    count = math.ceil(size * width / 32)
    counters = np.pad(np.arange(count, dtype=np.uint32), (0, count % 2))
    words = np.concatenate(threefry(key, *np.split(counters, 2)))[:count]
    if width == 64:
        return _joined(*np.split(words, 2))
    return (words[:, None] >> np.arange(0, 32, width, dtype=np.uint32)).ravel()[:size]
