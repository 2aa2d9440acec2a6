"""The verdict on one case: every output, its shape and dtype, and the figures for the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType, dtype_of, widen
from opdiff.cases.memory import bits_of, identical
from opdiff.cases.points import special_values
from opdiff.judge.distance import distance, gaps_between
from opdiff.judge.oracle import Operands, Oracle, PointwiseOracle, WholeOracle
from opdiff.judge.output import OutputJudge, Side, differing
from opdiff.judge.truth import Rule, Truth, as_truths, magnitudes, stack
from opdiff.judge.verdict import Blame, Cause, Fault, Status, Verdict
from opdiff.settings import Tolerance

Outputs = Sequence[Array]
_ULP_COLUMNS = ("subject_ulp", "baseline_ulp")
_NAN_COLUMNS = ("jax_has_nan", "torch_has_nan")


@dataclass(frozen=True)
class Standard:
    """What a case is held to. The functions take one draw of widened operands."""

    dtype: DType
    rule: Rule
    truth: Callable[..., Any] | None
    pointwise: bool = False
    exact: Callable[..., Any] | None = None
    observe: Callable[..., Any] | None = None
    edges: tuple[float, ...] = ()
    returns_subnormals: tuple[bool, ...] = (False, False)
    """By side, when a part of an output is judged: whether the whole has one."""


def judge(
    standard: Standard,
    inputs: Outputs,
    results: Sequence[Outputs],
    tolerance: Tolerance,
    peers: bool = False,
    keep_errors: bool = False,
) -> Verdict:
    """Judge the subject's outputs, and the baseline's if `results` has a second entry.

    All arrays have the leading axis of draws. `peers` says that the baseline is JAX too.
    """
    if standard.truth is None and not (peers and len(results) == 2):
        return Verdict(Status.UNSUPPORTED, note="no truth: only another JAX runner can judge this op")
    with np.errstate(all="ignore"):
        case = _CaseJudge(standard, inputs, results, tolerance, peers and len(results) == 2)
        verdict = case.verdict()
    errors = case.errors() if keep_errors else ()
    vars(case).clear()  # Its oracles refer back to it, so its arrays would wait for the garbage collector.
    return replace(verdict, errors=errors)


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _layout(outputs: Sequence[Any]) -> str:
    return "; ".join("x".join(map(str, np.shape(output)[1:])) or "scalar" for output in outputs)


def _blame(wrong: list[bool]) -> Blame:
    if not any(wrong):
        return Blame.NEITHER
    return Blame.BOTH if sum(wrong) == 2 else Blame.SUBJECT if wrong[0] else Blame.BASELINE


def _as_baseline(fault: Fault) -> Fault:
    """The fault of a baseline that had to be judged without the subject."""
    return replace(fault, blame=Blame.BASELINE, subject_value="", baseline_value=fault.subject_value)


class _CaseJudge:
    def __init__(
        self,
        standard: Standard,
        inputs: Outputs,
        results: Sequence[Outputs],
        tolerance: Tolerance,
        peers: bool,
    ) -> None:
        self._standard, self._results, self._tolerance, self._peers = standard, results, tolerance, peers
        self._dtypes = [dtype_of(array) for array in inputs]
        self._operands = [self._widen(array) for array in inputs]
        self._draws = len(inputs[0]) if inputs else 1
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

    def _widen(self, array: Array) -> Array:
        """Sums of 64-bit values need more than float64, and take MPFR or the platform's long double."""
        wide, standard = widen(array), self._standard
        if standard.rule.accumulates and standard.dtype.real.bits == 64 and not standard.exact:
            return wide.astype(np.result_type(wide, np.longdouble)) if wide.dtype.kind in "fc" else wide
        return wide

    def verdict(self) -> Verdict:
        observed = [self._observe(outputs) for outputs in self._wide[: 1 if self._same_bits else 2]]
        observed *= len(self._results) // len(observed)
        truths, oracles = self._truths(observed)
        layouts = [_layout(outputs) for outputs in observed]
        layout = _layout([truth.value for truth in truths])
        faults = self._mismatch(Cause.SHAPE, layouts, layout)
        if self._standard.observe:
            faults = self._raw_mismatches(faults)
        shaped = {side: outputs for side, outputs in enumerate(observed) if layouts[side] == layout}
        for at, (truth, oracle) in enumerate(zip(truths, oracles, strict=True)):
            found = self._output_faults(at, shaped, truth, oracle)
            where = truth.label or (f"output {at}" if len(truths) > 1 else "")
            faults += [
                replace(one, output=at, detail=", ".join(filter(None, [where, one.detail]))) for one in found
            ]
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
            side: expected if self._standard.observe else dtype_of(self._results[side][at]) for side in shaped
        }
        names = [dtypes[side].name if side in dtypes else None for side in range(len(self._results))]
        faults = self._mismatch(Cause.DTYPE, names, None if truth.any_dtype else expected.name)
        sides = {
            side: Side(widen(shaped[side][at]).reshape(-1), dtype, self._standard.returns_subnormals[side])
            for side, dtype in dtypes.items()
            if _can_hold(dtype, truth, expected)
        }
        if len(sides) < (2 if self._peers else 1):
            return faults
        if 0 not in sides:
            truth = replace(truth, undefined=truth.undefined | truth.disputed)
        output = self._judge_output(list(sides.values()), truth.flat(), oracle)
        faults += output.faults() if 0 in sides else map(_as_baseline, output.faults())
        self._judges.append(output)
        for place, side in enumerate(sides):
            if at == 0:
                self._first_output[side] = partial(output.errors, place)
            if (error := output.largest_ulp(place)) is not None and self._standard.truth is not None:
                column = _ULP_COLUMNS[side]
                self._figures[column] = max(error, self._figures.get(column, 0.0))
        if len(sides) == len(self._results):
            other = sides[1].values if len(sides) == 2 else np.reshape(truth.value, -1)
            other = other if sides[0].dtype.is_inexact or len(sides) == 2 else sides[0].dtype.round(other)
            self._pairs.append((sides[0].values, other, sides[0].dtype))
        return faults

    def _mismatch(self, cause: Cause, seen: Sequence[str | None], expected: str | None) -> list[Fault]:
        """The fault of sides that differ in shape or dtype from the truth or from each other."""
        wrong = [None not in (text, expected) and text != expected for text in seen]
        apart = len(set(seen) - {None}) > 1
        if not (apart or (any(wrong) and not self._peers)):
            return []
        subject, baseline, *_ = [text or "" for text in (*seen, None)]
        return [
            Fault(
                cause,
                _blame(wrong),
                subject_value=subject,
                baseline_value=baseline,
                true_value=expected or "",
            )
        ]

    def _raw_mismatches(self, observed: list[Fault]) -> list[Fault]:
        """The truth speaks of what is observed, so raw outputs can only be compared with each other."""
        dtypes = ["; ".join(output.dtype.name for output in outputs) for outputs in self._results]
        shapes = self._mismatch(Cause.SHAPE, [_layout(outputs) for outputs in self._results], None)
        if shapes and observed:
            return [replace(shapes[0], blame=observed[0].blame)]
        return shapes or observed + self._mismatch(Cause.DTYPE, dtypes, None)

    def _observe(self, outputs: Outputs) -> Outputs:
        if self._standard.observe is None:
            return outputs
        wide = [self._widen(output) for output in outputs]
        try:
            per_draw = [
                _as_tuple(self._standard.observe(_draw(wide, draw), *_draw(self._operands, draw)))
                for draw in range(self._draws)
            ]
        except (ValueError, IndexError):
            # Where the sides differ in shape, the one that cannot be observed has the wrong one.
            if _layout(self._results[0]) == _layout(self._results[-1]):
                raise
            return []
        return [np.stack(column) for column in zip(*per_draw, strict=True)]

    def _settle(self, truth: Truth) -> Truth:
        rule = truth.rule or self._standard.rule
        value = widen(np.asarray(truth.value))
        scale = magnitudes(value) if truth.scale is None and rule.accumulates else truth.scale
        return replace(truth, value=value, scale=scale, rule=rule)

    def _truths(self, observed: list[Outputs]) -> tuple[list[Truth], list[Oracle]]:
        function = self._standard.truth
        if function is None:
            # The baseline stands in, so every difference lands on the subject until `_conclude`.
            truths = [self._settle(Truth(output, any_dtype=True)) for output in observed[1]]
            return truths, [WholeOracle(self._operands, self._dtypes, truth, None) for truth in truths]
        if self._standard.pointwise:
            rank = max(operand.ndim for operand in self._operands)
            aligned = [np.expand_dims(one, tuple(range(1, 1 + rank - one.ndim))) for one in self._operands]
            operands = np.broadcast_arrays(*aligned)
            flat = [operand.reshape(-1) for operand in operands]

            def output(at: int, some: Operands) -> Truth:
                return self._settle(as_truths(function(*some))[at]).flat()

            truths = [self._settle(one) for one in as_truths(function(*operands))]
            return truths, [
                PointwiseOracle(flat, self._dtypes, partial(output, at)) for at in range(len(truths))
            ]

        def evaluate(operands: Operands) -> list[Truth]:
            per_draw = [as_truths(function(*_draw(operands, draw))) for draw in range(self._draws)]
            return [stack([self._settle(one) for one in column]) for column in zip(*per_draw, strict=True)]

        def oracle_of(at: int) -> Oracle:
            return WholeOracle(
                self._operands, self._dtypes, truths[at], lambda operands: evaluate(operands)[at]
            )

        truths = evaluate(self._operands)
        return truths, [oracle_of(at) for at in range(len(truths))]

    def _expected_dtype(self, truth: Truth) -> DType:
        given = self._standard.dtype
        if truth.dtype:
            return DTYPES[truth.dtype]
        integer = given if given.is_integer else DTYPES["int32"]
        return {"b": DTYPES["bool"], "f": given.real, "c": given.complex}.get(truth.value.dtype.kind, integer)

    def _judge_output(self, sides: list[Side], truth: Truth, oracle: Oracle) -> OutputJudge:
        exact, dtype = self._standard.exact, sides[0].dtype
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
        output = OutputJudge(sides, truth, oracle, mpfr, self._peers, self._tolerance)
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
        edges = np.array([*self._standard.edges, *special_values(DTYPES["float64"])])
        index = np.flatnonzero(np.all([np.isin(part, edges) | np.isnan(part) for part in parts], axis=0))
        bits = np.stack([np.asarray(part[index], np.float64).view(np.uint64) for part in parts])
        return np.asarray(index[np.unique(bits, axis=1, return_index=True)[1]])

    def _conclude(self, faults: list[Fault]) -> Verdict:
        if self._standard.observe and len({_layout(outputs) for outputs in self._wide}) < len(self._wide):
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
        if self._standard.truth is None:
            faults = [replace(fault, blame=Blame.UNKNOWN, true_value="") for fault in faults]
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


def _draw(arrays: Sequence[Array], draw: int) -> list[Array]:
    return [array[draw, ...] for array in arrays]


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
