"""The numbers and tables that a program's author wrote, from the rounded ones in its jaxpr.

A second trace with arguments in float64 shows those whose dtype follows the arguments'. For any other
number, one that rounds to the literal is as true to the real program as another, and the likeliest is taken.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from opdiff.cases import DTYPES, Array, DType, dtype_of, widen
from opdiff.graph import Given, Role, is_float
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.eager import EagerCall
from opdiff.graph.jax.inside import program_inside

_WELL_KNOWN = (
    math.pi,
    2 * math.pi,
    math.pi / 2,
    math.pi / 4,
    math.e,
    math.log(2),
    math.log(10),
    math.log(10000),
)
_IN_ACTIVATIONS = (math.sqrt(2 / math.pi), math.sqrt(0.5), math.sqrt(2), 0.044715, 1.702)
_MOST_DIGITS = 5
_EAGER_ROUNDINGS = 16
"""A number that an eager run took out of an array has all of the rounding errors before it."""


class Constants:
    def __init__(
        self, scalars: Collection[float], names: Mapping[Any, str], call: EagerCall | None = None
    ) -> None:
        """`scalars` are those of the program that this one is compared with. `names` go by `address_of`."""
        self._others, self._names = np.abs(np.array(sorted(scalars), float)), names
        self._own = np.abs(np.array(sorted(call.scalars if call else ()), float))
        self._from_arrays = set(map(abs, call.from_arrays)) if call else set()
        self._again: dict[int, Any] = {}
        """By the id of a constant, the one in its place in the second trace."""
        self._given: dict[tuple[int, Any], tuple[Given, Any]] = {}
        self._guesses: dict[tuple[float, str], float] = {}
        self.scalars: set[float] = set()

    def learn(self, program: Any, trace_again: Callable[[bool], Any]) -> None:
        """`trace_again(wide)` traces the function anew, and gives None if that fails."""
        ours = _by_use(program)
        floats = [one for group in ours.values() for one in group]
        has_tables = any(aval.size > 1 and not self.name_of(value) for value, aval in floats)
        if has_tables or any(aval.size == 1 and aval.dtype.itemsize <= 2 for _, aval in floats):
            again = trace_again(True) or (has_tables and trace_again(False))
            for use, theirs in _by_use(again).items() if again else ():
                if len(ours[use]) == len(theirs):
                    self._again.update(
                        (id(old), new) for (old, _), (new, _) in zip(ours[use], theirs, strict=True)
                    )

    def name_of(self, value: Any) -> str:
        return self._names.get(address_of(value), "") if getattr(value, "size", 1) > 1 else ""

    def exact(self, value: Any, aval: Any) -> Any:
        is_known = jaxprs.is_inexact(aval) and not isinstance(value, jax.core.Tracer)
        return self.given(value, aval).wide([])[0] if is_known else jaxprs.as_array(value, aval)

    def given(self, value: Any, aval: Any) -> Given:
        if (key := (id(value), getattr(aval, "dtype", None))) not in self._given:
            array = jaxprs.on_host(value, aval)
            role = Role.ARGUMENT if getattr(array, "size", 1) > 1 else Role.LITERAL
            op = Given(role, role, value=array)
            if is_float(array) and array.size and array.dtype.kind != "c" and not self.name_of(value):
                op.exact, op.roundoff = (self._table if array.size > 1 else self._literal)(value, array)
            self._given[key] = op, value  # It keeps the id in use.
        return self._given[key][0]

    def _second(self, value: Any, array: Array) -> Array | None:
        """The constant in the second trace, if that has more bits and rounds to this one."""
        other = np.asarray(self._again.get(id(value), array))
        is_same = np.array_equal(dtype_of(array).round(widen(other)), widen(array), equal_nan=True)
        return widen(other) if is_same and other.dtype.itemsize > array.dtype.itemsize else None

    def _table(self, value: Any, array: Array) -> tuple[Array | None, float]:
        if id(value) in self._again and address_of(self._again[id(value)]) == address_of(value):
            return None, 0.0  # It was there before the trace, as a weight is.
        exact = self._second(value, array)
        best = widen(array) if exact is None else exact
        # A table that is made in float32 and then cast has been rounded in float64 too.
        holders = (
            one for one in (dtype_of(array), DTYPES["float32"]) if np.array_equal(one.round(best), best)
        )
        dtype = next(holders, None)
        roundoff = dtype.roundoff if dtype and dtype.bits < 64 and not _is_short(best, dtype) else 0.0
        return (None if exact is None or np.array_equal(exact, widen(array)) else exact), roundoff

    def _literal(self, value: Any, array: Array) -> tuple[Array, float]:
        dtype, roundoff = dtype_of(array), 0.0
        if (exact := self._second(value, array)) is None:
            if (key := (float(array.flat[0]), dtype.name)) not in self._guesses:
                self._guesses[key] = self._likeliest(key[0], dtype)
            exact = np.full(array.shape, self._guesses[key])
            if abs(exact.flat[0]) in self._from_arrays:
                roundoff = _EAGER_ROUNDINGS * dtype.roundoff
            elif dtype.bits <= 16 and 0 < abs(key[0]) < math.inf:
                roundoff = dtype.roundoff
        self.scalars.update(exact[np.isfinite(exact)].tolist())
        return exact, roundoff

    def _likeliest(self, value: float, dtype: DType) -> float:
        size = abs(value)
        if dtype.bits == 64 or not 0 < size < math.inf or size in self._own or size in self._others:
            return value
        decimals = np.array([float(f"{size:.{digits}g}") for digits in range(1, _MOST_DIGITS + 1)])
        itself = np.array([size] if size in decimals[:2] or _is_short(np.array(size), dtype) else [])
        known = self._own, itself if dtype.bits > 16 else itself[:0], self._others, itself
        for candidates in (*known, decimals[:2], np.array(_IN_ACTIVATIONS), decimals, self._derived):
            with np.errstate(all="ignore"):
                fitting = candidates[dtype.round(candidates) == size]
            if fitting.size:
                return math.copysign(fitting[0], value)
        return value

    @cached_property
    def _derived(self) -> Array:
        seeds = np.array([*self._others, *_WELL_KNOWN, *range(2, 1025), *2.0 ** np.arange(11, 17)])
        with np.errstate(all="ignore"):
            return np.concatenate(
                [seeds, 1 / seeds, seeds**0.5, seeds**-0.5, self._others**2, 1 - self._others]
            )


def address_of(value: Any) -> Any:
    """What tells one array from another. JAX wraps a NumPy array that a function holds, so its id is lost."""
    return id(value) if isinstance(value, jax.Array) else (np.asarray(value).ctypes.data, value.shape)


def _is_short(values: Array, dtype: DType) -> bool:
    """Whether they are whole numbers or use half of the dtype's bits, which a rounding seldom leaves."""
    finite = values[np.isfinite(values)]
    is_whole = (finite % 1 == 0) & (np.abs(finite) <= 2.0**dtype.precision)
    return bool((is_whole | (np.frexp(finite)[0] * 2.0 ** (dtype.precision // 2) % 1 == 0)).all())


def _by_use(program: Any) -> dict[Any, list[tuple[Any, Any]]]:
    """Its float constants and their types, in order: arrays by their shape, and numbers by their reader."""
    groups = defaultdict(list)
    for reader, value, aval in _constants(program):
        if jaxprs.is_storable(aval) and jaxprs.is_inexact(aval):
            groups[aval.shape or reader].append((value, aval))
    return groups


def _constants(program: Any) -> Iterator[tuple[str, Any, Any]]:
    jaxpr, constants = jaxprs.opened(program)
    yield from (("", value, name.aval) for value, name in zip(constants, jaxpr.constvars, strict=False))
    for equation in jaxpr.eqns:
        literals = (one for one in equation.invars if isinstance(one, Literal))
        yield from ((equation.primitive.name, one.val, one.aval) for one in literals)
        for body in filter(None, [*jaxprs.bodies(equation), program_inside(equation)]):
            yield from _constants(body)
