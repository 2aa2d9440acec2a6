"""Why a sum or dot is off: its operands were cut or its accumulator is short, and to how many bits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge.oracle import Oracle
from opdiff.judge.truth import Rule, Truth, accumulator_of, partial_sums

CUT_OPERANDS, SHORT_ACCUMULATOR = "cut operands", "short accumulator"
NARROW_ACCUMULATOR = "narrow accumulator"
_FIT = 8
"""An explanation must leave this many times less error than there was."""
_FEWEST = 16
"""Fewer elements fit an explanation by chance."""
_ROUNDINGS = ("rounded", "truncated")


class Summation(NamedTuple):
    """The fields of a `Fault` that say this. It has no reason if no explanation was shown to fit."""

    bits_kept: float | None = None
    reason: str = ""
    facts: dict[str, Any] = {}  # noqa: RUF012


def keep_bits(values: Array, bits: int, rounding: str = "rounded") -> Array:
    mantissa, exponent = np.frexp(values)
    whole = (np.rint if rounding == "rounded" else np.trunc)(np.ldexp(mantissa, bits))
    return np.asarray(np.ldexp(whole, exponent - bits))


def explain_sum(values: Array, dtype: DType, truth: Truth, defined: Array, oracle: Oracle) -> Summation:
    """`values` and `truth` are flat."""
    usable = defined & np.isfinite(values) & np.isfinite(truth.value) & (truth.scale > 0)
    # Subnormals have fewer bits for another reason.
    usable &= (truth.scale > dtype.smallest_normal / dtype.roundoff) & np.isfinite(truth.scale)
    sums = _Sum(values, dtype, truth, usable, oracle)
    if dtype != accumulator_of(dtype):
        fits = sums.fits_own_dtype()
        return Summation(None, NARROW_ACCUMULATOR, {"dtype": dtype.name}) if fits else Summation()
    return sums.explained() if truth.rule is Rule.SUM else Summation()


class _Sum:
    def __init__(self, values: Array, dtype: DType, truth: Truth, usable: Array, oracle: Oracle) -> None:
        self._dtype, self._oracle, self._usable = dtype, oracle, usable
        self._values, self._truth = values[usable], truth.take(usable)
        self._errors = (self._values - self._truth.value) / self._truth.scale

    def explained(self) -> Summation:
        if not (np.any(self._errors) and self._oracle.can_reevaluate):
            return Summation()
        estimate = self._operand_bits()
        if len(self._values) < _FEWEST:
            return Summation(estimate)
        for bits, rounding, which in self._cuts(estimate):
            if _FIT * self._distance(self._values, self._cut(bits, rounding, which)) < _size(self._errors):
                return Summation(bits, CUT_OPERANDS, {"bits": bits, "rounding": rounding, "which": which})
        if facts := self._accumulator():
            return Summation(None, SHORT_ACCUMULATOR, facts)
        return Summation(estimate)

    def fits_own_dtype(self) -> bool:
        """Whether the errors are those of a sum or product that is carried in the narrow result's dtype."""
        values, truth = self._values, self._truth
        if not values.any() or np.max(truth.terms) <= 2:
            return False
        if np.abs(self._errors).max() > _FIT * _size(
            self._errors
        ):  # An accumulator spoils all results alike.
            return False
        # A running sum of terms of one sign stalls once they fall below its spacing.
        stalls = (truth.scale / truth.terms < self._dtype.spacing(values)) & (values * truth.value > 0)
        stalls &= (np.abs(values) < np.abs(truth.value)) & (2 * np.abs(truth.value) > truth.scale)
        if truth.rule is Rule.SUM and np.mean(stalls) > 0.5:
            return True
        if len(values) >= _FEWEST and self._is_one_factor(_FIT):
            return False
        if truth.rule is Rule.PRODUCT:  # Factors near 1 all round one way.
            return _size(self._errors) <= _size(np.asarray(truth.terms)) * self._dtype.roundoff / 2
        # Each step errs by a part of a rounding of its partial result, and independent errors add as squares.
        partial = np.maximum(np.abs(truth.value) / truth.scale, partial_sums(truth) / truth.scale)
        running = _size(partial * np.sqrt(truth.terms)) * self._dtype.roundoff
        return _size(self._errors) <= running

    def _cut(self, bits: int, rounding: str = "rounded", which: int | None = None) -> Array:
        """The true sum, of operands of which one or all keep only so many bits."""
        return self._oracle.with_operands(lambda part: keep_bits(part, bits, rounding), which)[self._usable]

    def _distance(self, left: Array, right: Array) -> float:
        return _size((left - right) / self._truth.scale)

    def _operand_bits(self) -> float | None:
        """How errors average out depends on the terms, so the yardstick is this sum with its operands cut."""
        bits = self._dtype.precision // 2
        seen, expected = _size(self._errors), self._distance(self._cut(bits), self._truth.value)
        if not (0 < seen < np.inf and 0 < expected < np.inf):
            return None
        return float(np.clip(np.rint(bits + np.log2(expected / seen)), 0, self._dtype.precision))

    def _cuts(self, estimate: float | None) -> Iterator[tuple[int, str, int | None]]:
        """Truncation errs to one side, so where terms have one sign it measures as many bits fewer."""
        if estimate is None:
            return
        near = range(max(int(estimate) - 1, 1), min(int(estimate) + 2, self._dtype.precision))
        for which in (None, *range(2 if len(self._oracle.operands) == 2 else 0)):
            yield from ((bits, "rounded", which) for bits in near)
            ratio = self._distance(self._cut(near[0], "truncated", which), self._truth.value) if near else 0
            if 0 < (ratio := ratio / _size(self._errors)) < np.inf:
                bits = near[0] + round(np.log2(ratio))
                yield from ((one, "truncated", which) for one in (bits, bits + 1, bits - 1) if one > 0)

    def _accumulator(self) -> dict[str, Any] | None:
        if self._dtype.is_complex or np.max(self._truth.terms) < 2 or self._is_one_factor(_FIT**3):
            return None
        errors, precision = self._errors, self._dtype.precision
        # A few wrong elements have another cause. With short operands, most sums may still be exact.
        if np.quantile(np.abs(errors), 0.8) * _FIT < _size(errors):
            return None
        bits = next(n for n in range(1, precision + 1) if (keep_bits(self._values, n) == self._values).all())
        is_measured = bits < precision - 1
        if not is_measured:
            # Partial sums were added up in a wider format. Only operands too short to be cut rule that out.
            bits = self._bits_of_noise()
            if bits < precision // 3 or self._distance(self._cut(bits), self._truth.value) > 0:
                return None
        elif np.any(np.abs(errors) > 2.0 ** (1 - bits) * self._truth.terms):
            return None
        # Truncation pulls toward zero or downward, where rounding has no direction.
        bias = -min(np.mean(errors * np.sign(self._truth.value)), np.mean(errors)) / _size(errors)
        is_biased = bias > max(0.2, 3 / np.sqrt(len(errors)))
        return {"bits": bits, "rounding": _ROUNDINGS[bool(is_biased)], "is_measured": is_measured}

    def _is_one_factor(self, fit: int) -> bool:
        """Whether a multiple of the truth is `fit` times nearer to the result than the truth is."""
        ours, true = self._values / self._truth.scale, self._truth.value / self._truth.scale
        return bool(
            true.any() and fit * _size(ours - true * (ours @ true) / (true @ true)) < _size(self._errors)
        )

    def _bits_of_noise(self) -> int:
        """Each addition errs by a part of a step of its partial sum, which is as large as the terms' norm."""
        norms = np.sqrt(self._oracle.with_operands(np.square)[self._usable])
        partial = np.maximum(norms, np.abs(self._truth.value)) / self._truth.scale
        return round(np.log2(_size(partial * np.sqrt(self._truth.terms / 8)) / _size(self._errors)))


def _size(errors: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(errors) ** 2)))
