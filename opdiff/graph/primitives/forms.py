"""A primitive as a NumPy function in float64, which needs no compiling for each shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from opdiff.cases import Array, dtype_of, widen
from opdiff.graph.op import wide_dtype, widened
from opdiff.graph.primitives import truths
from opdiff.graph.primitives.tiles import is_large, tiles
from opdiff.judge.truth import as_truths

_ON_ANY: dict[str, Any] = {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply}
_ON_ANY |= {"neg": np.negative, "max": np.maximum, "min": np.minimum, "square": np.square}
_ON_ANY |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_ON_ANY |= {"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert}
_ON_FLOATS: dict[str, Any] = {"div": np.divide, "pow": np.power, "exp": np.exp, "tanh": np.tanh}
_ON_FLOATS |= {"erf": special.erf, "erfc": special.erfc, "logistic": special.expit}
_REDUCERS: dict[str, Any] = {"reduce_sum": np.sum, "reduce_max": partial(np.max, initial=-np.inf)}


def numpy_form(
    primitive: str, params: truths.Params, operands: Sequence[Any], result: Any
) -> Callable[..., Array] | None:
    """The function for operands and a result of these shapes and dtypes, or None if there is none."""
    function = _function(primitive, params, operands, result)
    return function and partial(_in_tiles, function, primitive, params, result)


def _function(primitive: str, params: truths.Params, operands: Sequence[Any], result: Any) -> Any:
    """The commonest ones have a plain form, since a truth also works out its bounds."""
    dtypes = [dtype_of(one) for one in (*operands, result)]
    is_real = not any(one.is_complex for one in dtypes)
    if (
        is_real
        and primitive in _ON_ANY
        and all(one.is_inexact or one.bits >= 8 or one.name == "bool" for one in dtypes)
    ):
        return _ON_ANY[primitive]
    if not dtypes[-1].is_inexact:
        return None
    if primitive == "dot_general":
        return lambda left, right: truths.dot(widen(left), widen(right), params["dimension_numbers"])
    if is_real and primitive in _REDUCERS:
        return partial(_REDUCERS[primitive], axis=tuple(params["axes"]))
    if is_real and primitive in _ON_FLOATS:
        return _ON_FLOATS[primitive]
    expectation = truths.expectation_of(primitive, params, operands, dtypes[-1])
    return expectation and partial(_true_value, expectation)


def _true_value(expectation: Any, *operands: Array) -> Array:
    wide = list(map(widen, operands))
    return as_truths(expectation.truth(*(np.broadcast_arrays(*wide) if expectation.pointwise else wide)))[
        0
    ].value


def _in_tiles(function: Any, primitive: str, params: truths.Params, result: Any, *operands: Array) -> Array:
    dtype = wide_dtype(result.dtype)
    if not is_large(operands, [result]):
        return np.asarray(function(*map(widened, operands)), dtype)
    whole = np.empty(result.shape, dtype)
    for box, parts in tiles(result.shape, operands, truths.axes_of(primitive, params, operands)):
        whole[box] = function(*map(widened, parts))
    return whole
