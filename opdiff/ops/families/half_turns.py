"""IEEE 754's trigonometry in units of pi. PyTorch has none of it."""

from typing import Any

import gmpy2
import numpy as np
from jax import lax

from opdiff.cases import UNIT, Array
from opdiff.ops import thresholds
from opdiff.ops.pointwise import binary, unary
from opdiff.ops.record import Function, Op


def _sine_angle(x: Array) -> Array:
    """The angle in [-1/2, 1/2] that has the same sine, with no rounding. A zero has the sign of x."""
    whole = np.rint(x)
    angle = np.where(whole % 2 == 0, x - whole, whole - x)
    return np.where(angle == 0, np.copysign(0.0, x), angle)


def _cosine_angle(x: Array) -> Array:
    """The angle in [-1/2, 1/2] whose sine is the cosine of x. It is exact near the roots, which are +0."""
    return np.asarray(0.5 - np.abs(x - 2 * np.rint(x / 2)))


def _sine_of(angle: Function) -> tuple[Function, Function]:
    return (
        lambda x: np.sin(np.pi * angle(x)),
        lambda x: gmpy2.sin(gmpy2.const_pi() * float(angle(np.array(float(x))))),
    )


_SIN, _EXACT_SIN = _sine_of(_sine_angle)
_COS, _EXACT_COS = _sine_of(_cosine_angle)


def _forward(name: str, truth: Function, exact: Function, **fields: Any) -> Op:
    fields |= {"truth": truth, "exact": exact, "edges": thresholds.halves}
    return unary(name, getattr(lax, name, None), category="exp_trig", in_grid=False, torch=None, **fields)


def _inverse(make: Function, name: str, in_radians: Function, **fields: Any) -> Any:
    exact = getattr(gmpy2, name.removesuffix("pi"))
    return make(
        name,
        getattr(lax, name, None),
        category="exp_trig",
        in_grid=False,
        torch=None,
        truth=lambda *operands: in_radians(*operands) / np.pi,
        exact=lambda *scalars: exact(*scalars) / gmpy2.const_pi(),
        **fields,
    )


OPS = (
    _forward("sinpi", _SIN, _EXACT_SIN, bounds=(-1, 1)),
    _forward("cospi", _COS, _EXACT_COS, bounds=(-1, 1)),
    # The quotient has the very signs that IEEE 754 gives to the roots and poles.
    _forward("tanpi", lambda x: _SIN(x) / _COS(x), lambda x: _EXACT_SIN(x) / _EXACT_COS(x)),
    _inverse(unary, "asinpi", np.arcsin, domain=UNIT, edges=(-0.5, 0.5), bounds=(-0.5, 0.5)),
    _inverse(unary, "acospi", np.arccos, domain=UNIT, edges=(-0.5, 0.5), bounds=(0, 1)),
    _inverse(unary, "atanpi", np.arctan, edges=thresholds.squaring, bounds=(-0.5, 0.5)),
    _inverse(binary, "atan2pi", np.arctan2, bounds=(-1, 1)),
)
