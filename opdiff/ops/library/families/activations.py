"""The elementwise functions of jax.nn, against torch.nn.functional."""

import math
from typing import Any

import numpy as np
from scipy import special

from opdiff.cases import POSITIVE, Array, Values
from opdiff.judge import Truth
from opdiff.ops import thresholds
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, elementwise
from opdiff.ops.record import Function, Op

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_SATURATING = Values(edges=thresholds.sigmoid)
_KINKED = Values(edges=(-3, 3, 6))
_SQUARED = Values(edges=thresholds.squaring)


def _activation(name: str, torch: str | None, truth: Function, x: Values = _SATURATING, **fields: Any) -> Op:
    twin = torch and f"nn.functional.{torch}"
    return elementwise(f"jax.nn.{name}", twin, x, truth=truth, **{"bound": Bound.BY_ELEMENT, **fields})


def _gated(x: Array, gate: Array) -> Truth:
    """At -inf the limit is 0 and the documented formula gives NaN, so neither is wrong."""
    return Truth(x * gate, undefined=x == -np.inf)


def _gelu(x: Array, approximate: bool = True) -> Truth:
    """(1 + tanh(t)) / 2 is the logistic function of 2t, which does not cancel."""
    inner = math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    return _gated(x, special.expit(inner) if approximate else special.ndtr(x))


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _celu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x / alpha))


def _hard_sigmoid(x: Array) -> Array:
    return np.clip(x + 3, 0, 6) / 6


def _soft_sign(x: Array) -> Truth:
    """At infinity the limit is 1 and the documented formula gives NaN."""
    return Truth(x / (np.abs(x) + 1), undefined=np.isinf(x))


def _squareplus(x: Array) -> Truth:
    """The two values at x and -x have the product 1, which avoids cancellation."""
    above = (np.abs(x) + np.hypot(x, 2)) / 2
    return Truth(np.where(x < 0, 1 / above, above), undefined=x == -np.inf)


def _sparse_plus(x: Array) -> Array:
    return np.where(x >= 1, x, np.maximum(x + 1, 0) ** 2 / 4)


def _log1mexp(x: Array) -> Truth:
    """It is documented as undefined below 0."""
    value = np.where(x < math.log(2), np.log(-np.expm1(-x)), np.log1p(-np.exp(-x)))
    return Truth(value, undefined=x < 0, signed_zero=False)


_TANH_FORM = Meaning(
    "JAX's default is the tanh form, and PyTorch's the exact one",
    "approximate=False",
    Call(shapes=("7",)),
    Call(lambda f, x: f(x, approximate=False)),
)
OPS = (
    _activation(
        "gelu", "gelu", _gelu, call=Call(torch=lambda f, x: f(x, approximate="tanh")), meanings=[_TANH_FORM]
    ),
    _activation("elu", "elu", _elu),
    # With its default of 1 it is elu.
    _activation("celu", "celu", _celu, call=lambda f, x: f(x, alpha=1.5)),
    _activation("selu", "selu", lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA)),
    _activation("mish", "mish", lambda x: _gated(x, np.tanh(np.logaddexp(x, 0)))),
    _activation("log_sigmoid", "logsigmoid", special.log_expit),
    _activation("log1mexp", None, _log1mexp, Values(POSITIVE, thresholds.sigmoid), bound=None),
    _activation("leaky_relu", "leaky_relu", lambda x: np.where(x >= 0, x, 0.01 * x), Values()),
    _activation(
        "relu6", "relu6", lambda x: Truth(np.clip(x, 0, 6), signed_zero=False), _KINKED, bound=Bound.EXACT
    ),
    _activation("hard_tanh", "hardtanh", lambda x: np.clip(x, -1, 1), Values(), bound=Bound.EXACT),
    _activation("hard_sigmoid", "hardsigmoid", _hard_sigmoid, _KINKED),
    _activation(
        "hard_silu", "hardswish", lambda x: _gated(x, _hard_sigmoid(x)), _KINKED, same=["jax.nn.hard_swish"]
    ),
    _activation("soft_sign", "softsign", _soft_sign, _SQUARED),
    _activation("squareplus", None, _squareplus, _SQUARED),
    _activation("sparse_plus", None, _sparse_plus, _SQUARED),
    _activation("sparse_sigmoid", None, lambda x: np.clip(x + 1, 0, 2) / 2, Values()),
)
SAME_AS = {
    "jax.nn.relu": "relu",
    "jax.nn.silu": "silu",
    "jax.nn.swish": "silu",
    "jax.nn.softplus": "softplus",
    "jax.nn.sigmoid": "logistic",
    "jax.nn.tanh": "tanh",
}
EXCLUDED = {"jax.nn.identity": "it returns its argument"}
