"""The numbers that a JAX program's author wrote, from the rounded ones in its jaxpr.

Any number that rounds to the literal is as true to the real program as another. This picks the likeliest.
"""

import math
from collections.abc import Collection

import numpy as np

from opdiff.cases import DType

_WELL_KNOWN = (
    math.pi,
    2 * math.pi,
    math.pi / 2,
    math.pi / 4,
    math.e,
    math.log(2),
    math.log(10),
    math.log(10000),
    0.044715,
)


class Literals:
    def __init__(self, scalars: Collection[float]) -> None:
        """`scalars` are those of the other program."""
        self._given = np.abs(np.array(sorted(scalars), float))
        seeds = np.array([*self._given, *_WELL_KNOWN, *range(2, 1025), *2.0 ** np.arange(11, 17)])
        with np.errstate(all="ignore"):
            self._derived = np.concatenate(
                [seeds, 1 / seeds, seeds**0.5, seeds**-0.5, self._given**2, 1 - self._given]
            )

    def unrounded(self, value: float, dtype: DType) -> float:
        size = abs(value)
        if dtype.bits == 64 or not 0 < size < math.inf or size in self._given or size == float(f"{size:.2g}"):
            return value
        decimals = np.array([float(f"{size:.{digits}g}") for digits in range(1, 6)])
        for candidates in (self._given, decimals, self._derived):
            with np.errstate(all="ignore"):
                fitting = candidates[dtype.round(candidates) == size]
            if fitting.size:
                return math.copysign(fitting[0], value)
        return value
