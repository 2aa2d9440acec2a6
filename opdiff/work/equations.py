"""The case of a model's equation: its stored program as an op, and the verdict on it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases.case import WHOLE_MODEL
from opdiff.cases.dtypes import DTYPES, Array, dtype_of, widen
from opdiff.cases.inputs import Operand
from opdiff.cases.memory import in_pieces
from opdiff.cases.values import Values
from opdiff.errors import first_line
from opdiff.judge.distance import distance, gaps_between
from opdiff.judge.truth import Rule
from opdiff.judge.verdict import Cause, Fault, Status, Verdict
from opdiff.model.facts import Facts
from opdiff.model.formula import harmful, relative_error
from opdiff.model.fusion import largest_error, outputs_apart
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import Shapes
from opdiff.report.schema import Row
from opdiff.runners import jax_export
from opdiff.settings import Tolerance
from opdiff.store.record import Record
from opdiff.work.kernel import Kernel, all_identical

_GROSS = (Cause.NAN, Cause.INF, Cause.VALUE, Cause.SHAPE, Cause.DTYPE)


@lru_cache(maxsize=64)
def _loaded(artifact: bytes) -> Any:
    return jax_export.load(artifact)


def _call(artifact: Array | None, unexported: str, *operands: Any) -> Any:
    if artifact is None:
        raise NotImplementedError(f"no program was stored: {unexported}")
    try:
        return _loaded(artifact.tobytes())(*operands)
    except Exception as error:
        raise NotImplementedError(f"its program cannot be loaded here: {first_line(error)}") from error


class StoredEquation:
    def __init__(self, record: Record) -> None:
        assert record.equation is not None
        self._equation, case = record.equation, record.case
        self._facts = facts = Facts.from_json(record.equation.facts)
        operands = [Operand(one.shape[1:], dtype_of(one), Values()) for one in record.inputs]
        self.op = Op(
            name=case.op,
            category=record.category,
            jax=partial(_call, record.equation.program, facts.unexported),
            torch=None,
            truth=None,
            rule=Rule.EXACT,
            operands=lambda case: operands,
            dtypes=(case.dtype_name,),
            shapes=Shapes((case.shape,)),
            variants=(Variant(case.variant, jax_config={"jax_enable_x64": facts.x64}),),
        )

    def spelt_out(self) -> Op | None:
        """The op as a call to `lax`, which unlike a stored program can be shrunk, amended and read."""
        facts, known = self._facts, BUILT_IN.get(self._facts.primitive)
        if facts.primitive == "dot_general" and "precision" not in facts.params:
            numbers: Any = tuple(tuple(map(tuple, pair)) for pair in facts.params["dimension_numbers"])
            result = DTYPES[facts.outputs[0]].numpy
            return replace(
                self.op, jax=lambda x, y: lax.dot_general(x, y, numbers, preferred_element_type=result)
            )
        if known and known.pointwise and not (facts.params or self._equation.references):
            return (
                replace(self.op, jax=getattr(lax, facts.primitive), pointwise=True)
                if hasattr(lax, facts.primitive)
                else None
            )
        return None

    def judge(
        self, inputs: Sequence[Array], results: Sequence[Sequence[Array]], tolerance: Tolerance, peers: bool
    ) -> Verdict:
        if self._facts.primitive == WHOLE_MODEL:
            return self._judge_outputs(results, tolerance)
        return Kernel(self._facts, self._equation.references).judge(inputs, results, tolerance, peers)

    def _judge_outputs(self, results: Sequence[Sequence[Array]], tolerance: Tolerance) -> Verdict:
        """Says how far they are from the shadow and from each other. The equations say why."""
        shadows, ours = self._equation.references, results[0]
        fault = (
            outputs_apart(ours, results[1], shadows, tolerance, "the two runners' outputs")
            if results[1:]
            else None
        )
        other = results[1] if results[1:] else shadows
        pairs = (
            (widen(left), widen(right), dtype_of(left))
            for outputs in zip(ours, other, strict=True)
            for left, right in in_pieces(*outputs)
        )
        with np.errstate(all="ignore"):
            figures = {**distance(list(gaps_between(pairs))), "all_close": fault is None}
        distances = [
            f"the {side}'s are {largest_error(outputs, shadows):.2g} from float64"
            for side, outputs in zip(("subject", "baseline"), results, strict=False)
        ]
        distances += [f"they are {max(map(relative_error, ours, other)):.2g} apart"] * (len(results) == 2)
        lost = sum(one.size - np.count_nonzero(np.isfinite(one)) for one in ours)
        note = (
            f"Outputs, by relative norm: {'; '.join(distances)}"
            + f"; {lost} values are not finite" * bool(lost)
        )
        status = Status.DIFF if fault else Status.EXACT if all_identical(ours, other) else Status.CLOSE
        return Verdict(status, (fault,) if fault else (), figures, note)

    def with_captured(self, verdict: Verdict, judged: bool) -> Verdict:
        """What the capture found holds whether or not the program ran here."""
        faults = tuple(map(Fault.from_cell, self._facts.faults if judged else ()))
        note = "; ".join(filter(None, [verdict.note, self._facts.note]))
        if faults and verdict.status in (Status.ERROR, Status.CRASH, Status.TIMEOUT):
            return replace(verdict, faults=(*verdict.faults, *faults), note=note)
        return replace(verdict.with_faults(faults), note=note)

    def cells(self, verdict: Verdict) -> Row:
        facts, kinds = self._facts, [fault.verdict for fault in verdict.faults]
        sized = not any(fault.cause in _GROSS for fault in verdict.faults if fault.verdict == "kernel")
        own = verdict.figures.get("matrix_rel_fro_error", 0.0) if sized else 1.0
        inexact = [DTYPES[name] for name in facts.outputs if DTYPES[name].is_inexact]
        harm = max(facts.harm, own if "kernel" in kinds else 0.0)
        rounds = f" in round {', '.join(map(str, facts.rounds))}" * bool(facts.rounds)
        return {
            "verdict": " ".join(dict.fromkeys(filter(None, kinds))),
            "source": facts.source,
            "stack": " < ".join(facts.stack) + rounds,
            "equation": facts.number,
            "harm": harm / harmful(inexact[0]) if inexact else float(bool(kinds)),
        }
