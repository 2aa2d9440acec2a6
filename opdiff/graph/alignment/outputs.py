"""Whether the two programs return the same in float64, and how far apart they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opdiff.cases import DTYPES, Array, Dims, dtype_of, in_pieces
from opdiff.graph import Trace, is_float
from opdiff.graph.alignment.arguments import Arguments
from opdiff.graph.alignment.layouts import layouts
from opdiff.graph.alignment.names import namesakes
from opdiff.graph.alignment.pairing import WHOLE, Pair, pair
from opdiff.graph.values import Index, agree, numbers, scale_of, similarity
from opdiff.judge.apart import norm_apart

_NOISE_MARGIN = 256


@dataclass(frozen=True)
class Outputs:
    """Outputs are given by their places among their program's."""

    pairs: list[Pair]
    """The outputs that agree. Those that are zero on both sides are left out."""
    our_rest: list[int]
    """The outputs that the other side lacks, in whole or in part."""
    their_rest: list[int]
    transposed: list[Pair]
    """The pairs of one shape that only agree in another order of axes, which no argument accounts for."""
    namesakes: dict[int, int]
    """For an output of ours, the one of theirs that has its name."""

    @property
    def misnamed(self) -> list[Pair]:
        """The pairs that agree, although one of the two has the name of another output."""
        theirs = set(self.namesakes.values())
        whole = (one for one in self.pairs if one.our_part == one.their_part == WHOLE)
        named = (one for one in whole if one.ours in self.namesakes or one.theirs in theirs)
        return [one for one in named if self.namesakes.get(one.ours) != one.theirs]

    @property
    def differ(self) -> bool:
        """Whether each side has an output that the other lacks. One side may just return more."""
        return bool(self.our_rest and self.their_rest)


def noise_of(trace: Trace) -> list[float]:
    """How large each output's rounding errors in float64 may be, going by those in its own dtype."""
    wide = trace.wide_outputs
    largest, noise = max(map(scale_of, filter(is_float, wide)), default=0.0), []
    for value, returned in zip(wide, trace.returned, strict=True):
        dtype = dtype_of(returned)
        if not dtype.is_inexact or dtype.real.bits == 64:
            noise.append(_NOISE_MARGIN * DTYPES["float64"].roundoff * largest if dtype.is_inexact else 0.0)
            continue
        gaps = (np.abs(numbers(real) - numbers(true)) for real, true in in_pieces(returned, value))
        error = max(float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps)
        noise.append(_NOISE_MARGIN * error * DTYPES["float64"].roundoff / dtype.roundoff)
    return noise


def pair_outputs(port: Trace, original: Trace, arguments: Arguments, noise: Sequence[list[float]]) -> Outputs:
    """`noise` has that of the port and of the original."""
    ours, theirs = port.wide_outputs, original.wide_outputs
    named = namesakes(port, original, arguments)
    pairing = pair(ours, theirs, noise[0], named.items())
    our_rest, their_rest = dict(pairing.our_rest), dict(pairing.their_rest)
    for our, their in _laid_out_like_arguments(port, original, arguments, our_rest, their_rest):
        del our_rest[our], their_rest[their]
    # What is mathematically zero, as a key bias's gradient is, comes out as other noise on each side.
    our_zeros, their_zeros = _zeros(ours, our_rest, noise[0]), _zeros(theirs, their_rest, noise[1])
    if sum(our_zeros.values()) != sum(their_zeros.values()):
        our_zeros = their_zeros = {}
    pairs = [
        one
        for one in pairing.pairs
        if not is_float(ours[one.ours]) or not _is_noise(ours[one.ours][one.our_part], noise[0][one.ours])
    ]
    return Outputs(
        pairs,
        [at for at in our_rest if at not in our_zeros],
        [at for at in their_rest if at not in their_zeros],
        _transposed(port, original, arguments, pairs),
        named,
    )


def _is_noise(value: Array, level: float) -> bool:
    return scale_of(value) <= level and bool(np.isfinite(value).all())


