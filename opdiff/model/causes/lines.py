"""Which of the faults that a walk saw matter to the outputs, how much, and whose they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from opdiff.cases import dtype_of
from opdiff.judge import Blame, Cause
from opdiff.model import truths
from opdiff.model.causes import checks
from opdiff.model.causes.growth import FarOutputs, far_outputs, found_at, source_of_error
from opdiff.model.causes.libraries import is_library_s_fault
from opdiff.model.causes.run import WHOLE, Found, Run
from opdiff.model.causes.shares import Effect, effect_of
from opdiff.model.causes.updates import lost_updates
from opdiff.model.formula import norm_apart
from opdiff.model.value import Value
from opdiff.model.walk import SUMS, Step, Walk, output_in_float64

_MOST_LINES = 8
"""Each line's share costs a walk."""
_SUSPECT, _SUSPECT_SUM = 4, 64
"""In roundings: a kernel whose own error is larger may get a finding, and so needs a share."""
_LONG_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum")


def suspect_error(step: Step) -> float:
    """Its kernel's own error, if that is so large that the judge, who comes later, may fault it. Or 0."""
    is_plain = step.primitive in (*truths.MOVES, *SUMS, "mul") or not truths.has_unique_result(step.primitive)
    if is_plain or step.is_dead or not step.program or (value := step.values[0]).shadow is None:
        return 0.0
    limit = (_SUSPECT_SUM if step.primitive in _LONG_SUMS else _SUSPECT) * dtype_of(value.real).roundoff
    if value.error <= limit and np.isfinite(value.real).all():
        return 0.0
    exact = output_in_float64(step.program, step.operands, 0)
    return error if exact is not None and (error := norm_apart(value.real, exact)) > limit else 0.0


class Lines:
    """It clears the faults of `steps` that do not matter, and gives the others their blame."""

    def __init__(self, run: Run, walk: Walk, steps: Sequence[Step], suspects: Mapping[int, float]) -> None:
        """`suspects` has the `suspect_error` of some steps, by their number."""
        self._run, self._sums = run, walk.sums
        self._effect = cache(partial(effect_of, run))
        self._is_library_s: dict[tuple[str, str], bool] = {}
        self.effects: dict[int, Effect] = {}
        """By a step's number, for those that were measured."""
        self.notes: list[str] = []
        self.found: list[Found] = []
        """The lines that are at fault in no single equation."""
        self._clear_harmless(steps, {*walk.harmful_origins, *(one.history.origin for one in run.outputs)})
        measured = list(dict.fromkeys(one.place.line for one in steps if one.faults))[:_MOST_LINES]
        kernels = sorted(suspects, key=lambda number: -suspects[number])[:_MOST_LINES]
        for step in steps:
            if step.faults and step.place.line in measured:
                self._weigh(step, self._effect(step.place.line))
            if not step.faults and step.number in kernels:
                self.effects[step.number] = self._effect(step.place.line, True)
        explains = (
            one
            for one in steps
            if one.faults or (one.number in self.effects and self.effects[one.number].share > 0.5)
        )
        self._explain_outputs({one.place.line for one in explains})

    def _clear_harmless(self, steps: Sequence[Step], harmful_origins: set[int | None]) -> None:
        masked = [one for one in steps if _is_origin(one) and one.number not in harmful_origins]
        named = {one.place.line for one in steps if one.number in harmful_origins}
        for one in [one for one in masked if one.place.line not in named][:1]:
            self.notes.append(
                f"{one.primitive} at {one.place.line} makes a NaN or infinity that reaches no output"
            )
        is_sound_step = self._run.right_together() and not far_outputs(self._run, self._sums)
        for step in (*masked, *filter(_only_weighs_anew, steps if is_sound_step else ())):
            step.faults.clear()
        for step in filter(_is_origin, steps):
            step.harm = 1.0

    def _weigh(self, step: Step, effect: Effect) -> None:
        if not (effect.changes_outputs or _is_origin(step)):
            step.faults.clear()
            return
        self.effects[step.number], call = effect, (step.place.line, step.place.function)
        if call not in self._is_library_s:
            self._is_library_s[call] = is_library_s_fault(
                self._run, step.maker(step.outputs[0]), _is_origin(step)
            )
        name = self._run.traced.output_names[effect.element.output] if effect.element else "output"
        label, blame = (
            "" if name == "output" else f"harms {name}",
            Blame.SUBJECT if self._is_library_s[call] else Blame.NEITHER,
        )
        step.faults = [replace(one, blame=blame, label=label) for one in step.faults]
        maker = source_of_error(step, self._sums)
        if maker and effect.element and all(one.maker.place.line != maker.place.line for one in self.found):
            self.found.append(found_at(self._run, maker, effect.element, effect.share, self._sums))

    def _explain_outputs(self, named: set[str]) -> None:
        run = self._run
        named |= {one.maker.place.line for one in self.found}
        self.found += [one for one in lost_updates(run) if one.maker.place.line not in named]
        far = FarOutputs(run, self._sums, [*named, *(one.maker.place.line for one in self.found)])
        self.found += far.found
        self.found += [_unexplained(run, at) for at in far.unexplained[:1]]
        masked = [at for at, one in run.floats().items() if _is_all_mask(one)]
        if masked and not (named or self.found):
            self.found.append(_never_finite(run, masked[0]))

    def checks(self, step: Step) -> list[list[str]]:
        """For a script: an output that shows its fault, or else JAX's own check for NaN."""
        run, effect = self._run, self.effects.get(step.number)
        errors = {at: norm_apart(one.real, one.best) for at, one in run.floats().items()}
        worst = run.worst(max(errors, key=errors.__getitem__)) if any(errors.values()) else None
        element = effect.element if effect and effect.element else worst
        shown = checks.of_output(run, element) if element else []
        if not _is_origin(step):
            return shown
        return [*(shown if effect and effect.share else ()), checks.FLOATING_POINT_ERROR]


def _unexplained(run: Run, output: int) -> Found:
    value, element = run.outputs[output], run.worst(output)
    fault = replace(run.fault_at(element, "unexplained", {"norm": value.error}), error=value.error)
    maker = replace(WHOLE, dtype=(value.history.narrowest or dtype_of(value.real)).name)
    return Found("rounding", maker, fault, None, checks.of_output(run, element))


def _is_all_mask(value: Value) -> bool:
    """Whether a mask has filled an output that was computed from data, and so had a rounding on its way."""
    is_computed = value.maker is not None and value.history.error > 0
    return is_computed and not value.history.origin and bool(np.isinf(value.real).all())


def _never_finite(run: Run, output: int) -> Found:
    maker, element = run.outputs[output].maker, run.worst(output)
    assert maker is not None
    fault = replace(run.fault_at(element, "never finite", {}), cause=Cause.INF)
    return Found("masked", maker, fault, 1.0, checks.of_output(run, element))


def _only_weighs_anew(step: Step) -> bool:
    """No element's relative error grew in it. Small elements that were off already came to count more."""
    if step.takes_noise:
        return True
    if step.primitive == "add":
        return not _is_origin(step) and all(np.all(one >= 0) for one in step.operands)
    return not _is_origin(step) and step.primitive in ("mul", "div", "sqrt", "rsqrt", "integer_pow", "pow")


def _is_origin(step: Step) -> bool:
    return any(fault.cause in (Cause.NAN, Cause.INF) for fault in step.faults)
