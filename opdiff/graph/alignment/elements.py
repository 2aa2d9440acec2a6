"""Finding single numbers among a trace's values, so that a value matches where it is a part of another.

In float64 nearly every computed number occurs once. So its value alone says which token, row or shard it
belongs to, however the two programs cut, pad and order their arrays.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Trace
from opdiff.graph.values import MASKED, TOLERANCE, numbers, sample, scale_of

MOST_ELEMENTS = 1 << 25
"""An index takes 12 bytes for each."""
_FLOOR = 1e-13
"""Beside an array's typical size, the error of an element that is small because its terms cancel."""
_LARGE = 1 << 13
"""A larger value shares some number with very many nodes by chance."""
_FEWEST = 3
"""So many shared numbers are no accident."""


class Overlap(NamedTuple):
    """The flat places of the numbers that a value shares with one node."""

    node: int
    ours: Array
    theirs: Array
    is_all_of_it: bool
    """Whether the value has all of that node's."""


def ordinary(value: Array) -> tuple[Array, Array]:
    """Its numbers that say something, and their flat places. Zeros, ones and masks occur anywhere."""
    flat = numbers(value).real.ravel()
    places = np.flatnonzero((flat > MASKED) & (flat < np.inf) & (flat != np.round(flat)))
    return flat[places], places


class Elements:
    def __init__(self, trace: Trace, nodes: Sequence[int]) -> None:
        """It holds as many of these nodes as fit, the first first."""
        self._trace = trace
        fitting = np.cumsum([trace.nodes[at].value.size for at in nodes]) <= MOST_ELEMENTS
        self.is_complete, nodes = bool(fitting.all()), nodes[: max(int(fitting.sum()), 1)]
        keys = [ordinary(trace.nodes[at].value)[0] for at in nodes]
        owners = np.repeat(np.array(nodes, np.int32), list(map(len, keys)))
        order = np.argsort(every := np.concatenate([np.empty(0), *keys]))
        self._keys, self._owners = every[order], owners[order]
        self._sorted = cache(self._sort)

    def _sort(self, at: int) -> tuple[Array, Array]:
        keys, places = ordinary(self._trace.nodes[at].value)
        return keys[order := np.argsort(keys)], places[order]

    def shared_with(self, value: Array, most: int = MOST_ELEMENTS) -> tuple[bool, list[int]]:
        """Whether the trace has its numbers, or `most` of them. If not, the nodes of which it has all."""
        probes, floor = ordinary(sample(value))[0], _floor(value)
        if not (found := _found(self._keys, probes, floor)[1]).any() and probes.size:
            return False, []
        keys = np.sort(ordinary(value)[0][:: value.size // most | 1])
        if found.all() and keys.size and _found(self._keys, keys, floor)[1].all():
            return True, []
        overlaps = self.overlaps(value, only_held=value.size > _LARGE)
        return False, [one.node for one in overlaps if one.is_all_of_it and one.ours.size >= _FEWEST]

    def share_of(self, value: Array) -> float:
        """The share of a sample of its numbers that the trace has."""
        probes = ordinary(sample(value))[0]
        return float(_found(self._keys, probes, _floor(value))[1].sum() / (probes.size or 1))

    def overlaps(self, value: Array, only_held: bool = False) -> Iterator[Overlap]:
        """Each node that shares numbers with it, or only those of which it holds a whole sample."""
        keys, places = ordinary(value)
        keys, places, floor, seen = keys[order := np.argsort(keys)], places[order], _floor(value), set[int]()
        is_left = np.ones(len(keys), bool)
        while owners := self._owners_of(sample(keys[is_left]), floor) - seen:
            seen |= owners
            for at in sorted(owners):
                probes = ordinary(sample(self._trace.nodes[at].value))[0] if only_held else None
                if probes is not None and not _found(keys, probes, floor)[1].all():
                    continue
                theirs, their_places = self._sorted(at)
                nearest, is_found = _found(theirs, keys, floor)
                if is_found.sum() >= min(_FEWEST, len(keys), len(theirs)):
                    is_left &= ~is_found
                    is_all = is_found.sum() >= len(theirs) / 2 and bool(_found(keys, theirs, floor)[1].all())
                    yield Overlap(at, places[is_found], their_places[nearest[is_found]], is_all)

    def _owners_of(self, probes: Array, floor: float) -> set[int]:
        margins = TOLERANCE * np.abs(probes) + floor
        ends = (np.searchsorted(self._keys, probes + sign * margins) for sign in (-1, 1))
        # A number that very many nodes have, as a tiny one may, tells nothing.
        return {
            int(one)
            for low, high in zip(*ends, strict=True)
            for one in self._owners[low : min(high, low + 32)]
        }


def _floor(value: Array) -> float:
    return _FLOOR * scale_of(sample(value))


def _found(keys: Array, wanted: Array, floor: float) -> tuple[Array, Array]:
    """For each wanted number: the place of the nearest of the sorted keys, and whether that is the same."""
    if not keys.size:
        return np.zeros(len(wanted), int), np.zeros(len(wanted), bool)
    above = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    below = np.maximum(above - 1, 0)
    nearest = np.where(np.abs(keys[above] - wanted) < np.abs(keys[below] - wanted), above, below)
    return nearest, np.abs(keys[nearest] - wanted) <= TOLERANCE * np.abs(wanted) + floor
