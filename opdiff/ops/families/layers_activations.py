"""The activation functions of `jax.nn`, against `torch.nn.functional`."""

import math
from typing import Any

import gmpy2
import jax
import numpy as np
from scipy import special

from opdiff.cases import Array, DType
from opdiff.cases.dtypes import SIGNED, SIGNED_FLOATS, WIDE_FLOATS
from opdiff.cases.stream import LN2
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.extrema import maximum
from opdiff.ops.pointwise import unary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import UNARY, Shapes

_SHAPES = Shapes(UNARY.quick, ("7", "scalar", "0"), accepts=UNARY.accepts)
_CUBIC = "0.044715"
_TORCH_SOFTPLUS_THRESHOLD = 20


def _composite(value: Array, sensitivity: Array, **fields: Any) -> Truth:
    """`sensitivity` is x dy/dx."""
    return Truth(value, scale=magnitudes(value) + magnitudes(sensitivity), **fields)


def _gated(x: Array, gate: Array, gate_slope: Array) -> Truth:
    """x times a gate. At -inf the limit is 0 and the documented formula gives NaN, so neither is wrong."""
    return _composite(x * gate, x * (gate + x * gate_slope), undefined=x == -np.inf)


def _logistic(x: Array) -> Array:
    """Unlike 1 / (1 + exp(-x)), this reaches the subnormals."""
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _silu(x: Array) -> Truth:
    return _gated(x, _logistic(x), _logistic(x) * _logistic(-x))


def _gelu(x: Array, approximate: bool) -> Truth:
    if not approximate:
        return _gated(x, special.ndtr(x), np.exp(-x * x / 2) / math.sqrt(2 * math.pi))
    # (1 + tanh(t)) / 2 is the logistic function of 2t, which does not cancel.
    factor, cubic = math.sqrt(8 / math.pi), float(_CUBIC) * x * x
    inner = factor * x * (1 + cubic)
    return _gated(x, _logistic(inner), _logistic(inner) * _logistic(-inner) * factor * (1 + 3 * cubic))


def _exact_gelu(x: Any, approximate: bool) -> Any:
    if not approximate:
        return x * gmpy2.erfc(-x / gmpy2.sqrt(2)) / 2
    return x / (1 + gmpy2.exp(-gmpy2.sqrt(8 / gmpy2.const_pi()) * (x + gmpy2.mpfr(_CUBIC) * x**3)))


def _softplus(x: Array) -> Truth:
    return _composite(np.logaddexp(x, 0), x * _logistic(x), disputed=x > _TORCH_SOFTPLUS_THRESHOLD)


def _thresholds(dtype: DType) -> tuple[float, ...]:
    """Where exp(x) overflows, underflows or is lost beside 1, and where doubling x overflows."""
    sizes = (math.frexp(dtype.largest)[1], -math.frexp(dtype.smallest_normal)[1] + 1, dtype.precision)
    return (*(sign * size * LN2 for size in sizes for sign in (1, -1)), dtype.largest / 2)


def _activation(name: str, function: Function, **fields: Any) -> Op:
    defaults = {"rule": Rule.COMPOSITE, "dtypes": WIDE_FLOATS, "edges": _thresholds}
    defaults["torch"] = f"nn.functional.{name}"
    return unary(name, function, category="nn", shapes=_SHAPES, **{**defaults, **fields})


OPS = (
    _activation(
        "relu",
        jax.nn.relu,
        truth=lambda x: maximum(x, np.zeros_like(x)),
        exact=lambda x: max(x, 0),
        rule=Rule.EXACT,
        dtypes=SIGNED_FLOATS + SIGNED,
        edges=(),
        monotonic=True,
    ),
    _activation(
        "gelu",
        jax.nn.gelu,
        torch=lambda torch, x, approximate: torch.nn.functional.gelu(
            x, approximate="tanh" if approximate else "none"
        ),
        truth=_gelu,
        exact=_exact_gelu,
        variants=(Variant("erf", {"approximate": False}), Variant("tanh", {"approximate": True}, quick=True)),
    ),
    _activation("silu", jax.nn.silu, truth=_silu, exact=lambda x: x / (1 + gmpy2.exp(-x))),
    _activation(
        "softplus",
        jax.nn.softplus,
        truth=_softplus,
        exact=lambda x: (x if x > 0 else 0) + gmpy2.log1p(gmpy2.exp(-abs(x))),
    ),
)
