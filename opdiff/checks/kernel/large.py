"""The verdict on an equation that is too large to judge at once. It is the one that the whole would get."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, in_pieces, widen
from opdiff.graph.primitives.tiles import Axes, Box, tiles
from opdiff.judge import Fault, Question, Summary, Verdict
from opdiff.judge.charted import charted
from opdiff.judge.combine import combine
from opdiff.judge.curve import joined_curve
from opdiff.judge.distance import distance
from opdiff.judge.elements import CODE
from opdiff.judge.expectation import Expectation

Tile = tuple[Box, Expectation, Sequence[Array]]
"""A part of one output, what it is held to, and the operands that this takes."""


def tiles_from_operands(
    expectation: Expectation, shape: Sequence[int], operands: Sequence[Array], axes: Sequence[Axes]
) -> Iterator[Tile]:
    return ((box, expectation, parts) for box, parts in tiles(shape, operands, axes))


def tiles_from_answer(
    answer: Array, expectation_for: Callable[[Box], Expectation], operands: Sequence[Array]
) -> Iterator[Tile]:
    """The tiles of an output whose right answer is at hand. Only subnormal operands then matter."""
    subnormals = [values for values in map(_subnormals, operands) if values.size]
    for box, _ in tiles(answer.shape, [answer], [range(answer.ndim)]):
        yield box, expectation_for(box), subnormals


def _subnormals(array: Array) -> Array:
    dtype = dtype_of(array)
    return np.concatenate([piece[dtype.is_subnormal(widen(piece))] for (piece,) in in_pieces(array)])


def judge_in_tiles(
    outputs: Sequence[Iterator[Tile]],
    operands: Sequence[Array],
    results: Sequence[Sequence[Array]],
    question: Question,
) -> Verdict:
    parts, curves = [], []
    summaries: tuple[Summary, ...] = ()
    for output, its_tiles in enumerate(outputs):
        shape = results[0][output].shape[1:]
        returns_subnormals = tuple(bool(_subnormals(side[output]).size) for side in results)
        for box, expectation, some in its_tiles:
            sides = [[side[output][(slice(None), *box)]] for side in results]
            informed = replace(expectation, returns_subnormals=returns_subnormals)
            part = charted(informed, [one[None] for one in some], sides, question)
            faults = [
                replace(_placed(one, box, shape), output=output, outputs=len(outputs)) for one in part.faults
            ]
            if faults and not expectation.pointwise:
                summaries = summaries or tuple(map(Summary.of, operands))
                faults = [replace(fault, operands=summaries) for fault in faults]
            parts.append(replace(part, faults=tuple(faults)))
            if output == 0 and part.curves:
                curves.append(part.curves)
    whole = combine(parts)
    figures: dict[str, Any] = {**whole.figures, **distance([gap for part in parts for gap in part.gaps])}
    if "mpfr_sample" in figures:
        figures["mpfr_sample"] = sum(part.figures.get("mpfr_sample", 0) for part in parts)
    faults = sorted(whole.faults, key=lambda fault: (fault.output, CODE[fault.cause]))
    joined = tuple(map(joined_curve, zip(*curves, strict=True)))
    return replace(whole, faults=tuple(faults), figures=figures, curves=joined)


def _placed(fault: Fault, box: Box, shape: tuple[int, ...]) -> Fault:
    """The fault of a tile, with its element's place in the whole output."""
    if fault.place is None or not box:
        return fault
    inside = list(map(int, np.unravel_index(fault.place, [side.stop - side.start for side in box])))
    outside = [side.start + at for side, at in zip(box, inside, strict=True)]
    place = int(np.ravel_multi_index(outside, shape))
    return replace(fault, place=place, index=tuple(outside) if fault.index else ())
