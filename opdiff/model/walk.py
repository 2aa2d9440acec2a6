"""Running a jaxpr one equation at a time, beside its float64 shadow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases import widen
from opdiff.judge import Fault
from opdiff.model import formula, jaxprs, truths
from opdiff.model.equation import EquationProgram, is_storable, program_key
from opdiff.model.formula import History, Value, error_of
from opdiff.model.jaxprs import is_inexact, is_key
from opdiff.model.source import ModelSource

SHORT_LOOP = 12
"""This many rounds are all taken apart. After them, only each power of two and the last."""


@dataclass
class Step:
    """One equation as it ran."""

    primitive: str
    number: int
    stack: list[str]
    rounds: tuple[int, ...]
    """Of the loops around it."""
    program: EquationProgram | None = None
    """None if it works on something else than arrays."""
    operands: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    faults: list[Fault] = field(default_factory=list)
    harm: float = 0.0


class Walk:
    def __init__(self, source: ModelSource, keep: Callable[[Step], None]) -> None:
        self._source, self._keep = source, keep
        self._programs: dict[Any, EquationProgram] = {}
        self._numbers = count(1)
        self._seen_non_finite: set[Any] = set()
        self.harmful_origins: set[int] = set()
        """Equations whose infinities turned into wrong finite values."""
        self.unshadowed: set[str] = set()
        self.sampled_loops: dict[str, list[int]] = {}
        """By a loop's stack: how many rounds were taken apart, and how many ran."""

    def run(
        self,
        program: Any,
        arguments: Sequence[Value],
        stack: Sequence[str] = (),
        rounds: tuple[int, ...] = (),
    ) -> list[Value]:
        step = partial(self._step, outer=stack, rounds=rounds)
        return jaxprs.evaluate(
            program, arguments, step, lambda value, aval: Value(jaxprs.as_array(value, aval))
        )

    def loop_notes(self) -> list[str]:
        return [
            f"the loop at {line} was sampled: {taken} of {ran} rounds"
            for line, (taken, ran) in self.sampled_loops.items()
            if taken < ran
        ]

    def _step(
        self, equation: Any, operands: list[Value], outer: Sequence[str], rounds: tuple[int, ...]
    ) -> list[Value]:
        stack, name = self._source.stack_of(equation, outer), equation.primitive.name
        if (inner := jaxprs.called(equation)) is not None:
            return self.run(inner, operands, stack, rounds)
        if name == "cond":
            return self.run(equation.params["branches"][int(operands[0].real)], operands[1:], stack, rounds)
        if name in ("scan", "while"):
            return (self._scan if name == "scan" else self._while)(equation, operands, stack, rounds)
        step, names = Step(name, next(self._numbers), stack, rounds), (*equation.invars, *equation.outvars)
        if equation.outvars and all(is_storable(one.aval) for one in names):
            values = self._compute(step, equation, operands)
        else:
            values = list(map(Value, jaxprs.bind(equation, [one.real for one in operands])))
        self._keep(step)
        return values

    def _compute(self, step: Step, equation: Any, operands: list[Value]) -> list[Value]:
        reals = step.operands = [one.real for one in operands]
        program = step.program = self._program(equation, reals)
        step.outputs = program.run(reals)
        moves_exact_values = step.primitive in truths.MOVES and all(one.shadow is None for one in operands)
        follows = any(map(is_inexact, step.outputs)) and not moves_exact_values
        shadows = None
        if follows and truths.has_shadow(step.primitive):
            shadows = program.in_float64([one.best for one in operands], reals)
        if follows and shadows is None:
            self.unshadowed.add(step.primitive)
        history = History.of(operands)
        # Integers keep their real values, so the shadow takes the same branches and indices.
        return [
            self._examined(step, operands, at, np.broadcast_to(shadows[at], real.shape))
            if shadows and is_inexact(real)
            else Value(real, None, history.then(real))
            for at, real in enumerate(step.outputs)
        ]

    def _examined(self, step: Step, operands: list[Value], at: int, shadow: Any) -> Value:
        assert step.program is not None
        real, history = step.outputs[at], History.of(operands)
        error, pointwise = (
            error_of(real, shadow),
            getattr(step.program.expectation(step.operands), "pointwise", False),
        )
        if not history.origin and (fault := formula.new_non_finite(operands, real, shadow, pointwise)):
            step.faults.append(fault)
            history = replace(history, origin=step.number)
        elif not history.is_victim:
            unrounded = partial(_output_in_float64, step.program, step.operands, at)
            if found := formula.amplified(operands, real, shadow, error, unrounded):
                if history.origin:
                    self.harmful_origins.add(history.origin)
                else:
                    step.faults.append(found[0])
                    step.harm = found[1]
                history = replace(history, is_victim=True)
        return Value(real, shadow, history.then(real, error))

    def _program(self, equation: Any, operands: Sequence[Any]) -> EquationProgram:
        key = program_key(equation, operands)
        if key not in self._programs:
            self._programs[key] = EquationProgram(equation, operands, len(self._programs) + 1)
        return self._programs[key]

    def _scan(
        self, equation: Any, operands: list[Value], stack: list[str], rounds: tuple[int, ...]
    ) -> list[Value]:
        fixed, carried = jaxprs.scan_counts(equation)
        length, reverse = equation.params["length"], equation.params["reverse"]
        carry, rows = operands[fixed : fixed + carried], []
        for number in range(length):
            at = length - 1 - number if reverse else number
            arguments = [*operands[:fixed], *carry, *(_row(one, at) for one in operands[fixed + carried :])]
            outputs = self._round(
                equation.params["jaxpr"], arguments, stack, (*rounds, number), number == length - 1
            )
            carry = outputs[:carried]
            rows.append(outputs[carried:])
        if not length:
            return [
                *carry,
                *(Value(np.zeros(one.aval.shape, one.aval.dtype)) for one in equation.outvars[carried:]),
            ]
        return [*carry, *map(_stacked, zip(*(rows[::-1] if reverse else rows), strict=True))]

    def _while(
        self, equation: Any, operands: list[Value], stack: list[str], rounds: tuple[int, ...]
    ) -> list[Value]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[second:]
        for number in count():
            place = (*rounds, number)
            (goes_on,) = self._round(
                params["cond_jaxpr"], [*operands[:first], *carry], stack, place, counts=False
            )
            if not goes_on.real.any():
                break
            after = self._round(params["body_jaxpr"], [*operands[first:second], *carry], stack, place)
            # Under vmap, rows that have ended keep their values.
            carry = (
                [_where(goes_on.real, *pair) for pair in zip(after, carry, strict=True)]
                if goes_on.real.ndim
                else after
            )
        return carry

    def _round(
        self,
        body: Any,
        arguments: list[Value],
        stack: list[str],
        rounds: tuple[int, ...],
        last: bool = False,
        counts: bool = True,
    ) -> list[Value]:
        number, outputs = rounds[-1], None
        if not (number < SHORT_LOOP or number.bit_count() == 1 or last):
            outputs = _in_one_program(body, arguments)
            # The round that makes the first NaN or infinity is always taken apart.
            if body not in self._seen_non_finite and _all_finite(arguments) and not _all_finite(outputs):
                self._seen_non_finite.add(body)
                outputs = None
        tally = self.sampled_loops.setdefault(stack[0] if stack else "", [0, 0])
        tally[0], tally[1] = tally[0] + (counts and outputs is None), tally[1] + counts
        return self.run(body, arguments, stack, rounds) if outputs is None else outputs


