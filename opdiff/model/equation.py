"""One equation of a model as a program of its own."""

import enum
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, dtype_of, in_pieces, widen
from opdiff.cases.memory import aligned_copy
from opdiff.judge.truth import as_truths
from opdiff.model import truths
from opdiff.model.ahead import Compiler
from opdiff.model.jaxprs import bind, bodies, is_key, nested, wide_dtype
from opdiff.model.spill import release_stowed
from opdiff.model.sums import sum_of
from opdiff.model.tiles import is_large, tiles
from opdiff.model.wide import in_float64, widened
from opdiff.runners.jax_export import export_or_reason, is_program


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
    context = repr(equation.ctx)  # A `with` around a line can change its program, but not its parameters.
    types = ((one.shape, one.dtype) for one in operands)
    key = (equation.primitive, context, *equation.params.items(), *types)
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
    """What all equations with one primitive, context, parameters and operand types share."""

    def __init__(self, equation: Any, operands: Sequence[Any]) -> None:
        """Of operands that are no random keys, it needs only the shapes and dtypes."""
        self.name = ""
        """It gets one when it first runs."""
        self.equation, self.primitive = equation, equation.primitive.name
        self.params = {key: _plain(value) for key, value in equation.params.items() if value is not None}
        self.params.pop("weak_type", None)
        self._generators = [jax.random.key_impl(one) if is_key(one) else None for one in operands]
        stored = (stored_form(one) if is_key(one) else one for one in operands)
        self._shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in stored]
        avals = [name.aval for name in (*equation.invars, *equation.outvars)]
        self.x64 = any(DTYPES[aval.dtype.name].real.bits == 64 for aval in avals if not is_key(aval))
        self._jitted = jax.jit(partial(_on_values, equation))
        self._jitted_wide = jax.jit(self._in_float64_on_device)
        self._compiled: Callable[[], Any] | None = None
        self._text = ""

    def _lowered(self) -> Any:
        """Of a function of its own, with which JAX frees it. It takes a megabyte."""
        with jax.enable_x64(self.x64):
            lowered = jax.jit(partial(_on_values, self.equation)).lower(*self._shapes)
        self._text = lowered.as_text()
        return lowered

    def compile_ahead(self, compiler: Compiler) -> None:
        self._compiled = compiler.ahead(self._lowered())

    def forget(self) -> None:
        """Free what was compiled ahead."""
        self._compiled = None

    def _on_bits(self, *arrays: Any) -> list[Any]:
        pairs = zip(arrays, self._generators, strict=True)
        outputs = _on_values(
            self.equation, *(jax.random.wrap_key_data(one, impl=impl) if impl else one for one, impl in pairs)
        )
        return [jax.random.key_data(one) if is_key(one) else one for one in outputs]

    def run(self, operands: Sequence[Any]) -> list[Any]:
        # A JAX array may lie on any devices, and `jit` then compiles for those.
        is_on_host = all(isinstance(one, np.ndarray) for one in operands)
        with jax.enable_x64(self.x64):
            function = self._compiled() if self._compiled and is_on_host else self._jitted
            return [one if is_key(one) else np.asarray(one) for one in function(*operands)]

    @cached_property
    def exported(self) -> tuple[Array | None, str]:
        """The artifact's bytes, or why there are none."""
        with jax.enable_x64(self.x64):
            return export_or_reason(self._on_bits, self._shapes)

    @cached_property
    def is_its_export(self) -> bool:
        """Whether both are one program, so that what one gave needs no run of the other."""
        artifact, _ = self.exported
        if artifact is None or any(self._generators):
            return False
        return is_program(artifact.tobytes(), self._text or self._lowered().as_text())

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
            release_stowed(trims=is_large(operands, []))
            wide = [
                one if keep or is_key(one) or (at == 0 and self._widens_on_device(one)) else _widened(one)
                for at, one in enumerate(operands)
            ]
            return [stored_form(one) for one in self._jitted_wide(*wide)]
        return None

    def references(self, operands: Sequence[Any]) -> list[Any]:
        """What an equation without an expectation is held to. It is empty if there is nothing."""
        if function := sum_of(self.primitive, self.params, operands, self.equation.outvars[0].aval):
            release_stowed(trims=is_large(operands, []))
            with np.errstate(all="ignore"):
                return [function(*operands)]
        return self.in_float64(operands, operands) or []

    def _in_float64_on_device(self, *operands: Any) -> list[Any]:
        is_scatter = self.primitive.startswith("scatter")
        return in_float64(self.equation, [widened(operands[0]), *operands[1:]] if is_scatter else operands)

    def _widens_on_device(self, first: Array) -> bool:
        """A scatter then writes into the wide copy of its table. But XLA would flush a subnormal."""
        dtype = dtype_of(first)
        return (
            self.primitive.startswith("scatter")
            and is_large([first], [])
            and not any(
                dtype.is_subnormal(widen(piece)).any() for (piece,) in in_pieces(first) if piece.any()
            )
        )

    def _true_value(self, expectation: Any, operands: Sequence[Array]) -> Array:
        result = self.equation.outvars[0].aval
        whole = np.empty(result.shape, wide_dtype(result.dtype))
        for box, parts in tiles(
            result.shape, operands, truths.axes_of(self.primitive, self.params, operands)
        ):
            wide = list(map(widen, parts))
            if self.primitive == "dot_general":  # Its truth's scale would take longer than its value.
                whole[box] = truths.dot(wide[0], wide[1], self.params["dimension_numbers"])
                continue
            aligned = np.broadcast_arrays(*wide) if expectation.pointwise else wide
            whole[box] = as_truths(expectation.truth(*aligned))[0].value
        return whole


class Programs:
    """Those of one model's equations. Its layers repeat them, and so do its walks."""

    def __init__(self) -> None:
        self._by_key: dict[Any, EquationProgram] = {}
        self._numbers = count(1)

    def of(self, equation: Any, operands: Sequence[Any]) -> EquationProgram:
        program = self._found(equation, operands)
        program.name = program.name or f"program{next(self._numbers)}"
        return program

    def _found(self, equation: Any, operands: Sequence[Any]) -> EquationProgram:
        key = program_key(equation, operands)
        if key not in self._by_key:
            self._by_key[key] = EquationProgram(equation, operands)
        return self._by_key[key]

    def compile_ahead(self, jaxpr: Any, compiler: Compiler) -> None:
        """Those of plain equations on arrays. What fails here is met again when it runs."""
        for equation in nested(jaxpr):
            avals = [name.aval for name in (*equation.invars, *equation.outvars)]
            is_plain = all(is_storable(one) and not is_key(one) for one in avals)
            if is_plain and not (
                equation.effects or bodies(equation) or equation.primitive.name == "custom_linear_solve"
            ):
                operands = avals[: len(equation.invars)]
                if program_key(equation, operands) not in self._by_key:
                    with suppress(Exception):
                        self._found(equation, operands).compile_ahead(compiler)

    def forget(self) -> None:
        for program in self._by_key.values():
            program.forget()


def _widened(array: Array) -> Array:
    return array if array.dtype == wide_dtype(array.dtype) else aligned_copy(array, wide_dtype(array.dtype))
