"""One equation of a jaxpr as a function of NumPy arrays in float64.

The common ones run in NumPy, since a search runs them many times and XLA would compile each shape.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special

from opdiff.cases import Array
from opdiff.model import jaxprs, truths
from opdiff.model.equation import stored_form
from opdiff.model.jaxprs import is_inexact, is_key, wide_dtype
from opdiff.model.wide import in_float64

Function = Callable[..., Sequence[Array]]
_SAME = ("reduce_precision", "sharding_constraint", "device_put", "name", "optimization_barrier")
_OPAQUE = ("pure_callback", "io_callback", "ffi_call", "pallas_call")
_ON_ANY: dict[str, Any] = {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply}
_ON_ANY |= {"neg": np.negative, "max": np.maximum, "min": np.minimum, "square": np.square}
_ON_ANY |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_ON_ANY |= {"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert}
_SAME_NAME = ("abs", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh")
_ON_FLOATS: dict[str, Any] = {name: getattr(np, name) for name in _SAME_NAME}
_ON_FLOATS |= {"div": np.divide, "pow": np.power, "rsqrt": lambda x: 1 / np.sqrt(x)}
_ON_FLOATS |= {"erf": special.erf, "erfc": special.erfc, "logistic": special.expit}
_REDUCERS: dict[str, Any] = {"reduce_sum": np.sum, "reduce_max": partial(np.max, initial=-np.inf)}
_MOST_WIDENED = 1 << 22


def widened(array: Array) -> Array:
    return array.astype(wide_dtype(array.dtype), copy=False)


def is_move(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return all(_is_real(one.aval) for one in (*equation.invars, *equation.outvars))
    return name in (*_SAME, "stack", "unstack") or (name in truths.MOVES and name != "select_n")


def _is_real(aval: Any) -> bool:
    return is_inexact(aval) and aval.dtype.kind != "c"


def in_numpy(equation: Any) -> Function | None:
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    avals = [one.aval for one in (*equation.invars, *equation.outvars)]
    if any(is_key(one) or one.dtype.kind == "c" for one in avals):
        return None
    if name in truths.MOVES:
        return partial(_moved, name, params)
    if name in _SAME or (name == "convert_element_type" and is_move(equation)):
        return lambda *arrays: arrays
    function: Any = _ON_ANY.get(name)
    if name == "convert_element_type" and _is_real(result):
        function = np.asarray
    elif all(map(_is_real, avals)):
        function = function or _ON_FLOATS.get(name)
        if name in _REDUCERS:
            function = partial(_REDUCERS[name], axis=tuple(params["axes"]))
        elif name == "integer_pow":
            function = lambda x: x ** params["y"]  # noqa: E731
        elif name == "dot_general":
            return lambda left, right: [_dot(left, right, params["dimension_numbers"])]
    dtype = wide_dtype(result.dtype)
    return function and (lambda *arrays: [np.asarray(function(*map(widened, arrays)), dtype)])


def _moved(name: str, params: Any, *arrays: Array) -> list[Array]:
    """Arrays of one dtype stay in it, so that a weight is only widened where it is used."""
    alike = len({one.dtype for one in arrays if is_inexact(one)}) < 2
    return truths.moved(name, params, arrays if alike else list(map(widened, arrays)))


def _dot(left: Array, right: Array, dimension_numbers: Any) -> Array:
    left, right, shape = truths.as_matrices(left, right, dimension_numbers)
    # A block of columns at a time, since the right operand may be all of an embedding table.
    left, step = widened(left), max(_MOST_WIDENED // max(math.prod(right.shape[:2]), 1), 1)
    blocks = [left @ widened(right[..., at : at + step]) for at in range(0, right.shape[2] or 1, step)]
    return (np.concatenate(blocks, -1) if blocks[1:] else blocks[0]).reshape(shape)


def in_xla(equation: Any, wide: bool) -> Function:
    """In the real dtypes unless `wide`. Random keys pass as their bits."""
    if wide and equation.primitive.name in _OPAQUE:
        raise NotImplementedError("it runs code that opdiff cannot widen")
    avals = [one.aval for one in equation.invars]
    # Moving elements needs no wider ones, and an embedding table is large.
    narrow = equation.primitive.name in ("gather", "dynamic_slice")

    @jax.jit
    def on_device(*arrays: Any) -> list[Any]:
        pairs = zip(arrays, avals, strict=True)
        operands = [
            jax.random.wrap_key_data(one, dtype=aval.dtype) if is_key(aval) else one for one, aval in pairs
        ]
        return (in_float64 if wide else jaxprs.bind)(equation, operands)

    def function(*arrays: Array) -> list[Array]:
        if wide:
            with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
                return list(map(stored_form, on_device(*(one if narrow else widened(one) for one in arrays))))
        reals = (
            one if is_key(aval) else one.astype(aval.dtype) for one, aval in zip(arrays, avals, strict=True)
        )
        return [widened(stored_form(one)) for one in on_device(*reals)]

    return function
