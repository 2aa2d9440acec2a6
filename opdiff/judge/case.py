"""The verdict on one case: every output, its shape and dtype, and the figures for the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType, dtype_of, widen
from opdiff.cases.points import special_values
from opdiff.judge.distance import distance
from opdiff.judge.oracle import Operands, Oracle, PointwiseOracle, WholeOracle
from opdiff.judge.output import OutputJudge, Side, differing
from opdiff.judge.truth import Rule, Truth, stack
from opdiff.judge.verdict import Blame, Cause, Fault, Status, Verdict
from opdiff.settings import Tolerance

Outputs = Sequence[Array]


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


def judge(
    standard: Standard, inputs: Outputs, results: Sequence[Outputs], tolerance: Tolerance, peers: bool = False
) -> Verdict:
    """Judge the subject's outputs, and the baseline's if `results` has a second entry.

    All arrays have the leading axis of draws. `peers` says that the baseline is JAX too.
    """
    if standard.truth is None and not (peers and len(results) == 2):
        return Verdict(Status.UNSUPPORTED, note="no truth: only another JAX runner can judge this op")
    with np.errstate(all="ignore"):
        return _CaseJudge(standard, inputs, results, tolerance, peers and len(results) == 2).verdict()


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _layout(outputs: Sequence[Any]) -> str:
    return "; ".join("x".join(map(str, np.shape(output)[1:])) or "scalar" for output in outputs)


def _blame(wrong: list[bool]) -> Blame:
    if not any(wrong):
        return Blame.NEITHER
    return Blame.BOTH if sum(wrong) == 2 else Blame.SUBJECT if wrong[0] else Blame.BASELINE


def _mismatch(cause: Cause, seen: list[str], expected: str | None, blameless: Blame) -> list[Fault]:
    """The fault of sides that differ in shape or dtype from the truth or from each other."""
    wrong = [expected is not None and text != expected for text in seen]
    if not any(wrong) and seen[0] == seen[-1]:
        return []
    blame = _blame(wrong) if any(wrong) else blameless
    baseline = seen[1] if len(seen) == 2 else ""
    return [Fault(cause, blame, subject_value=seen[0], baseline_value=baseline, true_value=expected or "")]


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
        self._blameless = Blame.UNKNOWN if standard.truth is None else Blame.NEITHER
        self._same_bits = len(results[0]) == len(results[-1]) and all(
            ours.dtype == theirs.dtype and ours.shape == theirs.shape and _same_bits(ours, theirs)
            for ours, theirs in zip(results[0], results[-1], strict=True)
        )

    def _widen(self, array: Array) -> Array:
        """Sums of 64-bit values need more than float64, and take the platform's long double."""
        wide = widen(array)
        if (
            self._standard.rule.accumulates
            and self._standard.dtype.real.bits == 64
            and wide.dtype.kind in "fc"
        ):
            return wide.astype(np.result_type(wide, np.longdouble))
        return wide

    def verdict(self) -> Verdict:
        observed = [self._observe(outputs) for outputs in self._results]
        truths, oracles = self._truths(observed)
        layout = None if self._standard.truth is None else _layout([truth.value for truth in truths])
        faults = _mismatch(Cause.SHAPE, [_layout(outputs) for outputs in observed], layout, self._blameless)
        if faults:
            return self._conclude(faults, [], [])
        if self._standard.observe:
            faults += self._raw_mismatches()
        judges, pairs = [], []
        for at, (truth, oracle) in enumerate(zip(truths, oracles, strict=True)):
            arrays = [outputs[at] for outputs in observed]
            expected = self._expected_dtype(truth)
            dtypes = [expected if self._standard.observe else dtype_of(array) for array in arrays]
            fixed = None if truth.any_dtype else expected.name
            found = _mismatch(Cause.DTYPE, [dtype.name for dtype in dtypes], fixed, self._blameless)
            sides = [
                Side(widen(array).reshape(-1), dtype) for array, dtype in zip(arrays, dtypes, strict=True)
            ]
            if all(truth.any_dtype or side.dtype.kind is expected.kind for side in sides):
                judges.append(self._judge_output(sides, truth.flat(), oracle))
                found += judges[-1].faults()
                other = sides[1].values if len(sides) == 2 else np.reshape(truth.value, -1)
                other = other if sides[0].dtype.is_inexact else sides[-1].dtype.round(other)
                pairs.append((sides[0].values, other, sides[0].dtype))
            where = f"output {at}" if len(truths) > 1 else ""
            faults += [replace(one, detail=", ".join(filter(None, [where, one.detail]))) for one in found]
        return self._conclude(faults, judges, pairs)

    def _raw_mismatches(self) -> list[Fault]:
        """The truth speaks of what is observed, so raw outputs can only be compared with each other."""
        dtypes = ["; ".join(output.dtype.name for output in outputs) for outputs in self._results]
        shapes = [_layout(outputs) for outputs in self._results]
        return _mismatch(Cause.DTYPE, dtypes, None, self._blameless) + _mismatch(
            Cause.SHAPE, shapes, None, self._blameless
        )

    def _observe(self, outputs: Outputs) -> Outputs:
        if self._standard.observe is None:
            return outputs
        wide = [self._widen(output) for output in outputs]
        per_draw = [
            _as_tuple(self._standard.observe(_draw(wide, draw), *_draw(self._operands, draw)))
            for draw in range(self._draws)
        ]
        return [np.stack(column) for column in zip(*per_draw, strict=True)]

    def _settle(self, answer: Any) -> Truth:
        truth = answer if isinstance(answer, Truth) else Truth(answer)
        rule = truth.rule or self._standard.rule
        return replace(truth, value=widen(np.asarray(truth.value)), rule=rule)

    def _truths(self, observed: list[Outputs]) -> tuple[list[Truth], list[Oracle]]:
        function = self._standard.truth
        if function is None:
            # The baseline stands in, so every difference lands on the subject until `_conclude`.
            truths = [self._settle(Truth(widen(output), any_dtype=True)) for output in observed[1]]
            return truths, [
                WholeOracle(self._operands, self._dtypes, one, lambda _, one=one: one) for one in truths
            ]  # type: ignore[misc]
        if self._standard.pointwise:
            rank = max(operand.ndim for operand in self._operands)
            aligned = [np.expand_dims(one, tuple(range(1, 1 + rank - one.ndim))) for one in self._operands]
            operands = np.broadcast_arrays(*aligned)
            flat = [operand.reshape(-1) for operand in operands]
            oracle = PointwiseOracle(flat, self._dtypes, lambda some: self._settle(function(*some)).flat())
            return [self._settle(function(*operands))], [oracle]

        def evaluate(operands: Operands) -> list[Truth]:
            per_draw = [_as_tuple(function(*_draw(operands, draw))) for draw in range(self._draws)]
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

    def _conclude(
        self, faults: list[Fault], judges: list[OutputJudge], pairs: list[tuple[Array, Array, DType]]
    ) -> Verdict:
        figures: dict[str, Any] = {**distance(pairs), "all_close": not faults}
        for side, (ulp, has_nan) in enumerate(_SIDE_COLUMNS[: len(self._results)]):
            figures[has_nan] = any(np.isnan(widen(output)).any() for output in self._results[side])
            errors = [error for one in judges if (error := one.largest_ulp(side)) is not None]
            if errors and self._standard.truth is not None:
                figures[ulp] = max(errors)
        if any(one.sampled for one in judges):
            figures["mpfr_sample"] = sum(one.elements_on_mpfr for one in judges)
        if self._standard.truth is None:
            faults = [replace(fault, blame=Blame.UNKNOWN, true_value="") for fault in faults]
        if faults:
            return Verdict(Status.DIFF, tuple(faults), figures)
        exact = self._same_bits if len(self._results) == 2 else all(one.correctly_rounded() for one in judges)
        return Verdict(Status.EXACT if exact else Status.CLOSE, (), figures)


_SIDE_COLUMNS = (("subject_ulp", "jax_has_nan"), ("baseline_ulp", "torch_has_nan"))


def _draw(arrays: Sequence[Array], draw: int) -> list[Array]:
    return [array[draw, ...] for array in arrays]


def _same_bits(left: Array, right: Array) -> bool:
    return (
        left is right or left.tobytes() == right.tobytes() or not differing(widen(left), widen(right)).any()
    )
