"""The verdict on an equation that is too large to judge at once. It is the one that the whole would get."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases.dtypes import Array, dtype_of, widen
from opdiff.cases.memory import in_pieces
from opdiff.judge.case import Standard
from opdiff.judge.combine import combine
from opdiff.judge.curve import joined_curve
from opdiff.judge.distance import distance
from opdiff.judge.elements import CODE
from opdiff.judge.oracle import summary
from opdiff.judge.verdict import Fault, Verdict
from opdiff.model.slabs import Axes, Box, slabs
from opdiff.settings import Tolerance
from opdiff.work.verdict import charted

Slab = tuple[Box, Standard, Sequence[Array]]
"""A part of one output, what it is held to, and the operands that this takes."""


def computed(
    standard: Standard, shape: Sequence[int], operands: Sequence[Array], axes: Sequence[Axes]
) -> Iterator[Slab]:
    return ((box, standard, parts) for box, parts in slabs(shape, operands, axes))


def looked_up(
    answer: Array, standard_for: Callable[[Array], Standard], operands: Sequence[Array]
) -> Iterator[Slab]:
    """For an output whose right answer is at hand. Of the operands, only subnormal values then matter."""
    subnormals = [values for values in map(_subnormals, operands) if values.size]
    for box, (part,) in slabs(answer.shape, [answer], [range(answer.ndim)]):
        yield box, standard_for(part), subnormals


def _subnormals(array: Array) -> Array:
    dtype = dtype_of(array)
    return np.concatenate([piece[dtype.is_subnormal(widen(piece))] for (piece,) in in_pieces(array)])


def judge_in_slabs(
    outputs: Sequence[Iterator[Slab]],
    operands: Sequence[Array],
    results: Sequence[Sequence[Array]],
    tolerance: Tolerance,
    peers: bool,
) -> Verdict:
    parts, curves = [], []
    for output, its_slabs in enumerate(outputs):
        shape, inputs = results[0][output].shape[1:], ""
        returns_subnormals = tuple(bool(_subnormals(side[output]).size) for side in results)
        for box, standard, some in its_slabs:
            sides = [[side[output][(slice(None), *box)]] for side in results]
            informed = replace(standard, returns_subnormals=returns_subnormals)
            part = charted(informed, [one[None] for one in some], sides, tolerance, peers)
            faults = [_placed(fault, box, shape) for fault in part.faults]
            if faults and not standard.pointwise:
                inputs = inputs or "; ".join(map(summary, operands))
                faults = [replace(fault, worst_input=inputs) for fault in faults]
            where = f"output {output}, " * (len(outputs) > 1)
            faults = [replace(fault, output=output, detail=where + fault.detail) for fault in faults]
            parts.append(replace(part, faults=tuple(faults)))
            curves += [part.curves] * (output == 0 and bool(part.curves))
    whole = combine(parts)
    figures: dict[str, Any] = {**whole.figures, **distance([gap for part in parts for gap in part.gaps])}
    if "mpfr_sample" in figures:
        figures["mpfr_sample"] = sum(part.figures.get("mpfr_sample", 0) for part in parts)
    faults = sorted(whole.faults, key=lambda fault: (fault.output, CODE[fault.cause]))
    joined = tuple(map(joined_curve, zip(*curves, strict=True)))
    return replace(whole, faults=tuple(faults), figures=figures, curves=joined)


def _placed(fault: Fault, box: Box, shape: tuple[int, ...]) -> Fault:
    """With its element counted in the whole output."""
    if fault.place is None or not box:
        return fault
    inside = list(map(int, np.unravel_index(fault.place, [side.stop - side.start for side in box])))
    outside = [side.start + at for side, at in zip(box, inside, strict=True)]
    detail = fault.detail.replace(f"element {inside}", f"element {outside}")
    return replace(fault, place=int(np.ravel_multi_index(outside, shape)), detail=detail)
