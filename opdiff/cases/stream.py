"""Random numbers that are the same on every machine.

NumPy keeps the raw output of PCG64 stable, but not its distributions, and its `exp` and `log` vary
with the CPU. So everything here comes from raw bits and exactly rounded arithmetic.
"""

import hashlib
import math

import numpy as np

from opdiff.cases.case import Dims
from opdiff.cases.dtypes import Array

LN2 = 0.6931471805599453


def portable_log(values: Array | float) -> Array:
    """The logarithm of positive values to about 1e-15, with the same bits everywhere."""
    mantissa, exponent = np.frexp(values)
    low = mantissa < math.sqrt(0.5)
    mantissa, exponent = mantissa * (1.0 + low), exponent - low
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, np.zeros_like(ratio)
    for power in range(19, 0, -2):
        series *= square
        series += 1 / power
    return np.asarray(2 * ratio * series + exponent * LN2)


class Stream:
    def __init__(self, *key: object) -> None:
        digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
        self._generator = np.random.PCG64(int.from_bytes(digest[:16], "little"))

    def bits(self, dims: Dims) -> Array:
        return np.asarray(self._generator.random_raw(math.prod(dims))).reshape(dims)

    def uniform(self, dims: Dims, low: float = 0.0, high: float = 1.0) -> Array:
        return np.asarray(low + (self.bits(dims) >> np.uint64(11)) * 2.0**-53 * (high - low))

    def integers(self, dims: Dims, low: int, high: int) -> Array:
        """Integers from `low` up to, but not including, `high`."""
        return np.asarray((self.bits(dims) % np.uint64(max(high - low, 1))).astype(np.int64) + low)

    def signs(self, dims: Dims) -> Array:
        return np.asarray(2.0 * self.integers(dims, 0, 2) - 1)

    def pick(self, values: Array, dims: Dims) -> Array:
        return np.asarray(values[self.integers(dims, 0, len(values))])

    def permutation(self, length: int) -> Array:
        return np.argsort(self.bits((length,)), kind="stable")

    def binades(self, dims: Dims, low: int, high: int) -> Array:
        """Positive values whose exponents are uniform from `low` up to, but not including, `high`."""
        return np.asarray(np.ldexp(self.uniform(dims, 1.0, 2.0), self.integers(dims, low, high)))

    def normal(self, dims: Dims) -> Array:
        """Standard normal values, by Marsaglia's polar method."""
        count = math.prod(dims)
        values = np.empty(0)
        while values.size < count:
            pairs = self.uniform((2, count * 2 // 3 + 16), -1.0, 1.0)
            radius = pairs[0] * pairs[0] + pairs[1] * pairs[1]
            inside = np.flatnonzero((radius > 0) & (radius < 1))
            pairs, radius = pairs.take(inside, axis=1), radius[inside]
            scale = np.sqrt(-2 * portable_log(radius) / radius)
            values = np.concatenate([values, (pairs * scale).ravel()])
        return values[:count].reshape(dims)
