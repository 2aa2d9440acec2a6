"""The ways in which two programs can hold the same array."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, combinations, permutations
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array, Dims
from opdiff.graph.values import agree, may_agree

_MOST_AXES = 6


class Layout(NamedTuple):
    """The order in which to take each side's axes, leaving out those of length 1, to get one flat order."""

    ours: Dims
    theirs: Dims

    @property
    def is_plain(self) -> bool:
        return all(list(order) == sorted(order) for order in self)

    def views(self, ours: Array, theirs: Array) -> tuple[Array, Array]:
        return ours.squeeze().transpose(self.ours), theirs.squeeze().transpose(self.theirs)

    def arranged(self, theirs: Array, shape: Dims) -> Array:
        """Their array as ours, of this shape, would hold it."""
        lengths = _squeezed(shape)
        ordered = theirs.squeeze().transpose(self.theirs).reshape([lengths[axis] for axis in self.ours])
        return ordered.transpose(np.argsort(self.ours).tolist()).reshape(shape)


def _squeezed(shape: Dims) -> Dims:
    return tuple(length for length in shape if length != 1)


def _merges_into(fine: Dims, coarse: Dims) -> bool:
    return set(accumulate(coarse, mul)) <= set(accumulate(fine, mul))


@cache
def layouts(ours: Dims, theirs: Dims) -> list[Layout]:
    """For shapes of one size: a reshape, and each order of one side's axes that merges into the other."""
    ours, theirs = _squeezed(ours), _squeezed(theirs)
    plain = Layout(tuple(range(len(ours))), tuple(range(len(theirs))))
    fine, coarse = (ours, theirs) if len(ours) > len(theirs) else (theirs, ours)
    orders = permutations(range(len(fine))) if len(fine) <= _MOST_AXES else ()
    fitting = [order for order in orders if _merges_into(tuple(fine[axis] for axis in order), coarse)]
    found = [
        plain._replace(ours=order) if fine is not theirs else plain._replace(theirs=order)
        for order in fitting
    ]
    return list(dict.fromkeys([*found, plain]))


def layout_of(ours: Array, theirs: Array, slack: float = 0.0) -> Layout | None:
    """The first in which arrays of one size agree, element by element."""
    for layout in layouts(ours.shape, theirs.shape):
        if may_agree(*layout.views(ours, theirs), slack) and agree(
            ours, layout.arranged(theirs, ours.shape), slack
        ):
            return layout
    return None


def is_transpose(ours: Array, theirs: Array) -> bool:
    """Whether they agree with the same axes, in any order."""
    options = (one.views(ours, theirs) for one in layouts(ours.shape, theirs.shape))
    return any(
        left.shape == right.shape and may_agree(left, right) and agree(left, right) for left, right in options
    )


def spread(theirs: Array, shape: Dims) -> Iterator[Array]:
    """A mask or an index, broadcast to this shape in each way that its lengths allow."""
    for axis in range(theirs.ndim):
        first = theirs.take([0], axis)
        theirs = first if (theirs == first).all() else theirs
    lengths = _squeezed(theirs.shape)
    for axes in combinations(range(len(shape)), len(lengths)):
        if tuple(shape[axis] for axis in axes) == lengths:
            yield np.broadcast_to(
                theirs.reshape([shape[at] if at in axes else 1 for at in range(len(shape))]), shape
            )


def pieces(shape: Dims, size: int) -> Iterator[tuple[Any, ...]]:
    """The index of each block of this size that a fused array, a stack or a stack of those may hold."""
    for lead in (0, 1) if len(shape) > 1 else (0,):
        rest = shape[lead:]
        for axis, length in enumerate(rest):
            width, remainder = divmod(size * length, math.prod(rest))
            if remainder or not 0 < width < length:
                continue
            for row in np.ndindex(shape[:lead]):
                for start in range(0, length - width + 1, math.gcd(width, length)):
                    yield *row, *[slice(None)] * axis, slice(start, start + width)
