"""NaN and infinities that come in with the arguments and reach the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from opdiff.cases import Array, in_pieces, widen
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.model import jaxprs
from opdiff.model.formula import norm_apart, value_at
from opdiff.model.jaxprs import is_inexact
from opdiff.model.source import ModelSource
from opdiff.model.traced import Traced
from opdiff.model.value import FROM_INPUT, History, Value
from opdiff.model.walk import Step, Walk

# Far below any logit, and within float16's range.
_LIKE_MASKS = (-1e3, -2e3)
_SAME = 0.05
_CHOICES = ("argmax", "argmin", "top_k")


class BadInputs:
    """Each argument is tried alone, with ordinary numbers in place of the others' NaN and infinities."""

    def __init__(self, source: ModelSource, traced: Traced) -> None:
        self._source, self._program = source, traced.jaxpr
        self._operands, self._names = traced.operands(), traced.names
        self._jitted = jax.jit(traced.on_operands)
        self._bad = {
            at: np.flatnonzero(~np.isfinite(one))
            for at, one in enumerate(self._operands)
            if is_inexact(one) and not all(np.isfinite(piece).all() for (piece,) in in_pieces(one))
        }

    def faults(self) -> Iterator[tuple[int, Fault, float]]:
        """With the operand's number, and the share of the outputs' such values that go away without it."""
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
                gone = 1 - _count(self._run(others)) / whole
                # Of two that spoil the same outputs, neither is the lesser.
                yield at, self._fault(at, places, least, reached), max(gone, reached / whole)

    def _deciding(self) -> Iterator[tuple[int, Fault, float]]:
        """A NaN that an `argmax` or its like turns into an ordinary index."""
        has_choice = any(one.primitive.name in _CHOICES for one in jaxprs.nested(self._program))
        for at, places in self._bad.items() if has_choice else ():
            if not (nans := places[np.isnan(self._operands[at].flat[places])]).size:
                continue
            operands, steps = list(map(Value, self._operands)), list[Step]()
            operands[at] = Value(self._operands[at], None, History(origin=FROM_INPUT))
            Walk(self._source, steps.append).whole(self._program, operands)
            chosen = [one for one in steps if one.primitive in _CHOICES and not one.is_dead]
            spoilt = {
                id(value.real) for one in steps for value in one.values if value.history.origin == FROM_INPUT
            }
            spoilt.add(id(self._operands[at]))
            if chosen := [
                one for one in chosen if id(one.operands[0]) in spoilt and np.isnan(one.operands[0]).any()
            ]:
                fault = self._fault(at, nans[:1], 0, 0)
                facts = {**fault.facts, "choice": chosen[0].primitive}
                yield at, replace(fault, elements=len(nans), reason="bad choice", facts=facts), 1.0

    def _run(self, kept: dict[int, Array], fill: float = 1.0, alone: int | None = None) -> list[Array]:
        """With only the `kept` elements not finite. `fill` replaces the -inf of the operand `alone`."""
        operands = list(self._operands)
        for at, places in self._bad.items():
            given, operands[at] = operands[at], np.array(operands[at])
            operands[at].flat[np.setdiff1d(places, kept.get(at, places[:0]))] = 1
            if at == alone:
                operands[at][given == -np.inf] = fill
        return [np.asarray(one) for one in self._jitted(*operands) if is_inexact(one)]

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
        name = self._names[at] + (str(list(index)) if index else "")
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
    return sum(one.size - np.count_nonzero(np.isfinite(one)) for one in outputs)
