"""Multiply-add, fused or not, and the polynomials that are made of it."""

from collections.abc import Sequence
from typing import Any

import gmpy2
import numpy as np
from jax import lax

from opdiff.cases import Array, Case
from opdiff.cases.dtypes import COMPLEX, INTEGERS, SIGNED_FLOATS
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.pointwise import ANY, pointwise, secondary, unary
from opdiff.ops.record import Variant
from opdiff.ops.shapes import UNARY, Shapes

_POLYNOMIAL_DTYPES = SIGNED_FLOATS + COMPLEX + INTEGERS
_lax_polynomial: Any = getattr(lax, "polynomial", None)


def _cancelling(a: Array, b: Array, c: Array, case: Case) -> tuple[Array, Array, Array]:
    """In `structured`, every other addend leaves only the product's rounding error."""
    if case.inputs != "structured":
        return a, b, c
    return a, b, np.where(np.arange(c.size).reshape(c.shape) % 2, c, -(a * b))


def _fma(a: Array, b: Array, c: Array, case: Case) -> Array:
    if case.dtype.bits == 64:
        return np.asarray(np.frompyfunc(gmpy2.ieee(64).fma, 3, 1)(a, b, c), np.float64)
    # The product is exact. The sum is rounded to odd, so that rounding it again gives no false tie.
    product = a * b
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    inexact_and_even = (np.abs(lost) > 0) & (total.view(np.int64) % 2 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _fmuladd(a: Array, b: Array, c: Array) -> Truth:
    return Truth(a * b + c, scale=magnitudes(a * b) + magnitudes(c), terms=2)


def _horner(x: Any, coefficients: Sequence[int]) -> Any:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _polynomial(x: Array, coefficients: Sequence[int], unroll: int | None = None) -> Truth:
    size = magnitudes(x).astype(np.longdouble)
    # Each step of Horner's rule rounds twice.
    terms = 2 * (len(coefficients) - 1)
    return Truth(_horner(x, coefficients), scale=_horner(size, coefficients), terms=terms)


def _degree(name: str, coefficients: tuple[int, ...], **params: int) -> Variant:
    variant = Variant(name, {"coefficients": coefficients, **params}, shapes=Shapes(UNARY.quick))
    return secondary(variant, _POLYNOMIAL_DTYPES)


# The coefficients are exact in every dtype.
_CUBIC = (1, 3, 3, 1)
_TWELFTH = (1, 2, 3, 4, 0, 1, 6, 2, 1, 3, 0, 2, 1)
_FIELDS: dict[str, Any] = {
    "category": "basic",
    "operands": (ANY, ANY, ANY),
    "prepare": _cancelling,
    "in_grid": False,
}

OPS = (
    pointwise("fma", getattr(lax, "fma", None), torch=None, truth=_fma, rule=Rule.ROUNDED, **_FIELDS),
    pointwise(
        "fmuladd",
        getattr(lax, "fmuladd", None),
        torch=lambda torch, a, b, c: torch.addcmul(c, a, b),
        truth=_fmuladd,
        rule=Rule.SUM,
        dtypes=SIGNED_FLOATS,
        **_FIELDS,
    ),
    unary(
        "polynomial",
        _lax_polynomial
        and (lambda x, coefficients, unroll=None: _lax_polynomial(x, coefficients, unroll=unroll)),
        category="basic",
        in_grid=False,
        torch=lambda torch, x, coefficients, unroll=None: _horner(x, coefficients),
        truth=_polynomial,
        rule=Rule.SUM,
        dtypes=_POLYNOMIAL_DTYPES,
        variants=(
            Variant(params={"coefficients": _CUBIC}),
            _degree("scanned", _TWELFTH),
            _degree("unrolled", _TWELFTH, unroll=len(_TWELFTH)),
        ),
    ),
)
