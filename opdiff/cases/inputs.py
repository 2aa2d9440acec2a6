"""From an op's operands and an input family to arrays.

Every array has a leading axis of *draws*. A runner calls one compiled program once per draw, so a
family can hold more values than the shape does, without another compilation and without padding.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opdiff.cases.case import Dims
from opdiff.cases.dtypes import Array, DType
from opdiff.cases.stream import Stream

FAMILIES = ("normal", "uniform", "wide", "special", "edges", "structured", "exhaustive")


@dataclass(frozen=True)
class Slot:
    """An operand's place in its case, which is all that a source may know of the op."""

    dims: Dims
    dtype: DType
    position: int
    largest: int
    """Elements in the case's largest operand."""
    peers: int
    """Operands of this size and kind of source, this one included. Their values can be crossed."""
    rank: int
    """This operand's place among its peers."""
    seed: int

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def stream(self, purpose: str) -> Stream:
        """Random numbers of this operand alone."""
        return Stream(self.seed, purpose, self.dtype.name, self.dims, self.position)

    def shared_stream(self, purpose: str) -> Stream:
        """The same random numbers for every operand of this dtype."""
        return Stream(self.seed, purpose, self.dtype.name)


class Source(ABC):
    """Makes one operand's values. Subclasses are frozen dataclasses, so that ops share their arrays."""

    @abstractmethod
    def families(self, slot: Slot) -> tuple[str, ...]:
        """The families that mean something for this operand. `normal` is always one."""

    @abstractmethod
    def draw(self, family: str, slot: Slot) -> Array:
        """Widened values of shape (draws, *slot.dims). They are rounded to the dtype afterwards."""

    def as_for(self, family: str) -> "Source":
        """Itself without what this family ignores, so that more ops share one array."""
        return self


@dataclass(frozen=True)
class Operand:
    dims: Dims
    dtype: DType
    source: Source


def _slots(operands: Sequence[Operand], seed: int) -> list[Slot]:
    sizes = [math.prod(operand.dims) for operand in operands]
    kinds = [(size, type(operand.source)) for size, operand in zip(sizes, operands, strict=True)]
    return [
        Slot(operand.dims, operand.dtype, at, max(sizes), kinds.count(kind), kinds[:at].count(kind), seed)
        for at, (operand, kind) in enumerate(zip(operands, kinds, strict=True))
    ]


def families_of(operands: Sequence[Operand]) -> tuple[str, ...]:
    """The families that at least one operand has. With no values to vary there is only `normal`."""
    offered = {"normal"}
    slots = _slots(operands, seed=0)
    if slots and slots[0].size:
        for operand, slot in zip(operands, slots, strict=True):
            offered.update(operand.source.families(slot))
    return tuple(family for family in FAMILIES if family in offered)


def make_inputs(operands: Sequence[Operand], family: str, seed: int) -> tuple[Array, ...]:
    """One array per operand. An operand that lacks the family, or has fewer draws, repeats what it has."""
    drawn = [
        _draw(
            operand.source,
            family if slot.size and family in operand.source.families(slot) else "normal",
            slot,
        )
        for operand, slot in zip(operands, _slots(operands, seed), strict=True)
    ]
    draws = max((len(array) for array in drawn), default=1)
    return tuple(array if len(array) == draws else array[np.arange(draws) % len(array)] for array in drawn)


def _draw(source: Source, family: str, slot: Slot) -> Array:
    small_enough_to_keep = slot.largest <= 1 << 18
    return (_draw_once if small_enough_to_keep else _draw_once.__wrapped__)(
        source.as_for(family), family, slot
    )


@lru_cache(maxsize=256)
def _draw_once(source: Source, family: str, slot: Slot) -> Array:
    with np.errstate(all="ignore"):
        array = slot.dtype.narrow(source.draw(family, slot))
    array.flags.writeable = False
    return array
