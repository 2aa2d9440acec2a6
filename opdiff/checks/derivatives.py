"""Holding a model's derivative to its own values, and naming the call whose rule is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.checks.formula import FormulaRun
from opdiff.checks.result import WHOLE, CheckResult, Symptom, Where
from opdiff.checks.rules import Rule, rules_of, tolerance_of
from opdiff.checks.run import Run, dotted
from opdiff.checks.slopes import Mismatch, aside, is_real, mismatch, sizes_of
from opdiff.errors import first_line
from opdiff.graph import Call, Control, Graph, Maker, Op, Point, ShadowRun, Slopes, Step, Value, is_float
from opdiff.graph.primitives import truths
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import norm_apart

VARIANT, TRANSFORM = "derivative", "grad"
_ASIDE, _STEP_ASIDE, _STEP = 1e-5, 1e-8, 1e-6
"""Ties and kinks are left behind by moving `_ASIDE`, relatively, which a step there must not undo."""
_MOST_ELEMENTS, _MOST_APART = 8, 16
_BRANCHING = ("select_n", "abs", "max", "min")


class _Element(NamedTuple):
    """One element of the gradient."""

    part: int
    """Which of the moving operands it belongs to."""
    place: tuple[int, ...]


def derivative_results(run: Run) -> list[CheckResult]:
    """One result for each custom rule and each other fault, and last one for the whole."""
    found: list[CheckResult] = []
    try:
        graph = run.graph.program.differentiable(run.graph) if run.graph.program else run.graph
        for case in _Check(run if graph is run.graph else Run.of(graph)).cases():
            found.append(case)
    except Exception as error:  # Differentiating runs the user's own rules. What was found before stands.
        found.append(_not_checked(WHOLE, "its derivative", first_line(error)))
    return _numbered(found)


def _not_checked(maker: Maker, what: str, why: str) -> CheckResult:
    return CheckResult.not_checked(VARIANT, maker, f"{what} was not checked: {why}", TRANSFORM)


class _Check:
    def __init__(self, run: Run) -> None:
        self._run, self._point = run, [one.real for one in run.operands]
        self._held, self._program = run.graph.held, run.graph.program
        moving = [at for at, one in enumerate(self._point) if at >= self._held and is_real(one) and one.size]
        if not (moving and (floats := list(run.floats().values())) and self._program):
            raise ValueError("it needs an argument and an output that are real floats")
        if any(one.op.name == "random_gamma" for one in run.graph.walk()):
            raise ValueError("a gamma sample has the derivative of its distribution, and not of its values")
        self._slopes = self._program.slopes(None, self._point, moving)
        self._whole = replace(WHOLE, dtype=dtype_of(floats[0].real).real.name)
        self._tolerance = tolerance_of(run.graph.walk())
        self._gradient = self._slopes.gradient(self._point)

    def cases(self) -> Iterator[CheckResult]:
        rules = rules_of(self._run, _has_custom_rule)
        yield from (of_rules := list(map(self._of_rule, rules)))
        yield from (not_finite := self._not_finite())
        yield from (branches := self._wrong_branches())
        if any(is_float(one) and not is_real(one) for one in self._point[self._held :]):
            yield _not_checked(self._whole, "a part of its derivative", "an argument is complex")
        point = aside(self._point, self._slopes.moving, _ASIDE)
        apart = mismatch(self._slopes, point, _STEP_ASIDE, self._tolerance)
        if any(one.fault for one in of_rules):
            return
        if apart and apart.error:
            yield from self._answering_for(apart, rules, point)
        elif not_finite or branches:
            return
        elif apart is None:
            is_finite = self._has_finite_values and all(np.isfinite(one).all() for one in self._gradient)
            why = "no output is smooth" if is_finite else "it or the outputs are not finite"
            why += " around these arguments"
            yield _not_checked(self._whole, "its derivative", why)
        else:
            note = f"Its derivative agrees with its values in float64, to {self._tolerance:.1g}"
            yield CheckResult(VARIANT, self._whole, None, transform=TRANSFORM, note=note)

    def _answering_for(self, apart: Mismatch, rules: Sequence[Rule], point: Point) -> list[CheckResult]:
        """The ops or the rule behind a wrong gradient whose custom rules have all passed on their own."""
        if ops := [one for one in map(self._of_rule, rules_of(self._run, _is_one_op)) if one.fault]:
            return ops
        guilty = next((one for one in rules if self._is_right_without(one, point)), Rule(self._whole))
        return [self._of_rule(replace(guilty, worst=apart))]

    # A rule that is wrong all around the arguments.

    def _of_rule(self, rule: Rule) -> CheckResult:
        found = CheckResult(VARIANT, rule.maker, None, transform=TRANSFORM)
        if not (rule.worst and rule.worst.error):
            return _not_checked(rule.maker, "its rule", rule.unchecked) if rule.unchecked else found
        error, suspects = rule.worst.error, self._gradient
        if plain := self._without(rule):
            pairs = list(zip(self._gradient, plain.gradient(self._point), strict=True))
            if all(np.isfinite(one).all() for _, one in pairs):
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

    def _without(self, rule: Rule) -> Slopes | None:
        """The model's slopes through the body of a custom rule. None if that has no derivative of its own."""
        if not (self._program and rule.ops and rule.maker.op not in (one.name for one in rule.ops)):
            return None
        try:
            plain = self._program.slopes(None, self._point, self._slopes.moving, rule.ops)
            plain.gradient(self._point)
        except Exception:  # The rule's finding stands, and only loses its best example.
            return None
        return plain

    def _is_right_without(self, rule: Rule, point: Point) -> bool:
        """This finds a rule that is wrong only where its slope is tiny, which the model then multiplies."""
        plain = self._without(rule)
        apart = plain and mismatch(plain, point, _STEP_ASIDE, self._tolerance)
        return bool(apart and not apart.error)

    # A derivative that is NaN or infinite.

    def _not_finite(self) -> list[CheckResult]:
        """One result for each line that makes such a gradient from finite arguments."""
        backward, moving = self._slopes.backward(), self._slopes.moving
        real = backward.whole.real(backward.given()) if backward.whole else backward.run()
        bad = [~np.isfinite(one) & np.isfinite(self._point[at]) for one, at in zip(real, moving, strict=True)]
        if not (elements := _largest(bad)):
            return []
        origins, mask_lines = self._origins(backward)
        by_line: dict[str, CheckResult] = {}
        for element in elements:
            maker, slope = origins[element.part], self._slope(element)
            # Nobody asks for the derivative of `log(mask)` by the mask.
            is_by_mask = maker.op == "div" and maker.place.line in mask_lines
            is_by_mask = is_by_mask and bool(np.isin(self._point[moving[element.part]], (0, 1)).all())
            # Values that are not finite themselves have a finding of their own.
            if is_by_mask or ((slope is None or maker is self._whole) and not self._has_finite_values):
                continue
            fault = Fault(
                Cause.NAN if np.isnan(real[element.part][element.place]) else Cause.INF,
                Blame.NEITHER,
                reason="no derivative" if slope is None else "derivative not finite",
                diagnosis=Diagnosis.DERIVATIVE,
            )
            by_line.setdefault(maker.place.line, self._shown(maker, fault, element, slope, real))
        return list(by_line.values())

    @cached_property
    def _has_finite_values(self) -> bool:
        """Whether the outputs are finite but for masks, op by op and compiled."""
        assert self._program is not None
        has_nan = any(np.isnan(one).any() for one in self._program.outputs() if is_float(one))
        return not (has_nan or any(one.history.origin for one in self._run.outputs))

    def _origins(self, backward: Graph) -> tuple[list[Maker], set[str]]:
        """For each part of the gradient, what first makes its NaN or infinity. Also the lines of masks."""
        makers: dict[int | None, Maker] = {}

        def keep(step: Step) -> None:
            if step.faults:
                makers[step.number] = step.maker()

        run = FormulaRun(keep)
        return [makers.get(one.history.origin, self._whole) for one in run.run(backward)], run.mask_lines

    # A derivative that is wrong at these very arguments.

    def _wrong_branches(self) -> list[CheckResult]:
        by_line: dict[str, CheckResult] = {}
        for element in self._isolated():
            slope = self._slope(element)
            if slope is not None and self._differs(element, slope) and (step := self._flipping(element)):
                maker, got = step.maker(), self._gradient[element.part][element.place]
                fault = self._fault(maker, "wrong branch")
                if step.op.name != "select_n":
                    fault = replace(fault, reason="false kink", blame=Blame.NEITHER)
                fault = replace(fault, error=float(abs(got - slope) / max(abs(got), abs(slope))))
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
            sides = [self._slopes.gradient(aside(self._point, group, sign * _ASIDE)) for sign in (1, -1)]
            jumps = [np.zeros(0)] * len(moving)
            for part in map(moving.index, group):
                here, above, below = self._gradient[part], sides[0][part], sides[1][part]
                with np.errstate(all="ignore"):
                    jump = np.nan_to_num(np.abs(here - above), posinf=0)
                    is_even = ~np.isfinite(below) | (np.abs(above - below) < 0.1 * jump)
                    jumps[part] = np.where(is_even & (jump > 0.01 * (abs(here) + abs(above))), jump, 0)
            yield from _largest(jumps)

    def _flipping(self, element: _Element) -> Step | None:
        """The `where` that takes another branch next to this element's value, or else the kink that it is on.

        At a tie in a sort or a reduction there is neither.
        """
        at = self._slopes.moving[element.part]
        array = self._point[at]
        distance = max(1e-3, 4 * dtype_of(array).roundoff) * sizes_of(array)[element.place]
        runs = []
        for sign in (0, 1, -1):
            operands, moved = list(self._run.operands), np.array(array)
            moved[element.place] += sign * distance
            operands[at] = Value(moved)
            runs.append(self._branching(operands))
        flips = [
            (sum(not np.array_equal(_branches(step), _branches(other)) for other in others), step)
            for step, *others in zip(*runs, strict=False)
        ]
        selects = [(count, step) for count, step in flips if count and step.op.name == "select_n"]
        kinks = [(count, step) for count, step in flips if count == 2 and not _branches(step).all()]
        return max(selects or kinks, key=lambda pair: pair[0], default=(0, None))[1]

    def _branching(self, operands: Sequence[Value]) -> list[Step]:
        steps: list[Step] = []

        def keep(step: Step) -> None:
            if step.op.name in _BRANCHING and step.is_live and is_real(step.outputs[0]):
                steps.append(step)

        ShadowRun(keep).run(self._run.graph, operands)
        return steps

    # One element of the gradient.

    def _slope(self, element: _Element) -> float | None:
        """The slope of the weighted sum, from its values. It is None at a kink, a jump or a pole."""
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
        # Below the noise, a slope can only be told from a derivative that lies above it.
        is_hidden = abs(middle) <= noise and abs(self._gradient[element.part][element.place]) <= 2 * noise
        return (middle if abs(middle) > noise else 0.0) if is_smooth and not is_hidden else None

    def _differs(self, element: _Element, slope: float) -> bool:
        part = self._gradient[element.part]
        floor = 1e-6 * np.abs(np.nan_to_num(part, posinf=0, neginf=0)).max()
        return bool(abs(part[element.place] - slope) > self._tolerance * abs(slope) + floor)

    def _fault(self, maker: Maker, reason: str) -> Fault:
        is_library = maker.place.function and maker.place.function.rpartition(".")[2] not in (
            "where",
            "select",
        )
        blame = Blame.SUBJECT if is_library else Blame.NEITHER
        return Fault(Cause.ACCURACY, blame, reason=reason, diagnosis=Diagnosis.DERIVATIVE)

    def _shown(
        self, maker: Maker, fault: Fault, element: _Element, slope: float | None, gradient: Point
    ) -> CheckResult:
        at, got = self._slopes.moving[element.part], float(gradient[element.part][element.place])
        graph = self._run.graph
        name = dotted(graph.nodes[graph.parameters[at]].name) + (
            str(list(element.place)) if element.place else ""
        )
        fault = replace(fault, subject_value=got, true_value=slope, facts={**fault.facts, "name": name})
        slack = abs(got - (slope or 0)) / 2 if np.isfinite(got) else abs(slope or 0) / 16 + _STEP
        symptom = Symptom(Where.GRADIENT, at, element.place, slope, slack)
        return CheckResult(VARIANT, maker, fault, None, [symptom], TRANSFORM)


def _branches(step: Step) -> Array:
    """Which branch each element takes. For an op with a kink, 0 means that it lies on it."""
    if step.op.name == "select_n":
        return np.asarray(step.reals[0])
    left, right = map(widen, (*step.reals, np.zeros(()))[:2])
    return np.asarray((left > right) * 1 - (left < right))


def _has_custom_rule(op: Op) -> bool:
    return isinstance(op, Call) and op.has_rule and op.name != "custom_linear_solve"


def _is_one_op(op: Op) -> bool:
    """Factorisations are left out, since their rules hold only for changes that keep a matrix's structure."""
    if isinstance(op, Control):
        return isinstance(op, Call) and op.is_kernel
    return op.name != "stop_gradient" and truths.has_unique_result(op.name)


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


def _numbered(cases: Sequence[CheckResult]) -> list[CheckResult]:
    """They come from several runs, whose numbers are not those of the model's equations."""
    return [
        replace(one, variant=f"{VARIANT}{at}", maker=replace(one.maker, number=0))
        for at, one in enumerate(cases, 1)
    ]
