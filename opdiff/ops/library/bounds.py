"""A truth's bound from its conditioning, which is measured by moving its operands by one rounding."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.truth import as_truths
from opdiff.ops.record import Function

_PROBES = 6
_FLUSHED = 2.0**-126
"""A formula may lose a term or a result of this size, since XLA flushes float32's subnormals."""
PAIRWISE_TERMS = 256
"""A sum of millions may lose what any order of this many terms can, far more than a pairwise one."""


class Bound(Enum):
    EXACT = auto()
    """It only moves, picks or counts."""
    BY_ELEMENT = auto()
    """Each result may be as far off as it moves when each operand moves by its own last bits."""
    BY_NORM = auto()
    """The same for the largest result and the largest operand, as for FFTs and factorisations."""


def conditioned(
    function: Function, operands: Sequence[Array], bound: Bound, dtype: DType, terms: int
) -> list[Truth]:
    """A truth that has a scale or a rule of its own keeps it, and so does one that is no float."""
    truths = as_truths(function(*operands))
    moves: list[Any] = [0.0] * len(truths)
    random = np.random.default_rng(0)
    for _ in range(_PROBES if any(_needs_scale(one, bound) for one in truths) else 0):
        others = as_truths(function(*(_moved(one, bound, dtype, random) for one in operands)))
        for at, (truth, other) in enumerate(zip(truths, others, strict=True)):
            if _needs_scale(truth, bound):
                moves[at] = np.maximum(moves[at], magnitudes(other.value - truth.value) / dtype.roundoff)
    floor = _FLUSHED / dtype.roundoff / 4 if dtype.is_inexact else 0.0
    return [_bounded(truth, move, bound, terms, floor) for truth, move in zip(truths, moves, strict=True)]


def pairwise(answer: Any) -> list[Truth]:
    """For sums of terms of one sign, which need no conditioning."""
    return [
        _bounded(one, magnitudes(one.value), Bound.BY_ELEMENT, PAIRWISE_TERMS) for one in as_truths(answer)
    ]


def _needs_scale(truth: Truth, bound: Bound) -> bool:
    is_open = truth.rule is None and truth.scale is None
    return is_open and bound is not Bound.EXACT and np.asarray(truth.value).dtype.kind in "fc"


def _moved(operand: Array, bound: Bound, dtype: DType, random: Any) -> Array:
    if operand.dtype.kind not in "fc":
        return operand
    sizes = magnitudes(operand)
    sizes = sizes.max(initial=0) if bound is Bound.BY_NORM else sizes
    return np.asarray(
        operand
        + dtype.roundoff
        * sizes
        * random.uniform(0.5, 1, operand.shape)
        * random.choice([-1, 1], operand.shape)
    )


def _bounded(truth: Truth, move: Any, bound: Bound, terms: int, floor: float = 0.0) -> Truth:
    if not _needs_scale(truth, bound):
        return truth if truth.rule or truth.scale is not None else replace(truth, rule=Rule.EXACT)
    scale = np.maximum(magnitudes(truth.value) + move, floor)
    scale = np.max(scale, initial=0) if bound is Bound.BY_NORM else scale
    return replace(truth, scale=scale, terms=terms, rule=Rule.COMPOSITE)
