"""Operands that only dots and convolutions have."""

from dataclasses import dataclass, replace

import numpy as np

from opdiff.cases.aggregates import Terms
from opdiff.cases.dtypes import DTYPES, Array
from opdiff.cases.inputs import Slot, Source

PAIRED_TERMS = Terms(degree=2)


@dataclass(frozen=True)
class WithinRange(Source):
    """Terms that use all bits of their dtype, but stay in the range of a narrower one."""

    dtype_name: str

    def families(self, slot: Slot) -> tuple[str, ...]:
        return PAIRED_TERMS.families(slot)

    def draw(self, family: str, slot: Slot) -> Array:
        return PAIRED_TERMS.draw(family, replace(slot, dtype=DTYPES[self.dtype_name]))


@dataclass(frozen=True)
class GroupSizes(Source):
    """Sizes that add up to `total`. In `structured`, all groups but one are empty."""

    total: int

    def families(self, slot: Slot) -> tuple[str, ...]:
        return ("normal", "structured")

    def draw(self, family: str, slot: Slot) -> Array:
        (groups,) = slot.dims
        cuts = np.sort(slot.stream(family).integers((1, groups - 1), 0, self.total + 1))
        sizes = np.diff(cuts, prepend=0, append=self.total)
        if family == "structured":
            return np.concatenate([sizes, self.total * np.eye(groups, dtype=int)[[0, -1]]])
        return sizes


@dataclass(frozen=True)
class BlockScales(Source):
    """Powers of two near 1, so that scaling is exact."""

    def families(self, slot: Slot) -> tuple[str, ...]:
        return ("normal",)

    def draw(self, family: str, slot: Slot) -> Array:
        return np.asarray(np.ldexp(1.0, slot.stream(family).integers((1, *slot.dims), -3, 4)))
