"""The three-way judgement of one output: subject, baseline and truth."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdiff.cases.dtypes import Array, DType, map_parts
from opdiff.judge.elements import CAUSE, CODE, PASS, Assessment, assess, undefined_in
from opdiff.judge.oracle import Oracle, show
from opdiff.judge.truth import Rule, Truth
from opdiff.judge.verdict import Blame, Cause, Fault
from opdiff.settings import Tolerance

SPREAD_SAMPLE = 96
WORST_SAMPLE = 24
_SIZED = (CODE[Cause.ACCURACY], CODE[Cause.RANGE], CODE[Cause.SUBNORMAL], CODE[Cause.VALUE])


@dataclass(frozen=True)
class Side:
    values: Array
    """Widened and flat."""
    dtype: DType


def differing(left: Array, right: Array) -> Array:
    """Where two widened arrays hold other bits. Any NaN equals any NaN."""
    if np.iscomplexobj(left) or np.iscomplexobj(right):
        return np.asarray(differing(left.real, right.real) | differing(left.imag, right.imag))
    if left.dtype.kind != "f":
        return np.asarray(left != right)
    other = (left != right) | (np.signbit(left) != np.signbit(right))
    return np.asarray(other & ~(np.isnan(left) & np.isnan(right)))


def _past_float64(value: Array, offset: Array) -> Array:
    """MPFR's truth is clipped to the largest float64 for measuring, but is shown as the overflow it is."""
    clipped = (np.abs(value) == np.finfo(np.float64).max) & (np.abs(offset) >= 0.5)
    return np.where(clipped, np.copysign(np.inf, value), value)


