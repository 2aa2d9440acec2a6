"""NaN and infinities that come in with the arguments and reach the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import Array, in_pieces, widen
from opdiff.checks.result import CheckResult, Symptom, Where
from opdiff.checks.run import Run, dotted
from opdiff.checks.shares import share_removed
from opdiff.graph import FROM_INPUT, Graph, Maker, Place, Step, is_float
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import norm_apart, value_at

# Far below any logit, and within float16's range.
_LIKE_MASKS = (-1e3, -2e3)
_SAME = 0.05
_CHOICES = ("argmax", "argmin", "top_k")


def bad_inputs(graph: Graph) -> list[tuple[int, Fault, float]]:
    """Each such parameter's position and fault, and the share of the outputs' such values that it makes."""
    return list(_BadInputs(graph).faults())


def input_result(run: Run, at: int, fault: Fault, share: float) -> CheckResult:
    """A bad input as the result for the line that first uses it."""
    real = run.operands[at].real
    first = run.first.first_uses[id(real)] or Maker("", 0, Place(), real.dtype.name, real.shape)
    output = next((at for at, one in run.floats().items() if one.history.origin == FROM_INPUT), None)
    symptoms = [Symptom(Where.ANY_OP)] if output is None else run.symptoms(run.worst(output))
    maker = replace(first, op="argument", place=replace(first.place, function=""))
    return CheckResult(f"argument{at}", maker, fault, share, symptoms)


class _BadInputs:
    """Each argument is tried alone, with ordinary numbers in place of the others' NaN and infinities."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._operands = graph, graph.given()
        self._bad = {
            at: np.flatnonzero(~np.isfinite(one))
            for at, one in enumerate(self._operands)
            if is_float(one) and not all(np.isfinite(piece).all() for (piece,) in in_pieces(one))
        }

    def faults(self) -> Iterator[tuple[int, Fault, float]]:
        if not self._bad:
            return
        if not (whole := _count(self._run(self._bad))):
            yield from self._deciding()
            return
        least = _count(self._run({}))
        for at, places in self._bad.items():
            if self._is_mask(at, masks := places[self._operands[at].flat[places] == -np.inf], least):
                places = np.setdiff1d(places, masks)
            if places.size and (reached := _count(self._run({at: places})) - least) > 0:
                others = {**self._bad, at: np.setdiff1d(self._bad[at], places)}
                gone = share_removed(whole, _count(self._run(others)))
                # Of two that spoil the same outputs, neither is the lesser.
                yield at, self._fault(at, places, least, reached), max(gone, reached / whole)

    def _deciding(self) -> Iterator[tuple[int, Fault, float]]:
        """A NaN that an `argmax` or its like turns into an ordinary index."""
        has_choice = any(one.op.name in _CHOICES for one in self._graph.walk())
        for at, places in self._bad.items() if has_choice else ():
            if not (nans := places[np.isnan(self._operands[at].flat[places])]).size:
                continue
            steps: list[Step] = []
            Run.of(self._graph, steps.append, [at])
            chosen = [(one, one.operands[0]) for one in steps if one.op.name in _CHOICES and one.is_live]
            spoilt = (
                step for step, by in chosen if by.history.origin == FROM_INPUT and np.isnan(by.real).any()
            )
            if step := next(spoilt, None):
                fault = self._fault(at, nans[:1], 0, 0)
                facts = {**fault.facts, "choice": step.op.name}
                yield at, replace(fault, elements=len(nans), reason="bad choice", facts=facts), 1.0

    def _run(self, kept: dict[int, Array], fill: float = 1.0, alone: int | None = None) -> list[Array]:
        """The outputs if only the `kept` elements are not finite. `fill` replaces the -inf of `alone`."""
        operands = list(self._operands)
        for at, places in self._bad.items():
            given, operands[at] = operands[at], np.array(operands[at])
            operands[at].flat[np.setdiff1d(places, kept.get(at, places[:0]))] = 1
            if at == alone:
                operands[at][given == -np.inf] = fill
        whole = self._graph.whole
        return list(filter(is_float, whole.real(operands) if whole else self._graph.run(operands)))

    def _is_mask(self, at: int, places: Array, least: int) -> bool:
        """-inf is a mask if it only stands for "very small", or comes out as -inf in the same places."""
        if not places.size:
            return False
        outputs = self._run({at: places})
        masked = self._operands[at] == -np.inf
        if not masked.all() and all(
            np.isfinite(one).all() or _is_masked_alike(one, masked) for one in outputs
        ):
            return True
        finite = self._operands[at][np.isfinite(self._operands[at])]
        if finite.size and not finite.any():
            return True
        low, lower = (self._run({}, fill, at) for fill in _LIKE_MASKS)
        is_same = all(norm_apart(*pair) < _SAME for pair in zip(low, lower, strict=True))
        return places.size > 1 and _count(low) <= least and is_same

    def _fault(self, at: int, places: Array, least: int, reached: int) -> Fault:
        """Shown by an element that does reach the outputs, since others may be padding."""
        suspects, array = places, self._operands[at]
        while len(suspects) > 1:
            first, second = np.array_split(suspects, 2)
            suspects = first if _count(self._run({at: first})) > least else second
        index = tuple(map(int, np.unravel_index(suspects[0], array.shape)))
        name = dotted(self._graph.nodes[self._graph.parameters[at]].name or "a constant") + (
            str(list(index)) if index else ""
        )
        return Fault(
            Cause.NAN if np.isnan(widen(array[(*index, ...)])) else Cause.INF,
            Blame.NEITHER,
            len(places),
            subject_value=value_at(array, index),
            reason="bad input",
            facts={"name": name, "count": len(places), "size": array.size, "reached": reached},
            diagnosis=Diagnosis.INPUT,
        )


def _is_masked_alike(output: Array, masked: Array) -> bool:
    return bool(np.array_equal(output == -np.inf, masked) and np.isfinite(output[~masked]).all())


def _count(outputs: Sequence[Any]) -> int:
    return sum(one.size - int(np.count_nonzero(np.isfinite(one))) for one in outputs)
