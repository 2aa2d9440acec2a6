"""The verdict on one case: every output, its shape and dtype, and the figures for the report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array, DType, dtype_of, identical, widen
from opdiff.cases.memory import bits_of
from opdiff.cases.points import special_values
from opdiff.judge.distance import distance, gaps_between
from opdiff.judge.expectation import Expectation, draws_of
from opdiff.judge.fault import Blame, Cause, Fault
from opdiff.judge.float_pair import as_pair, attribute, for_pairs, is_64_bits, overflows_pair
from opdiff.judge.oracle import Operands, Oracle, PointwiseOracle, WholeOracle
from opdiff.judge.output import Output, OutputJudge, differing
from opdiff.judge.question import Question
from opdiff.judge.truth import Rule, Truth, as_outputs
from opdiff.judge.verdict import Status, Verdict

Layout = tuple[str, ...]
"""The name of each output's shape or dtype."""
Outputs = Sequence[Array]
_ULP_COLUMNS = ("subject_ulp", "baseline_ulp")
_NAN_COLUMNS = ("jax_has_nan", "torch_has_nan")


def judge(
    expectation: Expectation,
    inputs: Outputs,
    results: Sequence[Outputs],
    question: Question,
    keep_errors: bool = False,
) -> Verdict:
    """Judge the subject's outputs, and the baseline's if `results` has them. First axes count draws."""
    question = question.asked_of(len(results))
    if expectation.truth is None and not question.compares_sides:
        return Verdict.not_checked("no truth: only another JAX runner can judge this op")
    with np.errstate(all="ignore"):
        case = _CaseJudge(expectation, inputs, results, question)
        verdict = case.verdict()
    pairs = question.float_pairs[: len(results)]
    if verdict.faults and any(pairs) and expectation.truth and any(map(is_64_bits, (*inputs, *results[0]))):

        def faults_as_pair(side: int) -> Sequence[Fault]:
            if not expectation.pointwise and any(map(overflows_pair, inputs)):
                return ()
            given, alone = list(map(as_pair, inputs)), Question(question.tolerance)
            return judge(for_pairs(expectation), given, [results[side]], alone).faults

        verdict = replace(verdict, faults=attribute(verdict.faults, pairs, faults_as_pair))
    return replace(verdict, errors=case.errors()) if keep_errors else verdict


def _layout(outputs: Sequence[Any]) -> Layout:
    return tuple("x".join(map(str, np.shape(output)[1:])) or "scalar" for output in outputs)


def _blame(wrong: list[bool]) -> Blame:
    if not any(wrong):
        return Blame.NEITHER
    return Blame.BOTH if sum(wrong) == 2 else Blame.SUBJECT if wrong[0] else Blame.BASELINE


