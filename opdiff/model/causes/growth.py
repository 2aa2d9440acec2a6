"""Errors that no single equation multiplies, but that pile up or that one rounding leaves."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from opdiff.cases import DTYPES, dtype_of, widen
from opdiff.judge import Blame
from opdiff.model.causes import checks
from opdiff.model.causes.libraries import is_library_s_fault
from opdiff.model.causes.run import Element, Found, Run
from opdiff.model.causes.shares import effect_of
from opdiff.model.formula import harmful, norm_apart
from opdiff.model.value import Maker, Value
from opdiff.model.walk import SUMS, Step

_ROUNDINGS = 64
"""An output that is this many roundings of its narrowest dtype from float64 needs a reason."""
_MANY_SUMS = 16
_RUNNING_SUMS = ("reduce_sum", "cumsum", "scatter-add", "scatter_add")
_MOST_TRIES, _LEAST_SHARE = 3, 0.3


def far_outputs(run: Run, sums: Mapping[str, int]) -> list[int]:
    """Those that are much further from float64 than their dtypes explain, the worst first.

    `sums` says how many sums each line made.
    """
    excused = run.right_together()
    far = [at for at, value in run.floats().items() if at not in excused and _is_far(value, sums)]
    return sorted(far, key=lambda at: -run.outputs[at].error)


def _is_far(value: Value, sums: Mapping[str, int]) -> bool:
    dtype = value.history.narrowest or dtype_of(value.real)
    if value.error <= harmful(dtype):
        return False
    # Rounding errors of a sum that all lean one way need no margin.
    summed = [one.error for one in value.history.growth.values() if _accumulates(one.maker, sums)]
    leans = max(summed, default=0) > 0.75 * value.error and _typical_error(value) > harmful(dtype) / 4
    return leans or value.error > _ROUNDINGS * dtype.roundoff


def _accumulates(maker: Maker, sums: Mapping[str, int]) -> bool:
    is_repeated = maker.swallowed is not None and sums.get(maker.place.line, 0) >= _MANY_SUMS
    return is_repeated or maker.primitive in _RUNNING_SUMS


def source_of_error(step: Step, sums: Mapping[str, int]) -> Maker | None:
    """An earlier line whose loss this equation only brings to light."""
    earlier = [one for one in step.growth if one.maker.place.line != step.place.line]
    if not earlier or (most := max(earlier, key=lambda one: one.error)).error < 0.5 * step.inherited:
        return None
    maker = most.maker
    piles_up = (
        sums.get(maker.place.line, 0) >= _MANY_SUMS and most.error > _MANY_SUMS * DTYPES[maker.dtype].roundoff
    )
    # A difference can be written otherwise. A function such as sin can only be given more bits.
    is_cast = maker.primitive == "convert_element_type" and step.primitive not in SUMS
    return maker if (piles_up and maker.swallowed is not None) or is_cast or most.error > 0.5 else None


def found_at(run: Run, maker: Maker, element: Element, share: float, sums: Mapping[str, int]) -> Found:
    is_repeated = bool(maker.place.rounds) or sums.get(maker.place.line, 0) >= _MANY_SUMS
    reason = "swallows" if is_repeated and maker.swallowed else "piles up" if is_repeated else "rounds off"
    value = run.outputs[element.output]
    error = norm_apart(value.real, value.best)
    fault = run.fault_at(element, reason, {"norm": error, "share": maker.swallowed})
    is_theirs = maker.swallowed is None and is_library_s_fault(run, maker, False)
    fault = replace(
        fault, error=error if np.isfinite(error) else None, blame=Blame.SUBJECT if is_theirs else fault.blame
    )
    return Found("rounding", maker, fault, share, checks.of_output(run, element))


class FarOutputs:
    """The lines that answer for the far outputs which no finding explains yet."""

    def __init__(self, run: Run, sums: Mapping[str, int], named: Collection[str]) -> None:
        """`named` are the lines that have a finding."""
        self._run, self._sums, self._named = run, sums, set(named)
        self.found: list[Found] = []
        self.unexplained: list[int] = []
        tries = 0
        for at in far_outputs(run, sums):
            makers = _largest_first(run.outputs[at])
            if (named and run.outputs[at].history.is_victim) or any(
                one.place.line in self._named for one in makers[:1]
            ):
                continue
            tries += 1
            if tries > _MOST_TRIES or not any(self._answers(at, maker) for maker in makers[:_MOST_TRIES]):
                self.unexplained.append(at)

    def _answers(self, output: int, maker: Maker) -> bool:
        run, line = self._run, maker.place.line
        if line in self._named:
            return True
        if effect_of(run, line, only=output).share < _LEAST_SHARE:
            return False
        self.found.append(found_at(run, maker, run.worst(output), effect_of(run, line).share, self._sums))
        self._named.add(line)
        return True


def _largest_first(value: Value) -> list[Maker]:
    return [one.maker for one in sorted(value.history.growth.values(), key=lambda one: -one.error)]


def _typical_error(value: Value) -> float:
    with np.errstate(all="ignore"):
        errors = np.abs(widen(value.real) - value.best) / np.abs(value.best)
    return float(np.mean(np.minimum(errors[np.isfinite(errors)], 1)))
