"""Sigmoids: the error functions and the logistic."""

from functools import partial
from typing import Any

import gmpy2
import numpy as np
from jax import lax
from scipy import special

from opdiff.cases import UNIT, Array
from opdiff.ops import complex_truth, pointwise, thresholds

unary = partial(pointwise.unary, category="activation")
_monotonic = partial(unary, monotonic=True)


def _logistic(x: Array) -> Array:
    """SciPy's `expit` gives 0 where the result is subnormal."""
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _erfc(x: Array) -> Array:
    """Likewise its `erfc`."""
    return np.where(
        x > 26, special.erfcx(x) * np.exp(-np.square(x, dtype=np.longdouble)), special.erfc(x)
    ).astype(float)


def _erf_inv(y: Array) -> Array:
    """SciPy's loses the sign of a zero."""
    return np.asarray(np.copysign(special.erfinv(y), y))


def _exact_erf_inv(y: Any) -> Any:
    """Newton's method from SciPy's 15 digits. Each step doubles them."""
    x = gmpy2.mpfr(float(_erf_inv(np.array(float(y)))))
    if not gmpy2.is_regular(x):
        return x
    for _ in range(2):
        x -= (gmpy2.erf(x) - y) * gmpy2.exp(x * x) * gmpy2.sqrt(gmpy2.const_pi()) / 2
    return x


OPS = (
    _monotonic(
        "erf", lax.erf, torch="erf", truth=special.erf, exact="erf", edges=thresholds.gaussian, bounds=(-1, 1)
    ),
    _monotonic(
        "erfc", lax.erfc, torch="erfc", truth=_erfc, exact="erfc", edges=thresholds.gaussian, bounds=(0, 2)
    ),
    _monotonic("erf_inv", lax.erf_inv, torch="erfinv", truth=_erf_inv, exact=_exact_erf_inv, domain=UNIT),
    _monotonic(
        "logistic",
        lax.logistic,
        category="normalization",
        torch="sigmoid",
        truth=_logistic,
        exact=lambda x: 1 / (1 + gmpy2.exp(-x)),
        on_complex=complex_truth.LOGISTIC,
        edges=thresholds.sigmoid,
        bounds=(0, 1),
    ),
)