def _output_in_float64(program: EquationProgram, operands: Sequence[Any], at: int) -> Any:
    outputs = program.in_float64(operands, operands)
    return outputs and outputs[at]


@cache
def _jitted(body: Any) -> tuple[Any, Any]:
    jaxpr, constants = jaxprs.opened(body)
    return (
        jax.jit(lambda *arguments: jax.core.eval_jaxpr(jaxpr, constants, *arguments)),
        jax.jit(lambda *arguments: jaxprs.program_in_float64(body, arguments)),
    )


def _in_one_program(body: Any, arguments: Sequence[Value]) -> list[Value]:
    narrow, wide = _jitted(body)
    reals = [one if is_key(one) else np.asarray(one) for one in narrow(*(one.real for one in arguments))]
    shadows: list[Any] = [None] * len(reals)
    with suppress(Exception), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        shadows = wide(*(widen(one.best) if is_inexact(one.real) else one.real for one in arguments))
    history = History.of(arguments)
    return [
        Value(real, None, history.then(real))
        if shadow is None or not is_inexact(real)
        else Value(real, np.asarray(shadow), history.then(real, error_of(real, np.asarray(shadow))))
        for real, shadow in zip(reals, shadows, strict=True)
    ]


def _all_finite(values: Sequence[Value]) -> bool:
    return all(np.isfinite(one.real).all() for one in values if is_inexact(one.real))


def _row(value: Value, at: int) -> Value:
    return Value(value.real[at, ...], None if value.shadow is None else value.shadow[at, ...], value.history)


def _stacked(rows: Sequence[Value]) -> Value:
    real = (jnp if is_key(rows[0].real) else np).stack([one.real for one in rows])
    shadow = (
        np.stack([widen(one.best) for one in rows]) if any(one.shadow is not None for one in rows) else None
    )
    return Value(real, shadow, History.of(rows))


def _where(rows: Any, new: Value, old: Value) -> Value:
    mask = rows.reshape(rows.shape + (1,) * (new.real.ndim - rows.ndim))
    real = (jnp if is_key(new.real) else np).where(mask, new.real, old.real)
    shadow = np.where(mask, widen(new.best), widen(old.best)) if is_inexact(real) else None
    return Value(real, shadow, History.of([new, old]).then(real))
