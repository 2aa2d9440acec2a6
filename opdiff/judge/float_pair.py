"""A TPU's float64, which is the sum of two float32: 49 bits, within float32's range."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array, dtype_of
from opdiff.cases.dtypes import map_parts
from opdiff.judge.expectation import Expectation
from opdiff.judge.fault import Blame, Cause, Fault
from opdiff.judge.truth import PAIR_FLOOR, Rule, Truth, as_truths

FLOAT_PAIR = "float pair"
_SIDES = (Blame.SUBJECT, Blame.BASELINE)
_LEAST_WHOLE = PAIR_FLOOR * 2.0**49
"""Below this, the second float32 is subnormal and may be flushed."""


def is_64_bits(array: Array) -> bool:
    return dtype_of(array).is_inexact and dtype_of(array).real.bits == 64


def as_pair(array: Array) -> Array:
    """What the chip gets of an array."""

    def rounded(part: Array) -> Array:
        high = part.astype(np.float32).astype(np.float64)
        low = (part - high).astype(np.float32)
        return np.where(np.isfinite(high) & (low != 0), high + low, high)

    with np.errstate(all="ignore"):
        return np.asarray(map_parts(rounded, array), array.dtype) if is_64_bits(array) else array


def for_pairs(expectation: Expectation) -> Expectation:
    """With the same rules, in the pair's precision and range."""
    truth = expectation.truth
    assert truth is not None

    def loosened(one: Truth, operands: Sequence[Array]) -> Truth:
        one = expectation.completed(one)
        if one.value.dtype.kind not in "fc" or DTYPES[one.dtype or expectation.dtype.name].real.bits < 64:
            return one
        assert one.rule is not None
        size = np.abs(one.value) if one.scale is None else np.fmax(np.abs(one.value), one.scale)
        tiny = [(part != 0) & (np.abs(part) < _LEAST_WHOLE) for x in operands for part in (x.real, x.imag)]
        return replace(
            one,
            rule=one.rule if one.rule.accumulates else Rule.ELEMENTWISE,
            is_float_pair=True,
            may_overflow=one.may_overflow | (size > DTYPES["float32"].largest),
            undefined=one.undefined | (np.any(tiny, axis=0) if expectation.pointwise else False),
            signed_zero=False,
        )

    def truths(*operands: Array) -> Any:
        return [loosened(one, operands) for one in as_truths(truth(*operands))]

    return replace(expectation, truth=truths)


def attribute(
    faults: Sequence[Fault], pairs: Sequence[bool], faults_as_pair: Callable[[int], Sequence[Fault]]
) -> tuple[Fault, ...]:
    """Mark the faults of the sides that compute in pairs, and add those that pairs do not explain."""
    paired = [role for role, is_paired in zip(_SIDES, pairs, strict=False) if is_paired]
    others = [role for role in _SIDES[: len(pairs)] if role not in paired]
    marked, blamed = [], set()
    for fault in faults:
        if fault.blame in others or fault.cause in (Cause.SHAPE, Cause.DTYPE):
            marked.append(fault)
            continue
        if fault.blame is Blame.BOTH and others:
            marked.append(replace(fault, blame=others[0]))
            fault = replace(fault, blame=paired[0])
        marked.append(replace(fault, reason=FLOAT_PAIR, facts={}))
        blamed |= {fault.blame} & set(paired) or set(paired)
    for role in sorted(blamed, key=_SIDES.index):
        for fault in faults_as_pair(_SIDES.index(role)):
            fault = fault.as_baseline() if role is Blame.BASELINE else fault
            marked.append(replace(fault, reason="past float pair", facts={}))
    return tuple(marked)