def _zeros(values: Sequence[Array], rest: dict[int, int], levels: list[float]) -> dict[int, int]:
    """The outputs in `rest` that have as many elements of mere noise as they have unpaired ones."""
    floats = {at: count for at, count in rest.items() if is_float(values[at])}
    return {
        at: count
        for at, count in floats.items()
        if np.count_nonzero(np.abs(values[at]) <= levels[at]) >= count
    }


def _transposed(port: Trace, original: Trace, arguments: Arguments, pairs: Sequence[Pair]) -> list[Pair]:
    """Arrays of one shape that only agree when transposed, as none of the arguments is."""
    turned = [one for one in arguments.pairs if not one.layout.is_plain]
    given = {port.nodes[arguments.ours[one.ours]].value[one.our_part].squeeze().shape for one in turned}
    found = []
    for one in (one for one in pairs if not one.layout.is_plain):
        ours, theirs = port.returned[one.ours].squeeze(), original.returned[one.theirs].squeeze()
        follows_argument = ours.shape in given or (ours.ndim > 2 and ours.ndim in map(len, given))
        if ours.shape == theirs.shape and not follows_argument:
            found.append(one)
    return found


def _laid_out_like_arguments(
    port: Trace, original: Trace, arguments: Arguments, our_rest: dict[int, int], their_rest: dict[int, int]
) -> list[tuple[int, int]]:
    """Gradients and updated weights are in the order of their weights, however those were shuffled."""
    ours, theirs = port.wide_outputs, original.wide_outputs
    index, found = Index(theirs), dict[int, int]()
    for shape, our_places, their_places in _shuffles(port, original, arguments):
        for our in (at for at in our_rest if ours[at].shape == shape and at not in found):
            free = (at for at in index.find(ours[our]) if at in their_rest and at not in found.values())
            same = (at for at in free if agree(ours[our].flat[our_places], theirs[at].flat[their_places]))
            if (their := next(same, None)) is not None:
                found[our] = their
    return list(found.items())


def _shuffles(port: Trace, original: Trace, arguments: Arguments) -> Iterator[tuple[Dims, Array, Array]]:
    """For each weight that the port has in another order: its shape, and each side's places."""
    weights = [original.nodes[at].value for at in arguments.their_rest]
    index = Index(weights)
    for mine in (numbers(port.nodes[at].value) for at in arguments.our_rest):
        for other in (numbers(weights[at]) for at in index.find(mine)):
            left, right = np.argsort(mine, axis=None), np.argsort(other, axis=None)
            steps = np.diff(mine.flat[left]) != 0
            is_unique = np.append(True, steps) & np.append(steps, True)
            if is_unique.any():
                yield mine.shape, left[is_unique], right[is_unique]


def likeliest_pairs(ours: Sequence[Array], theirs: Sequence[Array], outputs: Outputs) -> list[Pair]:
    """For the outputs that differ: those of one name or size, in the layout in which they are most alike."""

    def likeness(one: Pair) -> float:
        return similarity(*one.layout.views(ours[one.ours], theirs[one.theirs]))

    pairs, free = [], list(outputs.their_rest)
    for our in sorted(outputs.our_rest, key=lambda at: at not in outputs.namesakes):
        sized = [their for their in free if theirs[their].size == ours[our].size]
        sized = [their for their in sized if their == outputs.namesakes.get(our)] or sized
        options = [
            Pair(our, their, one) for their in sized for one in layouts(ours[our].shape, theirs[their].shape)
        ]
        if options:
            pairs.append(max(options, key=likeness))
            free.remove(pairs[-1].theirs)
    return pairs


def gap(pairs: Sequence[Pair], ours: Sequence[Array], theirs: Sequence[Array]) -> float | None:
    """The largest by relative norm. Infinite where only one side is finite, and None without pairs."""
    return max((norm_apart(*one.aligned(ours, theirs)) for one in pairs), default=None)
