"""Arithmetic with a literal, an integer exponent or a wider result, each of which gets another kernel."""

import inspect
import operator
from typing import Any

import gmpy2
import numpy as np
from jax import lax

from opdiff.cases import DTYPES, POSITIVE, Case, Operand
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.judge import Rule, Truth
from opdiff.ops import thresholds
from opdiff.ops.pointwise import ANY, binary, pointwise, unary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import UNARY, Shapes, one_array

_SHAPES = Shapes(UNARY.quick, accepts=one_array)
_FIELDS: dict[str, Any] = {"category": "basic", "shapes": _SHAPES}
_lax_mul: Any = lax.mul


def _with_literal(name: str, function: Function, literals: dict[str, float], **fields: Any) -> Op:
    """Compilers rewrite x / 3 as a product and x ** 0.5 as a root. Each literal is exact in every dtype."""
    return unary(
        f"{name}_literal",
        lambda x, y: getattr(lax, name)(x, np.asarray(y, x.dtype)),
        torch=lambda torch, x, y: getattr(torch, name)(x, y),
        # NumPy has such shortcuts too, but not for an array.
        truth=lambda x, y: function(x, np.full_like(x, y)),
        exact=lambda x, y: function(x, gmpy2.mpfr(y)),
        dtypes=WIDE_FLOATS,
        main_dtypes=("float32",),
        variants=tuple(Variant(label, {"y": y}) for label, y in literals.items()),
        covers=(name,),
        **_FIELDS,
        **fields,
    )


def _base_and_count(case: Case) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, ANY), Operand(case.dims[0], DTYPES["int8"], ANY)]


OPS = (
    _with_literal(
        "div", operator.truediv, {"third": 3, "eighth": 8}, rule=Rule.ROUNDED, edges=thresholds.extremes
    ),
    _with_literal(
        "pow",
        operator.pow,
        {"root": 0.5, "inverse_root": -0.5, "square": 2, "cube": 3, "inverse": -1},
        domain=POSITIVE,
        edges=thresholds.squaring,
    ),
    # An int8 exponent is exact in each of these dtypes, to which `lax.pow` casts it.
    pointwise(
        "pow_int",
        lax.pow,
        torch="pow",
        truth=np.power,
        exact=operator.pow,
        operands=_base_and_count,
        dtypes=WIDE_FLOATS,
        main_dtypes=("float32",),
        covers=("pow",),
        **_FIELDS,
    ),
    binary(
        "mul_widening",
        (lambda x, y: _lax_mul(x, y, out_dtype=np.float32))
        if "out_dtype" in inspect.signature(lax.mul).parameters
        else None,
        torch=lambda torch, x, y: x.float() * y.float(),
        truth=lambda x, y: Truth(x * y, dtype="float32"),
        rule=Rule.ROUNDED,
        dtypes=("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"),
        variants=(Variant(),),
        covers=("mul",),
        **_FIELDS,
    ),
)
