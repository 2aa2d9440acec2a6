"""One equation, or one whole jaxpr, as an op that XLA compiles."""

import enum
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from opdiff.cases import Array, dtype_of, in_pieces, widen
from opdiff.cases.memory import aligned_copy
from opdiff.graph import Op, Role, wide_dtype, widened
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.ahead import Compiler
from opdiff.graph.jax.inside import program_inside
from opdiff.graph.jax.wide import Widening, on_the_cpu_with_x64, to_wide
from opdiff.graph.op import of_one_width
from opdiff.graph.primitives import truths
from opdiff.graph.primitives.forms import numpy_form
from opdiff.graph.primitives.sums import sum_of
from opdiff.graph.primitives.tiles import is_large
from opdiff.graph.spill import release_stowed
from opdiff.judge.expectation import Expectation
from opdiff.runners.cutting import PRODUCTS, Cut, cut_of
from opdiff.runners.device_errors import raise_if_out_of_memory
from opdiff.runners.jax_export import export_or_reason, is_program
from opdiff.runners.preview import with_cut

_SAME = ("reduce_precision", "sharding_constraint", "device_put", "name", "optimization_barrier")
_OPAQUE = (*jaxprs.CALLBACKS, "ffi_call", "pallas_call")
"""These run code that cannot be widened."""
_LOOKUPS = ("gather", "dynamic_slice")
"""These read a few elements of what may be a large table, which is therefore not widened."""


