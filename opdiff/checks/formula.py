"""The steps that lose digits or make a NaN, although their kernels are right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.cases.memory import largest
from opdiff.graph import History, Maker, Node, Role, ShadowRun, Step, Value, is_float
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import harmful, relative_error, value_at
from opdiff.judge.fault import Scalar

AMPLIFICATION = 16
VICTIM, LOG_OF_MASK = "victim", "log of a mask"
"""The marks of a value that depends on a step with a fault, and on such a logarithm."""
_SATURATING = ("div", "exp", "logistic", "tanh")
"""These give zeros and ones by underflow, in float64 too."""
_TESTS_FOR_NAN = ("eq", "ne", "is_finite")


class FormulaRun(ShadowRun):
    """It gives such steps their faults. `Lines` then clears those that do not matter to the outputs."""

    def __init__(self, observe: Callable[[Step], None] = lambda _: None) -> None:
        super().__init__(observe)
        self.harmful_origins: set[int] = set()
        """The steps whose NaN or infinities turned into wrong finite values."""
        self.mask_lines: set[str] = set()
        """The lines that take the logarithm of a mask."""
        self.first_uses: dict[int, Maker | None] = {}
        """By the id of each argument and table, the step that first reads it."""

    def given(self, node: Node) -> Value:
        value = super().given(node)
        if node.role is Role.ARGUMENT:
            self.first_uses.setdefault(id(value.real), None)
        return value

    def evaluate(self, step: Step) -> Sequence[Value]:
        for real in step.reals if step.is_live else ():
            if self.first_uses.get(id(real), True) is None:
                self.first_uses[id(real)] = step.maker(real)
        values = super().evaluate(step)
        if step.is_live and not any(is_float(one.real) for one in values):
            self._note_decisions(step)
        return [one if one.shadow is None else self._examined(step, at, one) for at, one in enumerate(values)]

    def has_wider_shadow(self, step: Step) -> bool:
        return is_narrow(History.of(step.operands))

    def _note_decisions(self, step: Step) -> None:
        """The shadow cannot show the harm that a NaN or an overflow does to an index or a branch."""
        for one in (one for one in step.operands if one.history.origin):
            overflowed = (np.isfinite(one.best) & ~np.isfinite(one.real)).any()
            if overflowed or (step.op.name not in _TESTS_FOR_NAN and np.isnan(one.real).any()):
                self.harmful_origins.add(one.history.origin or 0)

    def _examined(self, step: Step, at: int, value: Value) -> Value:
        origin = History.of(step.operands).origin
        if _is_log_of_mask(step, value.real):
            self.mask_lines.add(step.place.line)
            return value.marked(LOG_OF_MASK)
        if not origin and (fault := _new_non_finite(step, value)):
            step.faults.append(fault)
            return value.with_history(origin=step.number)
        if value.has(VICTIM) or not self.has_wider_shadow(step) or not (fault := _amplified(step, at, value)):
            return value
        if not origin:
            step.faults.append(fault)
        elif step.is_live:
            self.harmful_origins.add(origin)
        return value.marked(VICTIM, step.number)


def is_narrow(history: History) -> bool:
    """Whether the errors on its way were made in less than float64. If not, its shadow is no better."""
    return history.narrowest is None or history.narrowest.real.bits < 64


def is_origin(step: Step) -> bool:
    """Whether its fault is that it makes a NaN or an infinity."""
    return any(fault.cause in (Cause.NAN, Cause.INF) for fault in step.faults)


def _amplified(step: Step, at: int, value: Value) -> Fault | None:
    operands, real, shadow = step.operands, value.real, value.shadow
    inherited = History.of(operands).error
    limit = max(harmful(dtype_of(real)), AMPLIFICATION * inherited)
    # The exact result on the real operands leaves the kernel's own error out.
    if not (inherited and value.error >= limit and (results := step.op.wide(step.reals))):
        return None
    if (passed_on := relative_error(exact := results[at], shadow)) < limit:
        return None
    with np.errstate(all="ignore"):
        _, place = largest(
            lambda ours, true: np.nan_to_num(np.abs(widen(ours) - widen(true)), posinf=0), exact, shadow
        )
    factor = passed_on / inherited
    facts = {"inherited": inherited, "passed_on": passed_on, "factor": factor}
    fault = _fault(Cause.ACCURACY, operands, real, shadow, place, "amplifies")
    return replace(fault, excess=factor / AMPLIFICATION, error=passed_on, facts=facts)


def _new_non_finite(step: Step, value: Value) -> Fault | None:
    """A NaN from operands that have none, or an infinity from finite ones."""
    operands, real, shadow = step.operands, value.real, value.shadow
    if np.isfinite(real).all():
        return None
    pointwise = getattr(step.op.expectation(), "pointwise", False)
    new = {Cause.INF: np.isinf(real), Cause.NAN: np.isnan(real)}
    for given in (one.real for one in operands if is_float(one.real)):
        for cause, old in ((Cause.INF, ~np.isfinite(given)), (Cause.NAN, np.isnan(given))):
            new[cause] = new[cause] & ~(old if pointwise else old.any())
    if value.has(LOG_OF_MASK) and not any((one.real == np.inf).any() for one in operands):
        new[Cause.INF] = new[Cause.INF] | (real == np.inf)
    for cause, mask in new.items():
        if mask.any():
            place = np.unravel_index(mask.argmax(), real.shape)
            fault = _fault(cause, operands, real, shadow, place, "stops being finite")
            return replace(fault, elements=int(mask.sum()))
    return None


def _is_log_of_mask(step: Step, real: Array) -> bool:
    """Whether it makes the zeros and -inf of a mask, from values that no rounding has made 0 or 1."""
    if step.op.name not in ("log", "log1p") or step.operands[0].history.error:
        return False
    is_saturated = step.operands[0].maker is not None and step.operands[0].maker.op in _SATURATING
    is_masked = real == -np.inf
    return bool(
        not is_saturated and is_masked.any() and not is_masked.all() and (is_masked | (real == 0)).all()
    )


def _fault(
    cause: Cause, operands: Sequence[Value], real: Array, shadow: Array, place: Any, reason: str
) -> Fault:
    def at(array: Array) -> Scalar:
        return value_at(np.broadcast_to(array, real.shape), place)

    aligned = all(np.shape(one.real) in (real.shape, ()) and is_float(one.real) for one in operands)
    return Fault(
        cause,
        Blame.NEITHER,
        inputs=tuple(at(one.real) for one in operands) if aligned else (),
        subject_value=at(real),
        true_value=at(shadow),
        reason=reason,
        diagnosis=Diagnosis.FORMULA,
    )
