"""Which of the faults that a run saw matter to the outputs, how much, and whose they are."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from opdiff.cases import dtype_of
from opdiff.checks.formula import is_origin
from opdiff.checks.growth import explain_far_outputs, far_outputs, rounding_at, source_of_error
from opdiff.checks.libraries import is_library_s_fault
from opdiff.checks.result import CheckResult, Symptom, Where
from opdiff.checks.run import Element, Run
from opdiff.checks.shares import Effect, effect_of
from opdiff.checks.updates import lost_updates
from opdiff.graph import SUMS, Step, Value
from opdiff.graph.primitives import truths
from opdiff.judge import Blame, Cause
from opdiff.judge.apart import is_noise, norm_apart

_MOST_LINES = 8
"""Each line's share costs a run."""
_MOST_SUSPECTS = 64
_EXPLAINS = 0.5
"""A kernel with a larger share accounts for an output's error, so that no formula has to."""
_SUSPECT, _SUSPECT_SUM = 4, 64
"""In roundings: a kernel whose own error is larger may get a finding, and so needs a share."""
_SCALINGS = ("mul", "div", "sqrt", "rsqrt", "integer_pow", "pow")
_LONG_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum")


class Weighed(NamedTuple):
    step: Step
    share: float | None = None
    symptoms: Sequence[Symptom] = ()


class Lines:
    """It holds back the steps that have or may get a fault, until the outputs show what they did."""

    def __init__(self) -> None:
        self._held: list[Step] = []
        self._suspects: dict[tuple[str, str], tuple[float, Step]] = {}
        """By line and op, the first kernel that is far off, with its own error."""
        self._effects: dict[Step, Effect] = {}
        self._causes: dict[str, CheckResult] = {}
        """By line, the earlier losses that a step with a fault only brings to light."""

    def holds(self, step: Step) -> bool:
        """Take a step that has just run, and say whether it is held back."""
        if not step.is_live:
            step.faults.clear()
        key = step.place.line, step.op.name
        is_new = not step.faults and key not in self._suspects and len(self._suspects) < _MOST_SUSPECTS
        if error := is_new and _own_error(step):
            self._suspects[key] = error, step
        if is_held := bool(step.faults or error):
            self._held.append(step)
        return is_held

    def weigh(self, run: Run) -> list[Weighed]:
        """The held steps. Their faults that do not matter are cleared, and the others get their blame."""
        self._clear_harmless(run)
        effect, is_library_s = cache(partial(effect_of, run)), dict[tuple[str, str], bool]()
        measured = list(dict.fromkeys(one.place.line for one in self._held if one.faults))[:_MOST_LINES]
        for step in (one for one in self._held if one.faults and one.place.line in measured):
            if not (effect(step.place.line).changes_outputs or is_origin(step)):
                step.faults.clear()
                continue
            if (call := (step.place.line, step.place.function)) not in is_library_s:
                is_library_s[call] = is_library_s_fault(run, step.maker(), is_origin(step))
            self._blame(
                run, step, effect(step.place.line), Blame.SUBJECT if is_library_s[call] else Blame.NEITHER
            )
        for _, step in sorted(self._suspects.values(), key=lambda pair: -pair[0])[:_MOST_LINES]:
            self._effects[step] = effect(step.place.line, True)
        return [self._weighed(run, step) for step in self._held]

    def _clear_harmless(self, run: Run) -> None:
        origins = {*run.first.harmful_origins, *(one.history.origin for one in run.outputs)}
        masked = [one for one in self._held if is_origin(one) and one.number not in origins]
        named = {one.place.line for one in self._held if one.number in origins}
        for one in [one for one in masked if one.operands and one.place.line not in named][:1]:
            run.notes.append(
                f"{one.op.name} at {one.place.line} makes a NaN or infinity that reaches no output"
            )
        is_sound_step = run.right_together() and not far_outputs(run)
        for step in (*masked, *filter(_only_weighs_anew, self._held if is_sound_step else ())):
            step.faults.clear()

    def _blame(self, run: Run, step: Step, effect: Effect, blame: Blame) -> None:
        self._effects[step] = effect
        name = run.output_name(effect.element.output) if effect.element else "output"
        label = "" if name == "output" else f"harms {name}"
        step.faults = [replace(one, blame=blame, label=label) for one in step.faults]
        maker = source_of_error(step, run.first.sums)
        is_finite_in_float64 = all(np.isfinite(one.true_value or 0) for one in step.faults)
        if maker and is_finite_in_float64 and effect.element and maker.place.line not in self._causes:
            self._causes[maker.place.line] = rounding_at(run, maker, effect.element, effect.share)

    def _weighed(self, run: Run, step: Step) -> Weighed:
        """Its symptom is an output that shows its fault, or else the NaN itself."""
        effect, symptoms = self._effects.get(step), []
        if step.faults and (not is_origin(step) or (effect and effect.share)):
            element = (effect and effect.element) or _worst_of_all(run)
            symptoms = run.symptoms(element) if element else []
        return Weighed(
            step, effect.share if effect else None, [*symptoms, *[Symptom(Where.ANY_OP)] * is_origin(step)]
        )

    def results(self, run: Run) -> list[CheckResult]:
        """After `weigh`, the lines that are at fault in no single step."""
        explaining = (step for step, effect in self._effects.items() if effect.share > _EXPLAINS)
        faulty = (step for step in self._held if step.faults)
        lines = {*self._causes, *(step.place.line for step in (*explaining, *faulty))}
        results = [
            *self._causes.values(),
            *(one for one in lost_updates(run) if one.maker.place.line not in lines),
        ]
        results += explain_far_outputs(run, {*lines, *(one.maker.place.line for one in results)})
        masked = [at for at, one in run.floats().items() if _is_all_mask(one)]
        return results or [_never_finite(run, at) for at in masked[:1] if not lines]


