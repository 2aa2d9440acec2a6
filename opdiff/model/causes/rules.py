"""Holding the derivative rule of each call to that call's own values, on the operands that it got."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opdiff.cases import DTYPES
from opdiff.errors import first_line
from opdiff.model import jaxprs
from opdiff.model.causes.run import Run
from opdiff.model.causes.slopes import Mismatch, Slopes, aside, is_float, mismatch
from opdiff.model.equation import is_storable, program_key
from opdiff.model.functions import is_jax_s_own_stop
from opdiff.model.liveness import Flags
from opdiff.model.place import Place
from opdiff.model.value import Maker, Value
from opdiff.model.walk import Walk

_STEP, _ASIDE, _LARGE_COTANGENT = 1e-6, 1e-3, 2.0**12
_MOST_CALLS = 4
"""Of one function at one line."""


def tolerance_of(program: Any) -> float:
    """A rule's constants are rounded to the dtype in which it was traced."""
    names = (name for one in jaxprs.nested(program) for name in one.outvars if is_float(name.aval))
    return max([1e-4, *(4 * DTYPES[name.aval.dtype.name].roundoff for name in names)])


@dataclass
class Rule:
    """One function as one line calls it."""

    maker: Maker
    equations: set[Any] = field(default_factory=set)
    worst: Mismatch | None = None
    calls: int = 0
    unchecked: str = ""
    """Why one of its calls could not be checked."""


def rules_of(run: Run, is_checked: Callable[[Any], bool]) -> list[Rule]:
    """Of the equations that `is_checked` picks, those through which the arguments reach the outputs."""
    walk, constants = _Checking(run, is_checked), len(run.operands) - len(run.traced.arrays)
    marked = [
        _varying(one) if at >= constants and is_float(one.real) else one
        for at, one in enumerate(run.operands)
    ]
    walk.whole(run.traced.jaxpr, marked)
    return list(walk.rules.values())


def _varying(value: Value, varies: bool = True) -> Value:
    return replace(value, history=replace(value.history, varies=varies))


def _name_of(equation: Any) -> str:
    inner = jaxprs.called(equation)
    return str(equation.primitive.name if inner is None else jaxprs.opened(inner)[0].debug_info.func_name)


class _Checking(Walk):
    def __init__(self, run: Run, is_checked: Callable[[Any], bool]) -> None:
        super().__init__(run.source, programs=run.programs)
        self._is_checked, self._depth = is_checked, 0
        self._slopes: dict[Any, Slopes] = {}
        self.rules: dict[tuple[str, str], Rule] = {}

    def _step(self, equation: Any, operands: list[Value], place: Place, used: Flags) -> list[Value]:
        # Within a call that has a rule of its own, no other rule is used.
        has_rule = equation.primitive.name in (*jaxprs.CUSTOM_RULES, "custom_linear_solve")
        is_checked = not self._depth and any(used) and self._is_checked(equation)
        self._depth += has_rule
        values = super()._step(equation, operands, place, used)
        self._depth -= has_rule
        if equation.primitive.name == "stop_gradient" and not (self._depth or is_jax_s_own_stop(equation)):
            return [_varying(one, False) for one in values]
        if is_checked and all(is_storable(one.aval) for one in equation.invars):
            self._check(equation, operands, place, values)
        return [one if is_float(one.real) else _varying(one, False) for one in values]

    def _check(self, equation: Any, operands: Sequence[Value], place: Place, values: Sequence[Value]) -> None:
        moving = tuple(at for at, one in enumerate(operands) if one.history.varies and is_float(one.real))
        if not moving or not (results := [one.real for one in values if is_float(one.real)]):
            return
        maker = Maker(_name_of(equation), len(self.rules) + 1, place, results[0].dtype.name, results[0].shape)
        rule = self.rules.setdefault((place.line, maker.primitive), Rule(maker))
        rule.equations.add(equation)
        rule.calls += 1
        if rule.calls > _MOST_CALLS and rule.calls.bit_count() > 1:
            return
        try:
            measured = self._measured(equation, [one.real for one in operands], moving)
        except Exception as error:  # Its body and its rule may call any code of the user's.
            rule.unchecked = first_line(error)
            return
        if not measured:
            rule.unchecked = "around its operands it is not finite, or its values are nowhere smooth"
        rule.worst = max(filter(None, [rule.worst, *measured]), key=lambda one: one.error, default=None)

    def _measured(self, equation: Any, reals: list[Any], moving: tuple[int, ...]) -> list[Mismatch]:
        """At these operands, or else beside them, as where all of them lie on a kink."""
        key = program_key(equation, reals), moving
        if key not in self._slopes:
            self._slopes[key] = Slopes(lambda *arrays: jaxprs.bind(equation, arrays), reals, moving)
        slopes = self._slopes[key]

        def at(point: list[Any]) -> list[Mismatch]:
            tolerance = tolerance_of(slopes.program)
            found = (mismatch(slopes, point, _STEP, tolerance, gain) for gain in (1, _LARGE_COTANGENT))
            return list(filter(None, found))

        return at(reals) or at(aside(reals, moving, _ASIDE))
