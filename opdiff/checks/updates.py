"""Updates that rounding swallows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opdiff.cases import Array, in_pieces, widen
from opdiff.checks.result import CheckResult
from opdiff.checks.run import Run
from opdiff.checks.shares import effect_of
from opdiff.graph import Value

_LEAST_ELEMENTS, _LEAST_NORM = 0.1, 0.3
"""The shares of a line's update that must be lost."""
_FROZEN = 0.9
_MASK = -9e3
"""A mask is meant to swallow what is added to it."""


@dataclass
class _Update:
    """Of one output, against the argument that it replaces."""

    output: int
    elements: int = 0
    """That float64 moves."""
    lost: int = 0
    square: float = 0.0
    lost_square: float = 0.0


def lost_updates(run: Run) -> Iterator[CheckResult]:
    """One finding for each line whose sums leave many of the elements as they were."""
    for (line, _), outputs in run.updates.items():
        updates = [
            _update(at, run.outputs[at], before)
            for at, before in outputs.items()
            if not _adds_constant(run.outputs[at])
        ]
        # Large weights stop first, such as all the scales of norms, which are few beside the kernels.
        frozen = [
            one
            for one in updates
            if one.lost > _FROZEN * one.elements and run.outputs[one.output].real.itemsize <= 2
        ]
        if updates := updates if _is_lost(updates) else frozen:
            elements, lost, size, lost_size = _totals(updates)
            element = run.worst(max(updates, key=lambda one: one.lost_square).output)
            facts = {"share": lost / elements}
            fault = replace(
                run.fault_at(element, "lost update", facts), elements=lost, error=lost_size / size
            )
            maker = run.outputs[element.output].maker
            assert maker is not None
            yield CheckResult("lost_update", maker, fault, effect_of(run, line).share, run.symptoms(element))


def _adds_constant(value: Value) -> bool:
    return bool(value.maker and value.maker.adds_constant)


def _totals(updates: Sequence[_Update]) -> tuple[int, int, float, float]:
    """The elements that should move and those that do not, and the norms of their updates."""
    size, lost_size = (
        math.sqrt(sum(getattr(one, key) for one in updates)) for key in ("square", "lost_square")
    )
    return sum(one.elements for one in updates), sum(one.lost for one in updates), size, lost_size


def _is_lost(updates: Sequence[_Update]) -> bool:
    elements, lost, size, lost_size = _totals(updates)
    return lost > 0 and lost >= _LEAST_ELEMENTS * elements and lost_size >= _LEAST_NORM * size


def _update(output: int, value: Value, before: Array) -> _Update:
    update = _Update(output)
    for real, shadow, old in in_pieces(value.real, value.shadow, before):
        with np.errstate(all="ignore"):
            step = np.nan_to_num(np.abs(shadow - widen(old)), posinf=0) ** 2
        step[widen(old).real <= _MASK] = 0
        lost = (real == old) & (step > 0)
        update.elements += int(np.count_nonzero(step))
        update.lost += int(np.count_nonzero(lost))
        update.square += float(step.sum())
        update.lost_square += float(step[lost].sum())
    return update
