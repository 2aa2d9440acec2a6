"""The three-way judgement of one output: subject, baseline and truth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdiff.cases import Array, DType
from opdiff.cases.dtypes import map_parts
from opdiff.judge import reach
from opdiff.judge.elements import CAUSE, CODE, PASS, Assessment, assess, nearest_to, undefined_in
from opdiff.judge.fault import Blame, Cause, Fault, Reach, Shown, scalar
from opdiff.judge.norm import hold_to, limits_by_norm
from opdiff.judge.oracle import Oracle, PointwiseOracle, WholeOracle
from opdiff.judge.question import Codes, Question
from opdiff.judge.summation import Summation, explain_sum
from opdiff.judge.truth import Rule, Truth, measured_at

SPREAD_SAMPLE = 96
WORST_SAMPLE = 24
_SIZED = (CODE[Cause.ACCURACY], CODE[Cause.RANGE], CODE[Cause.SUBNORMAL], CODE[Cause.VALUE])


@dataclass(frozen=True)
class Output:
    """One output of one side."""

    values: Array
    """Widened and flat."""
    dtype: DType
    returns_subnormals: bool = False
    """Whether a part of the output that `values` leaves out has a subnormal."""


def differing(left: Array, right: Array) -> Array:
    """Where two widened arrays hold other bits. Any NaN equals any NaN."""
    if left is right:
        return np.zeros(left.shape, bool)
    if np.iscomplexobj(left) or np.iscomplexobj(right):
        return np.asarray(differing(left.real, right.real) | differing(left.imag, right.imag))
    if left.dtype.kind != "f":
        return np.asarray(left != right)
    other = (left != right) | (np.signbit(left) != np.signbit(right))
    return np.asarray(other & ~(np.isnan(left) & np.isnan(right)))


def _is_subnormal_operand(side: Output, elements: Array, oracle: Oracle) -> Array:
    """Where a result is a subnormal operand. A kernel that compares those as zeros may still return one."""
    passed_on = side.dtype.is_subnormal(side.values)
    for part in (side.values.real, side.values.imag):
        at = np.flatnonzero(side.dtype.is_subnormal(part))
        if at.size:
            passed_on[at] &= oracle.among_operands(elements[at], np.abs(part[at]))
    return passed_on


class OutputJudge:
    """Judges on construction. `sides` holds the subject, then the baseline if there is one."""

    def __init__(
        self,
        sides: list[Output],
        truth: Truth,
        oracle: Oracle,
        mpfr: PointwiseOracle | None,
        question: Question,
    ) -> None:
        self._sides, self._oracle, self._mpfr = sides, oracle, mpfr
        self._question, self._tolerance = question, question.tolerance
        self._truth = truth
        self._undefined = np.broadcast_to(undefined_in(truth, sides[0].dtype), truth.value.shape).copy()
        self._from_mpfr: dict[int, tuple[Any, Any]] = {}
        self._on_mpfr = np.zeros(len(truth.value), bool)
        self._apart = differing(sides[0].values, sides[-1].values)
        self._agree = sides[0].dtype == sides[-1].dtype and not self._apart.any()
        first = self._examine(sides[0], None, oracle, truth)
        self._assessments = [first]
        if len(sides) == 2:
            self._assessments.append(first if self._agree else self._examine(sides[1], None, oracle, truth))
        self._limits = [
            self._held_by_norm(assessment, side, truth)
            for side, assessment in zip(sides[: 1 if self._agree else 2], self._assessments, strict=False)
        ]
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

    def errors(self, side: int) -> Array:
        """Each element's error in ULP, by MPFR where it was asked."""
        assessment, values = self._assessments[side], self._sides[side].values
        if values.all() and not assessment.code.any():
            return assessment.ulp
        errors = np.where(assessment.code == CODE[Cause.SUBNORMAL], np.nan, assessment.ulp)
        # A flush that stays within tolerance has no cause, but is no error of the kernel's either.
        lost = np.flatnonzero((values == 0) & (errors > 0.5) & (assessment.code == PASS))
        errors[lost[self._sides[side].dtype.is_subnormal(self._truth.value[lost])]] = np.nan
        return errors

    def largest_ulp(self, side: int) -> float | None:
        """Flushed results are left out, since they would hide the kernel's own error."""
        errors = self.errors(side)[self._on_mpfr] if self.sampled else self.errors(side)
        largest = float(np.fmax.reduce(errors, initial=-1))
        return largest if largest >= 0 else None

    def correctly_rounded(self) -> bool:
        subject, ulp = self._sides[0], self._assessments[0].ulp
        # A real result that passed, and is less than half a step away, is the nearest value.
        unsure = ~(ulp < 0.5) | subject.dtype.is_complex
        index = np.flatnonzero(unsure & ~self._undefined & (self._on_mpfr | (not self.sampled)))
        values, nearest = subject.values[index], self._true_values(index, rounded=True)
        wrong = differing(values, nearest)
        if self._truth.rule is not None and self._truth.rule.accumulates:
            wrong &= values != nearest
        return not wrong.any()

    def _true_values(self, index: Array, rounded: bool) -> Array:
        """MPFR's where it was asked, and NumPy's elsewhere."""
        truth = self._truth.take(index)
        dtype = self._sides[0].dtype
        if self._from_mpfr:
            pairs = [self._from_mpfr.get(at, (one, 0.0)) for at, one in zip(index, truth.value, strict=True)]
            value, offset = (np.array([pair[part] for pair in pairs]) for part in range(2))
            truth = replace(truth, value=value, offset=offset)
        if rounded or dtype.real.bits == 64 or not dtype.is_inexact:
            return nearest_to(truth, dtype)
        # The largest float64 stands for any truth beyond it.
        largest = np.finfo(np.float64).max
        return map_parts(lambda part: np.where(np.abs(part) == largest, part * np.inf, part), truth.value)

    def faults(self) -> list[Fault]:
        """Each fault's worst element is confirmed on MPFR. If it is rejected, the next ones are judged."""
        count = 1
        while True:
            groups = self._groups()
            shown = [some for cause, _, index in groups for some in (index, self._shown(cause, index))]
            doubtful = [
                index[~self._on_mpfr[index]][:count] for index in shown if not self._on_mpfr[index[0]]
            ]
            if self._mpfr is None or not doubtful:
                return [self._fault(*group) for group in groups]
            self._rejudge(np.unique(np.concatenate(doubtful)))
            count *= 4

    def _tamest(self, cause: Cause, index: Array) -> tuple[Reach, Array]:
        """With those of these elements that have it."""
        ranks = np.maximum(
            self._oracle.reach(index), reach.of_results(self._truth.value[index], self._sides[0].dtype)
        )
        if cause is Cause.ZERO_SIGN:  # Only code that tells zeros apart can see it.
            return Reach.SPECIAL, index[ranks == ranks.min()]
        return list(Reach)[ranks.min()], index[ranks == ranks.min()]

    def _shown(self, cause: Cause, index: Array) -> Array:
        return self._tamest(cause, index)[1] if self._question.shows_tamest else index

    def _rejudge(self, index: Array) -> None:
        assert self._mpfr is not None
        truth = self._mpfr.truth(index)
        self._from_mpfr.update(zip(index.tolist(), zip(truth.value, truth.offset, strict=True), strict=True))
        self._undefined[index] |= truth.undefined
        self._on_mpfr[index] = True
        for side, assessment, limits in zip(self._sides, self._assessments, self._limits, strict=False):
            again = self._examine(side, index, self._mpfr, truth)
            if limits is not None:
                hold_to(limits[index], again, side.values[index], truth, side.dtype)
            assessment.put(index, again)

    def _held_by_norm(self, assessment: Assessment, side: Output, truth: Truth) -> Array | None:
        """Fail the worst elements of each draw whose errors are too large together, and give their limits."""
        draws = self._oracle.shape[0] if isinstance(self._oracle, WholeOracle) else 1
        limits = limits_by_norm(assessment, side.values, truth, side.dtype, draws, self._tolerance)
        if limits is not None:
            hold_to(limits, assessment, side.values, truth, side.dtype)
        return limits

    def _examine(self, side: Output, index: Array | None, oracle: Oracle, truth: Truth) -> Assessment:
        """Assess, then give a failure the cause that explains it, if a well-known one does."""
        values = side.values if index is None else side.values[index]
        assessment = assess(values, truth, side.dtype, self._tolerance)
        failed = np.flatnonzero(assessment.code != PASS)
        if not failed.size:
            return assessment
        unexplained = np.ones(failed.size, bool)
        elements = failed if index is None else index[failed]
        codes, truth = assessment.code[failed], truth.take(failed)
        for cause, explains in self._explanations(side, elements, codes, oracle, truth):
            assessment.code[failed[explains & unexplained]] = CODE[cause]
            unexplained &= ~explains
            if not unexplained.any():
                break
        return assessment

    def _explanations(
        self, side: Output, elements: Array, codes: Array, oracle: Oracle, truth: Truth
    ) -> Iterator[tuple[Cause, Array]]:
        """Each well-known fault, with the failed elements that it would make right."""
        values, dtype = side.values[elements], side.dtype
        # The sign of a zero is not excused by flushing, unless an input was flushed.
        flushed = self._right_if_flushed(values, truth, dtype) & (codes != CODE[Cause.ZERO_SIGN])
        if (
            truth.rule is Rule.ROUNDED
            and flushed.any()
            and (side.returns_subnormals or dtype.is_subnormal(side.values).any())
        ):
            # This kernel does return subnormals, so one that loses the least of them has misrounded it.
            flushed &= np.abs(truth.value) >= dtype.smallest
        yield Cause.SUBNORMAL, flushed
        # A complex result that has the right value is wrong only in the sign of its other, zero part.
        passed_on = _is_subnormal_operand(Output(values, dtype), elements, oracle) & (values != truth.value)
        for cause, misread in oracle.misread(elements):
            if cause is Cause.SUBNORMAL:
                changed = differing(np.asarray(misread.value), truth.value) | misread.undefined
                yield cause, changed & self._right_if_flushed(values, misread, dtype)
                if passed_on.any():
                    yield cause, passed_on & self._right_if_flushed(dtype.flush(values), misread, dtype)
            else:
                right = assess(values, misread, dtype, self._tolerance).code == PASS
                yield cause, right & ~np.asarray(misread.undefined)

    def _right_if_flushed(self, values: Array, truth: Truth, dtype: DType) -> Array:
        if not dtype.is_inexact:
            return np.asarray(assess(values, truth, dtype, self._tolerance).code == PASS)
        # A result within tolerance of the least normal value may have been subnormal before the flush.
        slack = self._tolerance.for_bits(dtype.real.bits) if truth.rule is Rule.ELEMENTWISE else 0
        limit = dtype.smallest_normal + slack * dtype.smallest

        def flush(true: Array, got: Array, offset: Array) -> Array:
            tiny = (np.abs(true) < limit) | ((np.abs(true) == limit) & (offset * np.sign(true) < 0))
            return np.where(tiny & (got == 0), got, true)

        value = np.asarray(truth.value, np.result_type(truth.value, values))
        flushed = map_parts(flush, value, values, np.asarray(truth.offset))
        offset = np.where(flushed == truth.value, truth.offset, 0)
        lenient = replace(truth, value=flushed, offset=offset, signed_zero=False)
        return np.asarray(assess(values, lenient, dtype, self._tolerance).code == PASS)

    def _between_sides(self) -> Assessment | None:
        """The subject as judged with the baseline for its truth, under the same bound."""
        if len(self._sides) < 2 or self._agree or self._sides[0].dtype != self._sides[1].dtype:
            return None
        subject, baseline = self._sides
        sampled = self._mpfr and subject.dtype.real.bits == 64
        if not (self._question.compares_sides or self._undefined.any() or sampled):
            return None
        other = replace(self._truth, value=baseline.values, offset=0.0, undefined=False, bounds=None)
        mutual = assess(subject.values, other, subject.dtype, self._tolerance)
        self._held_by_norm(mutual, subject, other)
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
        mutual, neither = None if self._mutual is None else self._mutual.code, np.zeros_like(subject)
        if mutual is not None:
            neither = np.where(undefined_in(self._truth, self._sides[0].dtype), mutual, PASS)
        codes = self._question.counted(
            Codes(subject, baseline, neither), mutual, self._apart, self._truth.disputed
        )
        failing = np.flatnonzero((codes.subject | codes.baseline | codes.neither) != PASS)
        subject, baseline, neither = (one[failing] for one in codes)
        groups = []
        for code in sorted({*np.unique([subject, baseline, neither]).tolist()} - {PASS}):
            in_subject, in_baseline = subject == code, baseline == code
            masks = {
                Blame.SUBJECT: in_subject & ~in_baseline,
                Blame.BASELINE: in_baseline & ~in_subject,
                Blame.BOTH: in_subject & in_baseline,
                Blame.NEITHER: neither == code,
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
        # Where no answer is right, the plainest input is the best example, however far apart the sides are.
        sized = code in _SIZED and blame is not Blame.NEITHER
        size = np.nan_to_num(ulp / np.maximum(allowed, 0.5)) if sized else np.zeros(len(index))
        return np.asarray(index[np.lexsort((self._oracle.plainness(index), -size))])

    def _fault(self, cause: Cause, blame: Blame, index: Array) -> Fault:
        (tamest, tame), example = self._tamest(cause, index), self._shown(cause, index)[:1]
        worst, (own_ulp, own_allowed) = int(example[0]), self._errors(example, blame)
        ulp, allowed = self._errors(index, blame)
        sized = CODE[cause] in _SIZED and not np.isnan(ulp[0])
        largest = int(index[np.nanargmax(ulp)]) if sized else worst
        side_ulps = tuple(float(np.fmax.reduce(one.ulp[index])) for one in self._assessments)
        return Fault(
            cause,
            blame,
            elements=len(index),
            excess=float(ulp[0] / max(allowed[0], 0.5)) if sized else None,
            ulp=float(np.nanmax(ulp)) if sized else None,
            subject_value=scalar(self._sides[0].values[worst]),
            baseline_value=scalar(self._sides[1].values[worst]) if len(self._sides) == 2 else None,
            true_value=None if self._undefined[worst] else scalar(self._true_values(example, False)[0]),
            place=worst,
            slack=self._slack(cause, example, float(own_allowed[0])),
            reach=tamest,
            frequency=len(tame) / len(self._on_mpfr),
            example_ulp=float(own_ulp[0]) if sized and worst != index[0] else None,
            largest_inputs=() if largest == worst else self._oracle.locate(largest).get("inputs", ()),
            side_ulps=side_ulps if sized and side_ulps[1:] and not np.isnan(side_ulps).any() else (),
            nearest=self._nearest(example),
            **self._oracle.locate(worst),
            **self._summation(cause, blame)._asdict(),
        )

    def _nearest(self, example: Array) -> Shown:
        if self._truth.rule is not Rule.ROUNDED or self._undefined[example[0]]:
            return None
        nearest, true = (self._true_values(example, rounded) for rounded in (True, False))
        return scalar(nearest[0]) if differing(nearest, true)[0] else None

    def _slack(self, cause: Cause, index: Array, allowed: float) -> float:
        truth, dtype = self._truth.take(index), self._sides[0].dtype
        if not dtype.is_inexact:
            return 0.0
        if cause is Cause.RANGE and truth.bounds:
            true = self._true_values(index, rounded=False)[0]
            return float(min(abs(bound - true) for bound in truth.bounds))
        return allowed * float(dtype.spacing(measured_at(truth, dtype))[0])

    def _summation(self, cause: Cause, blame: Blame) -> Summation:
        has_accumulator = self._truth.rule in (Rule.SUM, Rule.PRODUCT)
        if not has_accumulator or cause is not Cause.ACCURACY or blame is Blame.NEITHER:
            return Summation()
        side = self._sides[-1 if blame is Blame.BASELINE else 0]
        return explain_sum(side.values, side.dtype, self._truth, ~self._undefined, self._oracle)