class Compiled(Op):
    def __init__(self, name: str, holder: Any, names: Sequence[Any], widening: Widening) -> None:
        """`holder` is the equation or the jaxpr, and `names` are the variables of its operands."""
        self.types, self.result_types = [one.aval for one in names], [one.aval for one in holder.outvars]
        avals = [*self.types, *self.result_types]
        super().__init__(
            name, is_on_arrays=all(map(jaxprs.is_storable, avals)), has_effects=jaxprs.has_effects(holder)
        )
        self.has_keys = any(map(jaxprs.is_key, avals))
        plain = [one for one in avals if jaxprs.is_storable(one) and not jaxprs.is_key(one)]
        self.x64 = any(dtype_of(one).real.bits == 64 for one in plain)
        self._widening, self._lacks_wide = widening, False

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def _bind_wide(self, operands: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def on_bits(self, *arrays: Any, bind: Callable[..., list[Any]] | None = None) -> list[Any]:
        """The op as a function that JAX can trace, with random keys as their bits."""
        return list(map(jaxprs.to_bits, (bind or self.bind)(list(map(jaxprs.from_bits, arrays, self.types)))))

    def real(self, operands: Sequence[Any]) -> list[Any]:
        arrays = list(map(jaxprs.as_array, operands, self.types))
        if not (self.is_on_arrays and self.result_types):
            return list(
                map(
                    jaxprs.on_host,
                    self.bind(list(map(jaxprs.from_bits, arrays, self.types))),
                    self.result_types,
                )
            )
        with jax.enable_x64(self.x64):
            return list(map(np.asarray, self._kernel()(*arrays)))

    def _kernel(self) -> Any:
        return self._jitted

    @cached_property
    def _jitted(self) -> Any:
        return jax.jit(self.on_bits)

    def wide(self, operands: Sequence[Any]) -> list[Any] | None:
        return self._in_xla(list(map(widened, operands)))

    def _in_xla(self, operands: Sequence[Any]) -> list[Any] | None:
        if self._lacks_wide or not self.is_on_arrays:
            return None
        try:
            with on_the_cpu_with_x64():
                return list(map(np.asarray, self._jitted_wide(*operands)))
        except Exception as error:  # A primitive or a callback of the user's may fail in any way.
            raise_if_out_of_memory(error)
            self._lacks_wide = True
            return None

    @cached_property
    def _jitted_wide(self) -> Any:
        return jax.jit(partial(self.on_bits, bind=self._bind_wide))


class JaxprOp(Compiled):
    def __init__(self, program: Any, widening: Widening, takes_constants: bool = False) -> None:
        """If it `takes_constants`, they are its first operands, so that no weight is compiled in."""
        jaxpr = jaxprs.opened(program).jaxpr
        super().__init__(
            "program", jaxpr, [*(jaxpr.constvars if takes_constants else ()), *jaxpr.invars], widening
        )
        self.program, self._takes_constants = program, takes_constants
        self.x64 |= jax.config.values["jax_enable_x64"]

    def split(self, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """The program with its constants, and its arguments."""
        if self._takes_constants:
            return jaxprs.with_constants(self.program, operands)
        return jaxprs.opened(self.program), operands

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        program, arguments = self.split(operands)
        return list(jax.core.eval_jaxpr(*program, *arguments))

    def _bind_wide(self, operands: Sequence[Any]) -> list[Any]:
        return self._widening.program(*self.split(operands))


class EquationOp(Compiled):
    """All equations with one `key_of` share one, and so one compilation."""

    def __init__(self, equation: Any, widening: Widening | None = None) -> None:
        super().__init__(equation.primitive.name, equation, equation.invars, widening or Widening())
        self.equation, self.is_random = equation, self.name == "random_bits"
        self.adds, given = self.name in ("scatter-add", "scatter-sub"), equation.params.items()
        self.params = {key: _plain(value) for key, value in given if value is not None and key != "weak_type"}
        is_float_cast = self.is_cast and all(map(_is_real, (*self.types, *self.result_types)))
        is_move = self.name in (*_SAME, "stack", "unstack", *truths.MOVES) and self.name != "select_n"
        self.role = Role.MOVE if is_move or is_float_cast else Role.COMPUTE
        self.only_copies = self.name in (*_LOOKUPS, "dynamic_update_slice", "scatter", "pad", "select_n")
        self._ahead: Callable[[], Any] | None = None
        self._text = ""

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        return jaxprs.bind(self.equation, operands)

    def _alone(self, *arrays: Any) -> list[Any]:
        if self.name == "div":
            # XLA fuses a broadcast and a division into a multiplication, which is no fault of the kernel's.
            arrays = tuple(lax.optimization_barrier(jnp.broadcast_arrays(*arrays)))
        return self.on_bits(*arrays)

    @cached_property
    def _jitted(self) -> Any:
        return jax.jit(self._alone)

    def _kernel(self) -> Any:
        return self._ahead() if self._ahead else self._jitted

    # In float64.

    def expectation(self) -> Expectation | None:
        return self._expectation

    @cached_property
    def _expectation(self) -> Expectation | None:
        if self.has_keys:
            return None
        return truths.expectation_of(self.name, self.params, self.types, dtype_of(self.result_types[0]))

    @cached_property
    def _numpy_form(self) -> Callable[..., Array] | None:
        return None if self.has_keys else numpy_form(self.name, self.params, self.types, self.result_types[0])

    def wide(self, operands: Sequence[Any]) -> list[Any] | None:
        if not (self.is_on_arrays and self.result_types):
            return None
        if self.name in _OPAQUE and not program_inside(self.equation):
            return None
        if self.name in truths.MOVES and not self.has_keys:
            return truths.moved(self.name, self.params, of_one_width(operands))
        if self.name in _SAME or (self.is_cast and self.role is Role.MOVE):
            return list(operands)
        with np.errstate(all="ignore"):
            return [self._numpy_form(*operands)] if self._numpy_form else self.rerun(operands)

    def rerun(self, operands: Sequence[Any]) -> list[Any] | None:
        """The results of the primitive's own lowering in float64."""
        release_stowed(trims=is_large(operands, []))
        stays = range(len(operands) if self.name in _LOOKUPS else self._widens_on_device(operands))
        return self._in_xla([one if at in stays else _aligned_wide(one) for at, one in enumerate(operands)])

    def _bind_wide(self, operands: Sequence[Any]) -> list[Any]:
        given = operands if self.name in _LOOKUPS else list(map(to_wide, operands))
        return self._widening.equation(self.equation, given)

    def _widens_on_device(self, operands: Sequence[Array]) -> bool:
        """Whether a scatter can write into the wide copy of its large table. XLA would flush a subnormal."""
        if not (self.name.startswith("scatter") and is_large(operands[:1], [])):
            return False
        pieces = (piece for (piece,) in in_pieces(operands[0]) if piece.any())
        return not any(dtype_of(piece).is_subnormal(widen(piece)).any() for piece in pieces)

    def references(self, operands: Sequence[Any]) -> list[Any]:
        if not truths.has_unique_result(self.name):
            return []
        if function := sum_of(self.name, self.params, operands, self.result_types[0]):
            release_stowed(trims=is_large(operands, []))
            with np.errstate(all="ignore"):
                return [function(*operands)]
        return self.rerun(operands) or []

    # Other forms of it.

    def cut_on(self, chip: str) -> Cut | None:
        return cut_of(self.equation, chip)

    def with_cut(self, cut: Cut | None) -> Op:
        return EquationOp(with_cut(self.equation, cut)) if self.name in PRODUCTS else self

    def with_params(self, /, **params: Any) -> Op:
        return EquationOp(self.equation.replace(params={**self.equation.params, **params}))

    # Compiling and exporting.

    @cached_property
    def _shapes(self) -> list[Any]:
        shapes = (jax.ShapeDtypeStruct(one.shape, one.dtype) for one in self.types)
        return [jax.eval_shape(jax.random.key_data, one) if jaxprs.is_key(one) else one for one in shapes]

    def _lowered(self) -> Any:
        """It lowers a function of its own, with which JAX frees the result. That takes a megabyte."""
        with jax.enable_x64(self.x64):
            lowered = jax.jit(partial(self._alone)).lower(*self._shapes)
        self._text = lowered.as_text()
        return lowered

    def compile_ahead(self, compiler: Compiler | None) -> None:
        """Without a compiler, it frees what was compiled."""
        self._ahead = compiler.ahead(self._lowered()) if compiler else None

    @cached_property
    def exported(self) -> tuple[Array | None, str]:
        with jax.enable_x64(self.x64):
            return export_or_reason(self._alone, self._shapes)

    @cached_property
    def is_its_export(self) -> bool:
        artifact, _ = self.exported
        return artifact is not None and is_program(
            artifact.tobytes(), self._text or self._lowered().as_text()
        )

    @cached_property
    def is_repeatable(self) -> bool:
        return is_repeatable([self.equation])


def is_repeatable(equations: Sequence[Any]) -> bool:
    """Whether they have neither an effect nor a callback, at any depth."""
    inner = (
        one for outer in equations for body in jaxprs_in_params(outer.params) for one in jaxprs.nested(body)
    )
    return not any(
        jaxprs.has_effects(one) or one.primitive.name in jaxprs.CALLBACKS for one in (*equations, *inner)
    )


def key_of(equation: Any) -> Any:
    context = repr(equation.ctx)  # A `with` around a line can change its program, but not its parameters.
    types = ((getattr(one.aval, "shape", None), getattr(one.aval, "dtype", None)) for one in equation.invars)
    key = (equation.primitive, context, *equation.params.items(), *types)
    try:
        hash(key)
    except TypeError:
        return equation
    return key


def _plain(value: Any) -> Any:
    """A parameter as JSON. What has no such form is only named."""
    if isinstance(value, enum.Enum | np.dtype):
        return value.name
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def _is_real(aval: Any) -> bool:
    return jaxprs.is_inexact(aval) and aval.dtype.kind != "c"


def _aligned_wide(array: Array) -> Array:
    return array if array.dtype == wide_dtype(array.dtype) else aligned_copy(array, wide_dtype(array.dtype))
