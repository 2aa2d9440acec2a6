"""One equation of a model as a program of its own."""

import enum
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, dtype_of, widen
from opdiff.cases.memory import aligned_copy
from opdiff.judge.truth import as_truths
from opdiff.model import truths
from opdiff.model.jaxprs import bind, is_key, wide_dtype
from opdiff.model.tiles import tiles
from opdiff.model.wide import in_float64
from opdiff.runners.jax_export import export_or_reason


def _plain(value: Any) -> Any:
    """A parameter as JSON. What has no such form is only named."""
    if isinstance(value, enum.Enum | np.dtype):
        return value.name
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def is_storable(aval: Any) -> bool:
    return is_key(aval) or (type(aval).__name__ == "ShapedArray" and aval.dtype.name in DTYPES)


def stored_form(value: Any) -> Array:
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def program_key(equation: Any, operands: Sequence[Any]) -> Any:
    """Equations with the same key can share one compilation."""
    key = (equation.primitive, *equation.params.items(), *((one.shape, one.dtype) for one in operands))
    try:
        hash(key)
    except TypeError:
        return equation
    return key


def _on_values(equation: Any, *operands: Any) -> list[Any]:
    if equation.primitive.name == "div":
        # XLA fuses a broadcast and a division into a multiplication, which is no fault of the kernel's.
        operands = tuple(lax.optimization_barrier(jnp.broadcast_arrays(*operands)))
    return bind(equation, operands)


class EquationProgram:
    """What all equations with one primitive, parameters and operand types share."""

    def __init__(self, equation: Any, operands: Sequence[Any], number: int) -> None:
        self.name = f"program{number}"
        self.equation, self.primitive = equation, equation.primitive.name
        self.params = {key: _plain(value) for key, value in equation.params.items() if value is not None}
        self.params.pop("weak_type", None)
        self._generators = [jax.random.key_impl(one) if is_key(one) else None for one in operands]
        self._shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in map(stored_form, operands)]
        avals = [name.aval for name in (*equation.invars, *equation.outvars)]
        self.x64 = any(DTYPES[aval.dtype.name].real.bits == 64 for aval in avals if not is_key(aval))
        self._jitted = jax.jit(partial(_on_values, equation))
        self._jitted_wide = jax.jit(lambda *operands: in_float64(equation, operands))

    def _on_bits(self, *arrays: Any) -> list[Any]:
        pairs = zip(arrays, self._generators, strict=True)
        outputs = _on_values(
            self.equation, *(jax.random.wrap_key_data(one, impl=impl) if impl else one for one, impl in pairs)
        )
        return [jax.random.key_data(one) if is_key(one) else one for one in outputs]

    def run(self, operands: Sequence[Any]) -> list[Any]:
        with jax.enable_x64(self.x64):
            return [one if is_key(one) else np.asarray(one) for one in self._jitted(*operands)]

    @cached_property
    def exported(self) -> tuple[Array | None, str]:
        """The artifact's bytes, or why there are none."""
        with jax.enable_x64(self.x64):
            return export_or_reason(self._on_bits, self._shapes)

    def expectation(self, operands: Sequence[Any]) -> Any:
        if any(map(is_key, (*operands, *(name.aval for name in self.equation.outvars)))):
            return None
        return truths.expectation_of(
            self.primitive, self.params, operands, DTYPES[self.equation.outvars[0].aval.dtype.name]
        )

    def in_float64(self, operands: Sequence[Any], narrow: Sequence[Any]) -> list[Any] | None:
        """The result with next to no rounding, for `operands` of any width. None if it has no such form."""
        with np.errstate(all="ignore"):
            if self.primitive in truths.MOVES and not any(map(is_key, operands)):
                alike = len({one.dtype for one in operands if dtype_of(one).is_inexact}) < 2
                return truths.moved(
                    self.primitive, self.params, operands if alike else list(map(widen, operands))
                )
            if expectation := self.expectation(narrow):
                return [self._true_value(expectation, operands)]
        with suppress(Exception), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            # Moving elements needs no wider ones, and an embedding table is large.
            keep = self.primitive in ("gather", "dynamic_slice")
            wide = [one if keep or is_key(one) else _widened(one) for one in operands]
            return [stored_form(one) for one in self._jitted_wide(*wide)]
        return None

    def _true_value(self, expectation: Any, operands: Sequence[Array]) -> Array:
        result = self.equation.outvars[0].aval
        whole = np.empty(result.shape, wide_dtype(result.dtype))
        for box, parts in tiles(
            result.shape, operands, truths.axes_of(self.primitive, self.params, operands)
        ):
            wide = list(map(widen, parts))
            aligned = np.broadcast_arrays(*wide) if expectation.pointwise else wide
            whole[box] = as_truths(expectation.truth(*aligned))[0].value
        return whole


def _widened(array: Array) -> Array:
    return array if array.dtype == wide_dtype(array.dtype) else aligned_copy(array, wide_dtype(array.dtype))
