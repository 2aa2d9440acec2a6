"""Exponentials, logarithms, roots and trigonometry."""

from functools import partial
from math import inf, pi
from typing import Any

import gmpy2
import numpy as np
from jax import lax

from opdiff.cases import POSITIVE, UNIT, Domain, Values
from opdiff.cases.stream import LN2
from opdiff.judge import Rule
from opdiff.ops import complex_truth as on_complex
from opdiff.ops import thresholds
from opdiff.ops.complex_truth import ComplexFunction
from opdiff.ops.pointwise import WITH_COMPLEX, binary, unary
from opdiff.ops.record import Function, Op

_ABOVE_MINUS_ONE = Domain(low=-1.0)
_PERIODIC = thresholds.quarter_turns
_LARGE = thresholds.together(thresholds.squaring, thresholds.extremes)


def _function(name: str, truth: Function, complex_function: ComplexFunction | None, **fields: Any) -> Op:
    """A function that has one name in `lax`, `torch` and `gmpy2`."""
    fields = {"torch": name, "exact": name, "truth": truth, "on_complex": complex_function, **fields}
    return unary(name, getattr(lax, name, None), category="exp_trig", **fields)


_monotonic = partial(_function, monotonic=True)


def _exact_exp2m1(x: Any) -> Any:
    return gmpy2.expm1(x * gmpy2.const_log2())


OPS = (
    _monotonic("exp", np.exp, on_complex.EXP, edges=thresholds.exponential, bounds=(0, inf)),
    _monotonic("exp2", np.exp2, on_complex.EXP2, edges=thresholds.binary_exponential, bounds=(0, inf)),
    _monotonic("expm1", np.expm1, on_complex.EXPM1, edges=thresholds.exponential, bounds=(-1, inf)),
    _monotonic(
        "exp2m1",
        lambda x: np.where(np.abs(x) < 1, np.expm1(x * LN2), np.exp2(x) - 1),
        None,
        torch=None,
        exact=_exact_exp2m1,
        in_grid=False,
        edges=thresholds.binary_exponential,
        bounds=(-1, inf),
    ),
    _monotonic("log", np.log, on_complex.LOG, domain=POSITIVE, edges=thresholds.extremes),
    _monotonic("log2", np.log2, on_complex.LOG2, in_grid=False, domain=POSITIVE, edges=thresholds.extremes),
    _monotonic("log1p", np.log1p, on_complex.LOG1P, domain=_ABOVE_MINUS_ONE, edges=(-2, -0.5, 0.5)),
    _monotonic(
        "log2p1",
        lambda x: np.log1p(x) / LN2,
        None,
        torch=None,
        exact=lambda x: gmpy2.log1p(x) / gmpy2.const_log2(),
        domain=_ABOVE_MINUS_ONE,
        edges=(-0.5, 0.5),
        in_grid=False,
    ),
    _monotonic(
        "sqrt",
        np.sqrt,
        on_complex.SQRT,
        domain=POSITIVE,
        edges=thresholds.extremes,
        rule=Rule.ROUNDED,
        main_dtypes=WITH_COMPLEX,
    ),
    # MPFR's own reciprocal square root of -0 is +inf, where IEEE 754 has -inf.
    _monotonic(
        "rsqrt",
        lambda x: 1 / np.sqrt(x),
        on_complex.RSQRT,
        exact=lambda x: 1 / gmpy2.sqrt(x),
        domain=POSITIVE,
        edges=thresholds.extremes,
    ),
    _monotonic("cbrt", np.cbrt, None, torch=None, edges=thresholds.extremes),
    _function("sin", np.sin, on_complex.SIN, edges=_PERIODIC, bounds=(-1, 1)),
    _function("cos", np.cos, on_complex.COS, edges=_PERIODIC, bounds=(-1, 1)),
    _function("tan", np.tan, on_complex.TAN, edges=_PERIODIC),
    _monotonic("asin", np.arcsin, on_complex.ASIN, domain=UNIT, edges=(-0.5, 0.5), bounds=(-pi / 2, pi / 2)),
    _monotonic("acos", np.arccos, on_complex.ACOS, domain=UNIT, edges=(-0.5, 0.5), bounds=(0, pi)),
    _monotonic("atan", np.arctan, on_complex.ATAN, edges=thresholds.squaring, bounds=(-pi / 2, pi / 2)),
    binary(
        "atan2",
        lax.atan2,
        category="exp_trig",
        torch="atan2",
        truth=np.arctan2,
        exact="atan2",
        on_complex=on_complex.ATAN2,
        bounds=(-pi, pi),
        left=Values(edges=thresholds.extremes),
    ),
    _monotonic("sinh", np.sinh, on_complex.SINH, edges=thresholds.hyperbolic),
    _monotonic("cosh", np.cosh, on_complex.COSH, edges=thresholds.hyperbolic, bounds=(1, inf)),
    _monotonic("tanh", np.tanh, on_complex.TANH, edges=thresholds.sigmoid, bounds=(-1, 1)),
    _monotonic("asinh", np.arcsinh, on_complex.ASINH, edges=_LARGE),
    _monotonic("acosh", np.arccosh, on_complex.ACOSH, domain=Domain(low=1.0), edges=_LARGE, bounds=(0, inf)),
    _monotonic("atanh", np.arctanh, on_complex.ATANH, domain=UNIT, edges=(-0.5, 0.5)),
)
