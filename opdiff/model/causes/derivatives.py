"""Holding a model's derivative to its own values, and naming the call whose rule is wrong."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import WHOLE_MODEL, Array, dtype_of, widen
from opdiff.errors import first_line
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.model import jaxprs, truths
from opdiff.model.causes import checks
from opdiff.model.causes.rules import Rule, rules_of, tolerance_of
from opdiff.model.causes.run import Found, Run
from opdiff.model.causes.slopes import Point, Slopes, WithoutRules, is_float, mismatch, sizes_of
from opdiff.model.formula import norm_apart
from opdiff.model.place import Place
from opdiff.model.value import Maker, Value
from opdiff.model.walk import Step, Walk

VARIANT, TRANSFORM = "derivative", "grad"
_ASIDE, _STEP_ASIDE, _STEP = 1e-5, 1e-8, 1e-6
"""Ties and kinks are left behind by moving `_ASIDE`, relatively, which a step there must not undo."""
_MOST_ELEMENTS, _MOST_APART = 8, 16


class _Element(NamedTuple):
    """Of the gradient."""

    part: int
    """Among the moving operands."""
    place: tuple[int, ...]


def derivative_cases(run: Run) -> list[Found]:
    """One for each custom rule and each other fault, and last one for the whole."""
    whole = Found(VARIANT, Maker(WHOLE_MODEL, 0, Place(), "float32", ()), None, transform=TRANSFORM)
    try:
        check = _Check(run)
        return check.cases(replace(whole, maker=replace(whole.maker, dtype=check.dtype)))
    except Exception as error:
        return [
            replace(whole, note=f"its derivative was not checked: {first_line(error)}", is_unchecked=True)
        ]


class _Check:
    def __init__(self, run: Run) -> None:
        self._run, self._point = run, [one.real for one in run.operands]
        self._constants = len(self._point) - len(run.traced.arrays)
        moving = [
            at for at, one in enumerate(self._point) if at >= self._constants and is_float(one) and one.size
        ]
        self._slopes = Slopes(run.traced.on_operands, self._point, moving)
        if not (moving and self._slopes.outputs):
            raise ValueError("it needs an argument and an output that are real floats")
        if any(one.primitive.name == "random_gamma" for one in jaxprs.nested(run.traced.jaxpr)):
            raise ValueError("a gamma sample has the derivative of its distribution, and not of its values")
        self.dtype = next(iter(self._slopes.outputs.values())).dtype.name
        self._tolerance = tolerance_of(run.traced.jaxpr)
        self._gradient = self._slopes.gradient(self._point)

    def cases(self, whole: Found) -> list[Found]:
        found = [self._of_rule(one) for one in rules_of(self._run, _has_custom_rule)]
        is_explained = any(one.fault for one in found)
        found += self._at_special_elements()
        apart = mismatch(self._slopes, self._aside(self._slopes.moving, 1), _STEP_ASIDE, self._tolerance)
        if apart and apart.error and not is_explained:
            others = map(self._of_rule, rules_of(self._run, _is_one_op))
            found += [one for one in others if one.fault] or [self._of_rule(Rule(whole.maker, worst=apart))]
        if any(one.fault for one in found):
            return _numbered(found)
        if apart is None:
            note = "its derivative was not checked: it or the outputs are not finite around these arguments"
            return _numbered([*found, replace(whole, note=note, is_unchecked=True)])
        note = f"Its derivative agrees with its values in float64, to {self._tolerance:.1g}"
        return _numbered([*found, replace(whole, note=note)])

    def _aside(self, operands: Sequence[int], sign: int) -> list[Any]:
        """A point nearby, at which these operands have no ties and no zeros."""
        point = list(self._point)
        for at in operands:
            steps = np.random.default_rng(at).uniform(0.5, 1, point[at].shape) * sizes_of(point[at])
            point[at] = np.asarray(widen(point[at]) + sign * _ASIDE * steps)
        return point

    # A rule that is wrong all around the arguments.

    def _of_rule(self, rule: Rule) -> Found:
        found = Found(VARIANT, rule.maker, None, transform=TRANSFORM)
        if not (rule.worst and rule.worst.error):
            return found
        error, suspects = rule.worst.error, self._gradient
        with suppress(Exception):  # Its body may have no derivative of its own.
            plain = Slopes(partial(self._without, rule), self._point, self._slopes.moving)
            pairs = list(zip(self._gradient, plain.gradient(self._point), strict=True))
            if all(map(_has_custom_rule, rule.equations or [None])) and all(
                np.isfinite(one).all() for _, one in pairs
            ):
                if max(norm_apart(*pair) for pair in pairs) < 1e-6:
                    return found  # It is only wrong where the model does not use it.
                suspects = [ours - theirs for ours, theirs in pairs]
        fault = replace(self._fault(rule.maker, "wrong rule"), error=error, facts={"norm": error})
        measured = [(one, self._slope(one)) for one in _largest(suspects)]
        wrong = [(one, slope) for one, slope in measured if slope is not None and self._differs(one, slope)]
        if not wrong:
            fault = replace(fault, subject_value=rule.worst.by_rule, true_value=rule.worst.by_values)
            return replace(found, fault=replace(fault, reason="wrong rule along"))
        return self._shown(rule.maker, fault, *wrong[0], self._gradient)

    def _without(self, rule: Rule, *operands: Any) -> list[Any]:
        return WithoutRules(rule.equations).run(*jaxprs.with_constants(self._run.traced.jaxpr, operands))

    # A derivative that is wrong at these very arguments, or that is NaN.

    def _at_special_elements(self) -> list[Found]:
        by_line: dict[str, Found] = {}
        real = self._slopes.real_gradient()
        for element in _largest([~np.isfinite(one) for one in real]):
            if (slope := self._slope(element)) is not None and (maker := self._origin_of_nan):
                fault = replace(self._fault(maker, "derivative not finite"), cause=Cause.NAN)
                by_line.setdefault(maker.place.line, self._shown(maker, fault, element, slope, real))
        for element in self._isolated():
            slope = self._slope(element)
            if (
                slope is not None
                and self._differs(element, slope)
                and (maker := self._flipping_select(element))
            ):
                got = self._gradient[element.part][element.place]
                error = float(abs(got - slope) / max(abs(got), abs(slope)))
                fault = replace(self._fault(maker, "wrong branch"), error=error)
                by_line.setdefault(
                    maker.place.line, self._shown(maker, fault, element, slope, self._gradient)
                )
        return list(by_line.values())

    def _isolated(self) -> Iterator[_Element]:
        """Elements of the gradient that differ from what it is on either side."""
        moving = self._slopes.moving
        # One argument at a time, since moving a mask changes everything.
        groups = [[at] for at in moving] if len(moving) <= _MOST_APART else [list(moving)]
        for group in groups:
            sides = [self._slopes.gradient(self._aside(group, sign)) for sign in (1, -1)]
            jumps = [np.zeros(0)] * len(moving)
            for part in map(moving.index, group):
                here, above, below = self._gradient[part], sides[0][part], sides[1][part]
                with np.errstate(all="ignore"):
                    jump = np.nan_to_num(np.abs(here - above), posinf=0)
                    is_even = ~np.isfinite(below) | (np.abs(above - below) < 0.1 * jump)
                    jumps[part] = np.where(is_even & (jump > 0.01 * (abs(here) + abs(above))), jump, 0)
            yield from _largest(jumps)

    def _flipping_select(self, element: _Element) -> Maker | None:
        """The `where` that takes another branch next to this element's value. At a mere tie none does."""
        at = self._slopes.moving[element.part]
        array = self._point[at]
        step = max(1e-3, 4 * dtype_of(array).roundoff) * sizes_of(array)[element.place]
        runs = []
        for sign in (0, 1, -1):
            moved = np.array(array)
            moved[element.place] += sign * step
            runs.append(
                self._selects(
                    [Value(moved) if one == at else value for one, value in enumerate(self._run.operands)]
                )
            )
        flips = [
            (sum(not np.array_equal(step.operands[0], other.operands[0]) for other in others), step)
            for step, *others in zip(*runs, strict=False)
        ]
        count, select = max(flips, key=lambda pair: pair[0], default=(0, None))
        return select.maker(select.outputs[0]) if select and count else None

    def _selects(self, operands: Sequence[Value]) -> list[Step]:
        steps: list[Step] = []

        def keep(step: Step) -> None:
            if step.primitive == "select_n" and not step.is_dead and is_float(step.outputs[0]):
                steps.append(step)

        Walk(self._run.source, keep, self._run.programs).whole(self._run.traced.jaxpr, operands)
        return steps

    @cached_property
    def _origin_of_nan(self) -> Maker | None:
        """The equation that first makes the NaN or infinity which ends in the gradient."""
        makers: dict[int | None, Maker] = {}

        def keep(step: Step) -> None:
            if step.faults:
                makers[step.number] = step.maker(step.outputs[0])

        walk = Walk(self._run.source, keep, self._run.programs)
        gradient = walk.run(self._slopes.backward, list(map(Value, (*self._point, *self._slopes.weights))))
        return next((makers[one.history.origin] for one in gradient if one.history.origin in makers), None)

    # One element of the gradient.

    def _slope(self, element: _Element) -> float | None:
        """Of the weighted sum, from its values. None at a kink, a jump or a pole."""
        direction = [np.zeros(self._point[at].shape) for at in self._slopes.moving]
        size = sizes_of(self._point[self._slopes.moving[element.part]])[element.place]
        direction[element.part][element.place] = size
        slopes, noise = [], 0.0
        for step in (_STEP, _STEP / 8) if size else ():
            pairs = list(
                zip(self._slopes.weights, self._slopes.differences(self._point, direction, step), strict=True)
            )
            with np.errstate(all="ignore"):
                slopes.append(
                    [sum((weight * one[side]).sum() for weight, one in pairs) / size for side in (1, 2)]
                )
                noise = (
                    16
                    * np.finfo(np.float64).eps
                    * sum(np.abs(one.value).sum() for _, one in pairs)
                    / step
                    / size
                )
        if not (slopes and np.isfinite(slopes).all()):
            return None
        (coarse, fine), middle = np.abs(np.diff(slopes)).ravel(), float(np.mean(slopes[1]))
        # Where the function is smooth, the two sides come together as the step shrinks.
        is_smooth = (
            fine <= max(coarse / 4, noise)
            and abs(np.mean(slopes[0]) - middle) <= 1e-3 * abs(middle) + coarse + noise
        )
        return (middle if abs(middle) > noise else 0.0) if is_smooth else None

    def _differs(self, element: _Element, slope: float) -> bool:
        part = self._gradient[element.part]
        floor = 1e-6 * np.abs(np.nan_to_num(part, posinf=0, neginf=0)).max()
        return bool(abs(part[element.place] - slope) > self._tolerance * abs(slope) + floor)

    def _fault(self, maker: Maker, reason: str) -> Fault:
        is_library = maker.place.function and maker.place.function.rpartition(".")[2] not in (
            "where",
            "select",
        )
        blame = Blame.SUBJECT if is_library and reason != "derivative not finite" else Blame.NEITHER
        return Fault(Cause.ACCURACY, blame, reason=reason, diagnosis=Diagnosis.DERIVATIVE)

    def _shown(self, maker: Maker, fault: Fault, element: _Element, slope: float, gradient: Point) -> Found:
        at, got = self._slopes.moving[element.part], float(gradient[element.part][element.place])
        name = self._run.traced.names[at] + (str(list(element.place)) if element.place else "")
        fault = replace(fault, subject_value=got, true_value=slope, facts={**fault.facts, "name": name})
        slack = abs(got - slope) / 2 if np.isfinite(got) else abs(slope) / 16 + _STEP
        check = checks.of_gradient(self._run.traced.places[at - self._constants], element.place, slope, slack)
        return Found(VARIANT, maker, fault, None, [check], TRANSFORM)