def _own_error(step: Step) -> float:
    """The error of its kernel alone, if that is so large that the judge may fault it later. Otherwise 0."""
    is_plain = (
        step.op.only_picks or step.op.name in (*SUMS, "mul") or not truths.has_unique_result(step.op.name)
    )
    if is_plain or not (step.is_live and step.results) or (value := step.results[0]).shadow is None:
        return 0.0
    limit = (_SUSPECT_SUM if step.op.name in _LONG_SUMS else _SUSPECT) * dtype_of(value.real).roundoff
    if value.error <= limit and np.isfinite(value.real).all():
        return 0.0
    exact = step.op.wide(step.reals)
    return error if exact and (error := norm_apart(value.real, exact[0])) > limit else 0.0


def _worst_of_all(run: Run) -> Element | None:
    errors = {at: norm_apart(one.real, one.best) for at, one in run.floats().items()}
    return run.worst(max(errors, key=errors.__getitem__)) if any(errors.values()) else None


def _is_all_mask(value: Value) -> bool:
    """Whether a mask has filled an output that was computed from data, and so had a rounding on its way."""
    is_computed = value.maker is not None and value.history.error > 0
    return is_computed and not value.history.origin and bool(np.isinf(value.real).all())


def _never_finite(run: Run, output: int) -> CheckResult:
    maker, element = run.outputs[output].maker, run.worst(output)
    assert maker is not None
    fault = replace(run.fault_at(element, "never finite", {}), cause=Cause.INF)
    return CheckResult("masked", maker, fault, 1.0, run.symptoms(element))


def _only_weighs_anew(step: Step) -> bool:
    """Whether no element's error grew in it, and small ones that were off only came to count more."""
    is_amplified = step.faults and not is_origin(step)
    # Such an operand is mathematically 0, as the gradient of a bias before a norm is.
    if is_amplified and any(is_noise(one.real, one.best, dtype_of(one.real)) for one in step.operands):
        return True
    if step.op.name == "add":
        return not is_origin(step) and all(np.all(one >= 0) for one in step.reals)
    return not is_origin(step) and (step.op.adds or step.op.name in _SCALINGS)
