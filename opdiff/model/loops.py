"""Walking a loop. Some rounds are taken apart, and the others run as one program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases import widen
from opdiff.model import jaxprs
from opdiff.model.formula import error_of
from opdiff.model.jaxprs import is_inexact, is_key
from opdiff.model.liveness import Flags
from opdiff.model.place import Place
from opdiff.model.value import History, Maker, Value
from opdiff.model.wide import on_the_cpu_with_x64, program_in_float64

SHORT_LOOP = 12


class Loops:
    def __init__(self, run: Callable[[Any, Sequence[Value], Place, Flags], list[Value]]) -> None:
        self._run = run
        self.first_rounds = SHORT_LOOP
        """This many rounds are all taken apart. After them, only each power of two and the last."""
        self.amend: Callable[[Value], Value] = lambda value: value
        """Is given each result of a round that runs as one program."""
        self.without_float64: dict[str, tuple[Place, str]] = {}
        """By line, each loop that has rounds which could not run in float64, with the error's type."""
        self._seen_non_finite: set[Any] = set()
        self._makers: dict[Any, list[Maker | None]] = {}
        self._tallies: dict[str, list[int]] = {}

    def notes(self) -> list[str]:
        return [
            f"the loop at {line} was sampled: {taken} of {ran} rounds"
            for line, (taken, ran) in self._tallies.items()
            if taken < ran
        ]

    def scan(self, equation: Any, operands: list[Value], place: Place, used: Flags) -> list[Value]:
        fixed, carried = jaxprs.scan_counts(equation)
        body, length, reverse = (equation.params[key] for key in ("jaxpr", "length", "reverse"))
        carry, rows = operands[fixed : fixed + carried], []
        for number in range(length):
            at = length - 1 - number if reverse else number
            arguments = [*operands[:fixed], *carry, *(_row(one, at) for one in operands[fixed + carried :])]
            outputs = self._round(body, arguments, place.in_round(number), used, number == length - 1)
            carry = outputs[:carried]
            rows.append(outputs[carried:])
        if not length:
            return [
                *carry,
                *(Value(np.zeros(one.aval.shape, one.aval.dtype)) for one in equation.outvars[carried:]),
            ]
        return [*carry, *map(_stacked, zip(*(rows[::-1] if reverse else rows), strict=True))]

    def while_(self, equation: Any, operands: list[Value], place: Place, used: Flags) -> list[Value]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[second:]
        for number in count():
            now, tested = place.in_round(number), [*operands[:first], *carry]
            (goes_on,) = self._round(params["cond_jaxpr"], tested, now, (any(used),), counts=False)
            if not goes_on.real.any():
                break
            after = self._round(params["body_jaxpr"], [*operands[first:second], *carry], now, used)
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
        place: Place,
        used: Flags,
        last: bool = False,
        counts: bool = True,
    ) -> list[Value]:
        number, outputs = place.rounds[-1], None
        if not (number < self.first_rounds or number.bit_count() == 1 or last):
            outputs = list(map(self.amend, self._in_one_program(body, arguments, place)))
            # The round that makes the first NaN or infinity is always taken apart.
            if body not in self._seen_non_finite and _all_finite(arguments) and not _all_finite(outputs):
                self._seen_non_finite.add(body)
                outputs = None
        tally = self._tallies.setdefault(place.stack[0] if place.stack else "", [0, 0])
        tally[0], tally[1] = tally[0] + (counts and outputs is None), tally[1] + counts
        if outputs is None:
            outputs = self._run(body, arguments, place, used)
            self._makers[body] = [one.maker for one in outputs]
        return outputs

    def _in_one_program(self, body: Any, arguments: Sequence[Value], place: Place) -> list[Value]:
        narrow, wide = _jitted(body)
        reals = [one if is_key(one) else np.asarray(one) for one in narrow(*(one.real for one in arguments))]
        shadows: list[Any] = [None] * len(reals)
        try:
            with on_the_cpu_with_x64():
                given = (widen(one.best) if is_inexact(one.real) else one.real for one in arguments)
                shadows = jax.block_until_ready(wide(*given))
        except Exception as error:  # The body may call any code of the user's.
            self.without_float64.setdefault(place.line, (place, type(error).__name__))
        return _results(arguments, reals, shadows, self._makers[body])


@cache
def _jitted(body: Any) -> tuple[Any, Any]:
    jaxpr, constants = jaxprs.opened(body)
    return (
        jax.jit(lambda *arguments: jax.core.eval_jaxpr(jaxpr, constants, *arguments)),
        jax.jit(lambda *arguments: program_in_float64(body, arguments)),
    )


def _results(
    arguments: Sequence[Value], reals: Sequence[Any], shadows: Sequence[Any], makers: Sequence[Maker | None]
) -> list[Value]:
    """What a result's error gains is put down to the equation that made it in an earlier round."""
    history, values = History.of(arguments), []
    before = {one.maker.place.line: one.error for one in arguments if one.maker}
    for real, shadow, maker in zip(reals, shadows, makers, strict=True):
        if shadow is None or not is_inexact(real):
            values.append(Value(real, None, history.then(real)))
            continue
        error = error_of(real, np.asarray(shadow))
        value = Value(real, np.asarray(shadow), history.then(real, error), error)
        inherited = before.get(maker.place.line, error) if maker else error
        values.append(replace(value, maker=maker) if error <= inherited else value.credited(inherited, maker))
    return values


def _all_finite(values: Sequence[Value]) -> bool:
    return all(np.isfinite(one.real).all() for one in values if is_inexact(one.real))


def _row(value: Value, at: int) -> Value:
    shadow = None if value.shadow is None else value.shadow[at, ...]
    return replace(value, real=value.real[at, ...], shadow=shadow)


def _stacked(rows: Sequence[Value]) -> Value:
    real = (jnp if is_key(rows[0].real) else np).stack([one.real for one in rows])
    if all(one.shadow is None for one in rows):
        return Value(real, None, History.of(rows))
    shadow = np.stack([widen(one.best) for one in rows])
    return Value(real, shadow, History.of(rows), error_of(real, shadow), rows[-1].maker)


def _where(rows: Any, new: Value, old: Value) -> Value:
    mask = rows.reshape(rows.shape + (1,) * (new.real.ndim - rows.ndim))
    real = (jnp if is_key(new.real) else np).where(mask, new.real, old.real)
    shadow = np.where(mask, widen(new.best), widen(old.best)) if is_inexact(real) else None
    return replace(new, real=real, shadow=shadow, history=History.of([new, old]).then(real))