class OutputJudge:
    """Judges on construction. `sides` holds the subject, then the baseline if there is one.

    With `peers`, both are JAX runners, and only what differs between them counts.
    """

    def __init__(
        self,
        sides: list[Side],
        truth: Truth,
        oracle: Oracle,
        mpfr: Oracle | None,
        peers: bool,
        tolerance: Tolerance,
    ) -> None:
        self._sides, self._oracle, self._mpfr = sides, oracle, mpfr
        self._peers, self._tolerance = peers, tolerance
        self._truth = truth
        self._true_values = truth.value if mpfr is None else truth.value.copy()
        self._on_mpfr = np.zeros(len(truth.value), bool)
        self._apart = differing(sides[0].values, sides[-1].values)
        self._agree = sides[0].dtype == sides[-1].dtype and not self._apart.any()
        first = self._examine(sides[0], None, oracle, truth)
        self._assessments = [first]
        if len(sides) == 2:
            self._assessments.append(first if self._agree else self._examine(sides[1], None, oracle, truth))
        self._mutual = self._between_sides()
        self.sampled = False

    def sample_on_mpfr(self, edges: Array) -> None:
        """For 64-bit results, which float64 can only screen: `edges`, an even spread, and the worst."""
        count = len(self._on_mpfr)
        scores = [np.where(one.code == CODE[Cause.SUBNORMAL], 0, one.ulp) for one in self._assessments]
        scores += [] if self._mutual is None else [np.where(self._flushed(), 0, self._mutual.ulp)]
        worst = [np.argsort(-np.nan_to_num(score), kind="stable")[:WORST_SAMPLE] for score in scores]
        spread = np.linspace(0, count - 1, min(count, SPREAD_SAMPLE)).astype(int)
        self._rejudge(np.unique(np.concatenate([edges, spread, *worst])))
        self.sampled = True

    def _flushed(self) -> Array:
        return np.asarray(np.any([one.code == CODE[Cause.SUBNORMAL] for one in self._assessments], axis=0))

    @property
    def elements_on_mpfr(self) -> int:
        return int(self._on_mpfr.sum())

    def largest_ulp(self, side: int) -> float | None:
        """Flushed results are left out, since they would hide the kernel's own error."""
        assessment = self._assessments[side]
        counted = (assessment.code != CODE[Cause.SUBNORMAL]) & ~np.isnan(assessment.ulp)
        counted &= self._on_mpfr if self.sampled else True
        return float(assessment.ulp[counted].max()) if counted.any() else None

    def correctly_rounded(self) -> bool:
        subject = self._sides[0]
        wrong = differing(subject.values, subject.dtype.round(self._true_values))
        if self._truth.rule is not None and self._truth.rule.accumulates:
            wrong &= subject.values != self._true_values
        judged = ~np.broadcast_to(undefined_in(self._truth, subject.dtype), wrong.shape)
        return not (wrong & judged & (self._on_mpfr if self.sampled else True)).any()

    def faults(self) -> list[Fault]:
        """Each fault's worst element is confirmed on MPFR. If it is rejected, the next ones are judged."""
        reach = 1
        while True:
            groups = self._groups()
            doubtful = [
                index[~self._on_mpfr[index]][:reach] for _, _, index in groups if not self._on_mpfr[index[0]]
            ]
            if self._mpfr is None or not doubtful:
                return [self._fault(*group) for group in groups]
            self._rejudge(np.unique(np.concatenate(doubtful)))
            reach *= 4

    def _rejudge(self, index: Array) -> None:
        assert self._mpfr is not None
        truth = self._mpfr.truth(index)
        self._true_values[index] = map_parts(_past_float64, truth.value, truth.offset)
        self._on_mpfr[index] = True
        for side, assessment in zip(self._sides[: 1 if self._agree else 2], self._assessments, strict=False):
            assessment.put(index, self._examine(side, index, self._mpfr, truth))

    def _examine(self, side: Side, index: Array | None, oracle: Oracle, truth: Truth) -> Assessment:
        """Assess, then give a failure the cause that explains it, if a well-known one does."""
        values = side.values if index is None else side.values[index]
        assessment = assess(values, truth, side.dtype, self._tolerance)
        failed = np.flatnonzero(assessment.code)
        if not failed.size:
            return assessment
        values, unexplained = values[failed], np.ones(failed.size, bool)
        # The sign of a zero is not excused by flushing, unless an input was flushed.
        flushed_output = self._right_if_flushed(values, truth.take(failed), side.dtype, inputs_too=False)
        explanations = [
            (Cause.SUBNORMAL, flushed_output & (assessment.code[failed] != CODE[Cause.ZERO_SIGN]))
        ]
        for cause, misread in oracle.misread(failed if index is None else index[failed]):
            if cause is Cause.SUBNORMAL:
                right = self._right_if_flushed(values, misread, side.dtype, inputs_too=True)
                changed = differing(np.asarray(misread.value), truth.value[failed]) | misread.undefined
                explanations.append((cause, right & changed))
            else:
                right = (
                    assess(values, replace(misread, undefined=False), side.dtype, self._tolerance).code
                    == PASS
                )
                explanations.append((cause, right & ~np.asarray(misread.undefined)))
        for cause, explains in explanations:
            assessment.code[failed[explains & unexplained]] = CODE[cause]
            unexplained &= ~explains
        return assessment

    def _right_if_flushed(self, values: Array, truth: Truth, dtype: DType, inputs_too: bool) -> Array:
        if not dtype.is_inexact:
            return np.asarray(assess(values, truth, dtype, self._tolerance).code == PASS)
        if inputs_too and truth.rule is Rule.EXACT:
            # A selection that compares subnormals as zeros may still pass one of them on.
            values = dtype.flush(values)
        # A result within tolerance of the least normal value may have been subnormal before the flush.
        slack = self._tolerance.for_bits(dtype.real.bits) if truth.rule is Rule.ELEMENTWISE else 0
        limit = dtype.smallest_normal + slack * dtype.smallest
        flushed = map_parts(
            lambda true, got: np.where((np.abs(true) < limit) & (got == 0), got, true),
            np.asarray(truth.value, np.result_type(truth.value, values)),
            values,
        )
        offset = np.where(flushed == truth.value, truth.offset, 0)
        lenient = replace(truth, value=flushed, offset=offset, signed_zero=False)
        return np.asarray(assess(values, lenient, dtype, self._tolerance).code == PASS)

    def _between_sides(self) -> Assessment | None:
        """The subject as judged with the baseline for its truth, under the same bound."""
        if len(self._sides) < 2 or self._agree or self._sides[0].dtype != self._sides[1].dtype:
            return None
        subject, baseline = self._sides
        undefined = np.any(undefined_in(self._truth, subject.dtype))
        if not (self._peers or undefined or self._mpfr is not None):
            return None
        other = replace(self._truth, value=baseline.values, undefined=False, bounds=None)
        mutual = assess(subject.values, other, subject.dtype, self._tolerance)
        if subject.dtype.is_inexact:
            # Overflow is excused against the truth, but between two results it is a difference.
            lone_nan = np.isnan(subject.values) != np.isnan(baseline.values)
            mutual.code[lone_nan & (mutual.code == PASS) & (not subject.dtype.is_complex)] = CODE[Cause.NAN]
        mutual.code[~self._apart] = PASS
        return mutual

    def _groups(self) -> list[tuple[Cause, Blame, Array]]:
        """The failing elements of each cause and blame, worst first."""
        subject = self._assessments[0].code
        baseline = self._assessments[1].code if len(self._sides) == 2 else np.zeros_like(subject)
        open_codes = np.zeros_like(subject)
        if self._mutual is not None:
            open_codes = np.where(undefined_in(self._truth, self._sides[0].dtype), self._mutual.code, PASS)
        if self._peers:
            out_of_range = CODE[Cause.RANGE]
            changed = (subject == out_of_range) != (baseline == out_of_range)
            changed |= False if self._mutual is None else self._mutual.code != PASS
            subject, baseline = np.where(changed, subject, PASS), np.where(changed, baseline, PASS)
        elif np.any(self._truth.disputed):
            open_codes = np.where(
                self._truth.disputed & self._apart & (baseline != PASS), baseline, open_codes
            )
            baseline = np.where(self._truth.disputed, PASS, baseline)

        failing = np.flatnonzero(subject | baseline | open_codes)
        subject, baseline, open_codes = subject[failing], baseline[failing], open_codes[failing]
        groups = []
        for code in sorted({*np.unique([subject, baseline, open_codes]).tolist()} - {PASS}):
            in_subject, in_baseline = subject == code, baseline == code
            masks = {
                Blame.SUBJECT: in_subject & ~in_baseline,
                Blame.BASELINE: in_baseline & ~in_subject,
                Blame.BOTH: in_subject & in_baseline,
                Blame.NEITHER: open_codes == code,
            }
            for blame, mask in masks.items():
                if mask.any():
                    groups.append((CAUSE[code], blame, self._worst_first(failing[mask], code, blame)))
        return groups

    def _errors(self, index: Array, blame: Blame) -> tuple[Array, Array]:
        """The blamed side's error in ULP, and what it was allowed."""
        if blame is Blame.NEITHER:
            blamed = [self._mutual or self._assessments[-1]]
        else:
            blamed = (
                self._assessments[1:]
                if blame is Blame.BASELINE
                else self._assessments[: 1 + (blame is Blame.BOTH)]
            )
        return np.fmax.reduce([one.ulp[index] for one in blamed]), blamed[0].allowed[index]

    def _worst_first(self, index: Array, code: int, blame: Blame) -> Array:
        ulp, allowed = self._errors(index, blame)
        size = np.nan_to_num(ulp / np.maximum(allowed, 0.5)) if code in _SIZED else np.zeros(len(index))
        return np.asarray(index[np.lexsort((self._oracle.plainness(index), -size))])

    def _fault(self, cause: Cause, blame: Blame, index: Array) -> Fault:
        worst = int(index[0])
        ulp, allowed = self._errors(index, blame)
        sized = CODE[cause] in _SIZED and not np.isnan(ulp[0])
        worst_input, detail = self._oracle.describe(worst)
        undefined = np.broadcast_to(undefined_in(self._truth, self._sides[0].dtype), self._on_mpfr.shape)[
            worst
        ]
        true_value: Any = self._true_values[worst]
        if not self._sides[0].dtype.is_inexact:
            true_value = self._sides[0].dtype.round(true_value)
        return Fault(
            cause,
            blame,
            elements=len(index),
            excess=float(ulp[0] / max(allowed[0], 0.5)) if sized else None,
            ulp=float(np.nanmax(ulp)) if sized else None,
            bits_kept=self._bits_kept(blame) if cause is Cause.ACCURACY else None,
            worst_input=worst_input,
            subject_value=show(self._sides[0].values[worst]),
            baseline_value=show(self._sides[1].values[worst]) if len(self._sides) == 2 else "",
            true_value="" if undefined else show(true_value),
            detail=detail,
        )

    def _bits_kept(self, blame: Blame) -> float | None:
        """The operand precision that would give a sum these errors: each term errs by about 2^-bits."""
        if self._truth.rule is not Rule.SUM or blame is Blame.NEITHER:
            return None
        values = self._sides[blame is Blame.BASELINE].values
        relative = np.abs(values - self._truth.value) / self._truth.scale
        relative = relative[np.isfinite(relative) & (relative > 0)]
        if not relative.size:
            return None
        # Terms of one size average their errors out by sqrt(n), and one dominant term does not.
        averaged = np.sqrt(np.mean(relative**2) * np.mean(self._truth.terms))
        return float(np.clip(np.round(-np.log2(min(averaged, 2 * relative.max()))), 0, None))