def _has_custom_rule(equation: Any) -> bool:
    return equation is not None and equation.primitive.name in jaxprs.CUSTOM_RULES


def _is_one_op(equation: Any) -> bool:
    """Without factorisations, whose rules hold only for changes that keep a matrix's structure."""
    name = equation.primitive.name
    return not jaxprs.bodies(equation) and name != "stop_gradient" and truths.has_unique_result(name)


def _largest(parts: Sequence[Array]) -> list[_Element]:
    """The few largest elements that are not 0, with the largest of each part first."""
    ranked = []
    for part, array in enumerate(parts):
        sizes = np.nan_to_num(np.abs(array * 1.0)).ravel()
        for rank, flat in enumerate(np.argsort(-sizes, kind="stable")[:_MOST_ELEMENTS]):
            if sizes[flat]:
                index = tuple(map(int, np.unravel_index(flat, np.shape(array))))
                ranked.append((rank, -sizes[flat], _Element(part, index)))
    return [element for *_, element in sorted(ranked)[:_MOST_ELEMENTS]]


def _numbered(cases: Sequence[Found]) -> list[Found]:
    """They come from several walks, whose numbers are not those of the model's equations."""
    return [
        replace(one, variant=f"{VARIANT}{at}", maker=replace(one.maker, number=0))
        for at, one in enumerate(cases, 1)
    ]
