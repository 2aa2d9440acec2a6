"""A TPU's float64, which is the sum of two float32: 49 bits, within float32's range."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array, dtype_of
from opdiff.cases.dtypes import map_parts
from opdiff.judge.expectation import Expectation
from opdiff.judge.fault import Blame, Cause, Fault
from opdiff.judge.summation import keep_bits
from opdiff.judge.truth import PAIR_FLOOR, Rule, Truth, as_truths

FLOAT_PAIR = "float pair"
_SIDES = (Blame.SUBJECT, Blame.BASELINE)
_BITS = 49
_LEAST_WHOLE = PAIR_FLOOR * 2.0**_BITS
"""Below this, the second float32 is subnormal and may be flushed."""
_ILL_CONDITIONED = 2.0**-10


def is_64_bits(array: Array) -> bool:
    return dtype_of(array).is_inexact and dtype_of(array).real.bits == 64


def as_pair(array: Array) -> Array:
    """What the chip gets of an array."""

    def rounded(part: Array) -> Array:
        high = part.astype(np.float32).astype(np.float64)
        low = (part - high).astype(np.float32)
        held = np.where(np.isfinite(high) & (low != 0), high + low, high)
        return np.where(np.abs(held) < PAIR_FLOOR, 0 * held, held)

    with np.errstate(all="ignore"):
        return np.asarray(map_parts(rounded, array), array.dtype) if is_64_bits(array) else array


def overflows_pair(array: Array) -> bool:
    return is_64_bits(array) and bool((np.isfinite(array) & ~np.isfinite(as_pair(array))).any())


def for_pairs(expectation: Expectation) -> Expectation:
    """With the same rules, in the pair's precision and range."""
    truth = expectation.truth
    assert truth is not None

    def loosened(one: Truth, operands: Sequence[Array], nearby: Sequence[Truth]) -> Truth:
        one = expectation.completed(one)
        if one.value.dtype.kind not in "fc":
            is_open = [other.value != one.value for other in nearby[-1:]]
            return replace(one, undefined=one.undefined | np.any(is_open, axis=0))
        if DTYPES[one.dtype or expectation.dtype.name].real.bits < 64:
            return one
        assert one.rule is not None
        size = np.abs(one.value) if one.scale is None else np.fmax(np.abs(one.value), one.scale)
        tiny = [(part != 0) & (np.abs(part) < _LEAST_WHOLE) for x in operands for part in (x.real, x.imag)]
        slack = sum(np.nan_to_num(np.abs(other.value - one.value), posinf=0) for other in nearby)
        # At a pole or the end of a domain, or in sin(1e30), the operands' last bit decides the result.
        is_open = [np.isfinite(other.value) != np.isfinite(one.value) for other in nearby[-1:]]
        is_open += [np.isnan(other.value) != np.isnan(one.value) for other in nearby[-1:]]
        is_open += [*tiny, slack > _ILL_CONDITIONED * size] if expectation.pointwise else []
        return replace(
            one,
            rule=one.rule if one.rule.accumulates else Rule.ELEMENTWISE,
            pair_slack=slack,
            may_overflow=one.may_overflow | (size > DTYPES["float32"].largest),
            undefined=reduce(np.logical_or, is_open, one.undefined),
            bounds=one.bounds and _widened(*one.bounds),
            signed_zero=False,
        )

    def truths(*operands: Array) -> Any:
        # The other rules already measure an error against the operands' sizes.
        nearby = [as_truths(truth(*one)) for one in _nearby(operands)] if expectation.pointwise else []
        own = enumerate(as_truths(truth(*operands)))
        return [loosened(one, operands, [other[at] for other in nearby]) for at, one in own]

    return replace(
        expectation, truth=truths, exact=None if expectation.rule is Rule.EXACT else expectation.exact
    )


def _widened(low: float, high: float) -> tuple[float, float]:
    return low * (1 - np.sign(low) * 2.0**-_BITS), high * (1 + np.sign(high) * 2.0**-_BITS)


def _nearby(operands: Sequence[Array]) -> Iterator[list[Array]]:
    """With each operand a step up and down, and last with all of them rounded to the pair's bits."""
    floats = [at for at, one in enumerate(operands) if one.dtype.kind in "fc"]
    for at, step in product(floats, (2.0**-_BITS, -(2.0**-_BITS))):
        yield [*operands[:at], operands[at] * (1 + step), *operands[at + 1 :]]
    yield [
        map_parts(lambda part: keep_bits(part, _BITS), one) if at in floats else one
        for at, one in enumerate(operands)
    ]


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
