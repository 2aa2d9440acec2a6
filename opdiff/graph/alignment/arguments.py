"""The weights and inputs of the two programs, paired before anything that is computed from them."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from opdiff.cases import Array, DType, dtype_of, in_pieces
from opdiff.graph import Trace, is_float
from opdiff.graph.alignment.pairing import WHOLE, Pair, Pairing, pair
from opdiff.graph.values import is_distinctive, numbers, sample


@dataclass(frozen=True)
class Arguments:
    """Arguments are given by their nodes."""

    pairs: list[Pair]
    ours: list[int]
    theirs: list[int]
    our_rest: list[int]
    """The arguments that the other side lacks, in whole or in part."""
    their_rest: list[int]

    @property
    def whole(self) -> dict[int, Pair]:
        """The pairs of whole arguments, by the port's node."""
        return {self.ours[one.ours]: one for one in self.pairs if one.our_part == one.their_part == WHOLE}


def pair_arguments(port: Trace, original: Trace) -> Arguments:
    """An argument that the port has in another dtype gets the original's values, and the port runs again."""
    ours, theirs = port.arguments, original.arguments
    left, right = [port.nodes[at].value for at in ours], [original.nodes[at].value for at in theirs]
    pairing = pair(left, right)
    if recast := _recast(left, right, pairing):
        port.give({ours[at]: value for at, value in recast.items()})
        pairing = pair([recast.get(at, value) for at, value in enumerate(left)], right)
    our_rest, their_rest = [ours[at] for at in pairing.our_rest], [theirs[at] for at in pairing.their_rest]
    return Arguments(pairing.pairs, ours, theirs, our_rest, their_rest)


def _recast(ours: list[Array], theirs: list[Array], pairing: Pairing) -> dict[int, Array]:
    """Our unpaired arrays that equal one of theirs once both are rounded, with their values."""
    left = {dtype_of(ours[at]) for at in pairing.our_rest if is_float(ours[at])}
    right = {dtype_of(theirs[at]) for at in pairing.their_rest if is_float(theirs[at])}
    if not (left and right and len(left | right) > 1):
        return {}
    narrowest = max(left | right, key=lambda dtype: (dtype.roundoff, dtype.name))
    widest = np.dtype(np.float64 if any(dtype.bits == 64 for dtype in left | right) else np.float32)
    pairs = pair(
        _rounded(ours, pairing.our_rest, narrowest), _rounded(theirs, pairing.their_rest, narrowest)
    ).pairs
    recast = {}
    for one in pairs:
        if one.our_part == WHOLE:
            recast[one.ours] = one.aligned(ours, theirs)[1]
        else:
            recast[one.ours] = recast[one.ours] if one.ours in recast else ours[one.ours].astype(widest)
            recast[one.ours][one.our_part] = one.aligned(ours, theirs)[1]
    for at in set(pairing.our_rest) - set(recast):
        twins = (theirs[one] for one in pairing.their_rest if _round_one_array(ours[at], theirs[one]))
        if (twin := next(twins, None)) is not None:
            recast[at] = twin
    return recast


def _round_one_array(ours: Array, theirs: Array) -> bool:
    """A weight in float16 and the same in bfloat16 may differ by a rounding of each."""
    is_narrow = all(is_float(one) and one.itemsize <= 2 for one in (ours, theirs))
    if not (is_narrow and ours.dtype != theirs.dtype and ours.shape == theirs.shape):
        return False

    def are_near(mine: Array, other: Array) -> bool:
        room = dtype_of(ours).spacing(mine) + dtype_of(theirs).spacing(other)
        return bool((np.abs(mine - other) <= room / 2).all())

    pieces = (map(numbers, both) for both in in_pieces(ours, theirs))
    return are_near(sample(ours), sample(theirs)) and is_distinctive(ours) and all(starmap(are_near, pieces))


def _rounded(arrays: list[Array], wanted: Collection[int], dtype: DType) -> list[Array]:
    """The others are left empty, so that the places stay."""
    kept = {at for at in wanted if arrays[at].dtype.kind != "c" and is_distinctive(arrays[at])}
    return [one.astype(dtype.numpy) if at in kept else np.empty(0) for at, one in enumerate(arrays)]