class _CaseJudge:
    def __init__(
        self, expectation: Expectation, inputs: Outputs, results: Sequence[Outputs], question: Question
    ) -> None:
        self._expectation, self._results, self._question = expectation, results, question
        self._dtypes = [dtype_of(array) for array in inputs]
        self._operands = [expectation.widened(array) for array in inputs]
        self._same_bits = len(results[0]) == len(results[-1]) and all(
            _same_bits(ours, theirs) for ours, theirs in zip(results[0], results[-1], strict=True)
        )
        self._wide = [[widen(output) for output in results[0]]]
        if len(results) == 2:
            self._wide.append(self._wide[0] if self._same_bits else [widen(one) for one in results[1]])
        self._figures: dict[str, Any] = {}
        self._judges: list[OutputJudge] = []
        self._first_output: dict[int, Callable[[], Array]] = {}
        self._pairs: list[tuple[Array, Array, DType]] = []

    def verdict(self) -> Verdict:
        observed = [self._observe(outputs) for outputs in self._wide[: 1 if self._same_bits else 2]]
        observed *= len(self._results) // len(observed)
        truths = self._truths(observed)
        layouts = [_layout(outputs) for outputs in observed]
        layout = _layout([truth.value for truth, _ in truths])
        faults = self._mismatch(Cause.SHAPE, layouts, layout)
        if self._expectation.observe:
            faults = self._raw_mismatches(faults)
        shaped = {side: outputs for side, outputs in enumerate(observed) if layouts[side] == layout}
        for at, (truth, oracle) in enumerate(truths):
            found = self._output_faults(at, shaped, truth, oracle)
            faults += [replace(one, output=at, outputs=len(truths), label=truth.label) for one in found]
        return self._conclude(faults)

    def errors(self) -> tuple[Array, ...]:
        """After `verdict`. A side whose values could not be judged has none."""
        return tuple(
            self._first_output[side]() if side in self._first_output else np.empty(0)
            for side in range(len(self._results))
        )

    def _output_faults(
        self, at: int, shaped: dict[int, Outputs], truth: Truth, oracle: Oracle
    ) -> list[Fault]:
        """A side of the wrong shape or kind has no values to judge, but must not hide the other's faults."""
        expected = self._expected_dtype(truth)
        dtypes = {
            side: expected if self._expectation.observe else dtype_of(self._results[side][at])
            for side in shaped
        }
        names = [(dtypes[side].name,) if side in dtypes else None for side in range(len(self._results))]
        faults = self._mismatch(Cause.DTYPE, names, None if truth.any_dtype else (expected.name,))
        if truth.rule in (Rule.ELEMENTWISE, Rule.COMPOSITE) and not truth.any_dtype:
            # A result in a wider dtype has that fault, and owes no more digits than were asked for.
            dtypes = {
                side: expected if one.kind is expected.kind and one.bits > expected.bits else one
                for side, one in dtypes.items()
            }
        sides = {
            side: Output(
                widen(shaped[side][at]).reshape(-1), dtype, self._expectation.returns_subnormals[side]
            )
            for side, dtype in dtypes.items()
            if _can_hold(dtype, truth, expected)
        }
        if len(sides) < (2 if self._question.compares_sides else 1):
            return faults
        question = self._question.among(sides)
        if all(question.in_torch):
            truth = replace(truth, undefined=truth.undefined | truth.disputed)
        output = self._judge_output(list(sides.values()), truth.flat(), oracle, question)
        faults += output.faults() if 0 in sides else map(Fault.as_baseline, output.faults())
        self._judges.append(output)
        for place, side in enumerate(sides):
            if at == 0:
                self._first_output[side] = partial(output.errors, place)
            if (error := output.largest_ulp(place)) is not None and self._expectation.truth is not None:
                column = _ULP_COLUMNS[side]
                self._figures[column] = max(error, self._figures.get(column, 0.0))
        if len(sides) == len(self._results):
            other = sides[1].values if len(sides) == 2 else np.reshape(truth.value, -1)
            other = other if sides[0].dtype.is_inexact or len(sides) == 2 else sides[0].dtype.round(other)
            self._pairs.append((sides[0].values, other, sides[0].dtype))
        return faults

    def _mismatch(self, cause: Cause, seen: Sequence[Layout | None], expected: Layout | None) -> list[Fault]:
        """The fault of sides that differ in shape or dtype from the truth or from each other."""
        wrong = [None not in (layout, expected) and layout != expected for layout in seen]
        if not self._question.counts_layout(apart=len(set(seen) - {None}) > 1, wrong=any(wrong)):
            return []
        baseline = seen[1] if len(seen) == 2 else None
        return [
            Fault(cause, _blame(wrong), subject_value=seen[0], baseline_value=baseline, true_value=expected)
        ]

    def _raw_mismatches(self, observed: list[Fault]) -> list[Fault]:
        """For an op judged through `observe`, raw shapes and dtypes are only compared between the sides."""
        dtypes = [tuple(output.dtype.name for output in outputs) for outputs in self._results]
        shapes = self._mismatch(Cause.SHAPE, [_layout(outputs) for outputs in self._results], None)
        if shapes and observed:
            return [replace(shapes[0], blame=observed[0].blame)]
        return shapes or observed + self._mismatch(Cause.DTYPE, dtypes, None)

    def _observe(self, outputs: Outputs) -> Outputs:
        if self._expectation.observe is None:
            return outputs
        wide = [self._expectation.widened(output) for output in outputs]
        try:
            per_draw = [
                as_outputs(self._expectation.observe([one[draw, ...] for one in wide], *operands))
                for draw, operands in enumerate(draws_of(self._operands))
            ]
        except (ValueError, IndexError):
            # Where the sides differ in shape, the one that cannot be observed has the wrong one.
            if _layout(self._results[0]) == _layout(self._results[-1]):
                raise
            return []
        return [np.stack(column) for column in zip(*per_draw, strict=True)]

    def _truths(self, observed: list[Outputs]) -> list[tuple[Truth, Oracle]]:
        if self._expectation.truth is not None:
            return self._expectation.truths(self._operands, self._dtypes)
        # The baseline stands in, so every difference lands on the subject until `_conclude`.
        truths = [self._expectation.completed(Truth(output, any_dtype=True)) for output in observed[1]]
        return [
            (truth, WholeOracle(self._operands, self._dtypes, truth.value.shape, None)) for truth in truths
        ]

    def _expected_dtype(self, truth: Truth) -> DType:
        given = self._expectation.dtype
        if truth.dtype:
            return DTYPES[truth.dtype]
        integer = given if given.is_integer else DTYPES["int32"]
        return {"b": DTYPES["bool"], "f": given.real, "c": given.complex}.get(truth.value.dtype.kind, integer)

    def _judge_output(
        self, sides: list[Output], truth: Truth, oracle: Oracle, question: Question
    ) -> OutputJudge:
        exact, dtype = self._expectation.exact, sides[0].dtype
        if all(side.dtype.is_inexact for side in sides):
            # The truth of a float may be given in integers, and that of a complex number in reals.
            truth = replace(
                truth, value=np.asarray(truth.value, np.result_type(truth.value, sides[0].values))
            )
        mpfr = None
        if (
            exact
            and isinstance(oracle, PointwiseOracle)
            and dtype.is_inexact
            and truth.rule is not Rule.EXACT
        ):
            mpfr = oracle.on_mpfr(exact, dtype)
        output = OutputJudge(sides, truth, oracle, mpfr, question)
        if mpfr and dtype.real.bits == 64 and len(truth.value):
            output.sample_on_mpfr(self._on_edges(oracle.operands))
        return output

    def _on_edges(self, operands: Operands) -> Array:
        """One element for each different combination of operands that are all edges or special values."""
        parts = [
            part(one)
            for one in operands
            for part in ((np.real, np.imag) if np.iscomplexobj(one) else (np.real,))
        ]
        edges = np.array([*self._expectation.edges, *special_values(DTYPES["float64"])])
        index = np.flatnonzero(np.all([np.isin(part, edges) | np.isnan(part) for part in parts], axis=0))
        bits = np.stack([np.asarray(part[index], np.float64).view(np.uint64) for part in parts])
        return np.asarray(index[np.unique(bits, axis=1, return_index=True)[1]])

    def _conclude(self, faults: list[Fault]) -> Verdict:
        if self._expectation.observe and len({_layout(outputs) for outputs in self._wide}) < len(self._wide):
            # Two residuals near zero are far apart in ULP, however close the outputs are.
            triples = zip(*self._wide, self._results[0], strict=True)
            self._pairs = [
                (ours.reshape(-1), theirs.reshape(-1), dtype_of(raw)) for ours, theirs, raw in triples
            ]
        gaps = list(gaps_between(self._pairs))
        figures = {**distance(gaps), **self._figures, "all_close": not faults}
        for column, outputs in zip(_NAN_COLUMNS, self._wide, strict=False):
            figures[column] = any(np.isnan(output).any() for output in outputs)
        if any(one.sampled for one in self._judges):
            figures["mpfr_sample"] = sum(one.elements_on_mpfr for one in self._judges)
        if self._expectation.truth is None:
            faults = [replace(fault, blame=Blame.UNKNOWN, true_value=None) for fault in faults]
        if faults:
            return Verdict(Status.DIFF, tuple(faults), figures, gaps=gaps)
        alone = len(self._results) == 1
        exact = all(one.correctly_rounded() for one in self._judges) if alone else self._same_bits
        return Verdict(Status.EXACT if exact else Status.CLOSE, (), figures, gaps=gaps)


def _can_hold(dtype: DType, truth: Truth, expected: DType) -> bool:
    """Whether values of `dtype` can be compared with the truth at all."""
    if truth.any_dtype:
        return dtype.is_complex or not np.iscomplexobj(truth.value)
    return dtype.kind is expected.kind


def _same_bits(left: Array, right: Array) -> bool:
    """Any NaN equals any NaN."""
    if left is right:
        return True
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    if identical(left, right):
        return True
    apart = np.flatnonzero(bits_of(left) != bits_of(right))
    # One unequal pair of numbers settles it, and the first is nearly always one.
    return not any(
        differing(widen(left.flat[some]), widen(right.flat[some])).any() for some in (apart[:1], apart)
    )
