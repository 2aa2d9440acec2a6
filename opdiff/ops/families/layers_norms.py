"""Means, variances and the normalisations that are built on them, along the last axis.

Each truth's `scale` is |y| + sum |x dy/dx|, from the derivative written beside it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import Array, Case, Operand, Terms
from opdiff.cases.dtypes import COMPLEX, WIDE_FLOATS
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import LAST_AXIS, Shapes

_EPSILON = 1e-5
_ROWS = replace(LAST_AXIS, grid=())
_SQUARED = Terms(degree=2)
# JAX's type stub lacks the `algorithm` parameter.
_standardize: Function = jax.nn.standardize


def _row_mean(x: Array) -> Array:
    return np.asarray(x.mean(-1, keepdims=True))


def _mean(x: Array) -> Truth:
    return Truth(x.mean(-1), scale=magnitudes(x).mean(-1), terms=x.shape[-1])


def _variance(x: Array, ddof: int, case: Case) -> Truth:
    """dy/dx_j is 2 (x_j - mean) / n."""
    centred, count = x - _row_mean(x), x.shape[-1] - ddof
    value = (centred * centred).sum(-1) / count
    # In a constant row the derivative is 0, and the square of the mean's own rounding is all the error.
    moves = 2 * np.abs(x * centred) + case.dtype.roundoff * x * x
    return Truth(value, scale=magnitudes(value) + magnitudes(moves).sum(-1) / count, terms=x.shape[-1])


def _normalised(x: Array, weight: Any = 1, bias: Any = 0, *, centre: bool = True) -> Truth:
    """With z = (x - mean) / s, dz_i/dx_j is ([i = j] - 1 / n - z_i z_j / n) / s. RMS norm has no 1 / n."""
    centred = x - _row_mean(x) if centre else x
    spread = np.sqrt(_row_mean(centred * centred) + _EPSILON)
    z = centred / spread
    moves = (np.abs(x) + centre * _row_mean(np.abs(x)) + np.abs(z) * _row_mean(np.abs(z * x))) / spread
    value = z * weight + bias
    scale = magnitudes(value) + magnitudes((moves + np.abs(z)) * weight) + np.abs(bias)
    return Truth(value, scale=scale, terms=x.shape[-1])


def _rows_and(vectors: int) -> Function:
    def operands(case: Case) -> Sequence[Operand]:
        (dims,) = case.dims
        return [Operand(one, case.dtype, _SQUARED) for one in (dims, *[dims[-1:]] * vectors)]

    return operands


def _layer(name: str, function: Function, **fields: Any) -> Op:
    defaults = {"rule": Rule.COMPOSITE, "operands": (_SQUARED,), "dtypes": WIDE_FLOATS}
    return Op(name=name, category="nn", jax=function, shapes=_ROWS, **{**defaults, **fields})


def _torch_layer_norm(torch: Any, x: Any, *affine: Any) -> Any:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], *affine, eps=_EPSILON)


OPS = (
    _layer(
        "mean",
        lambda x: jnp.mean(x, -1),
        torch=lambda torch, x: torch.mean(x, -1),
        truth=_mean,
        rule=Rule.SUM,
        operands=(Terms(),),
        dtypes=WIDE_FLOATS + COMPLEX,
    ),
    _layer(
        "variance",
        lambda x, ddof: jnp.var(x, -1, ddof=ddof),
        torch=lambda torch, x, ddof: torch.var(x, -1, correction=ddof),
        truth=_variance,
        variants=(Variant(params={"ddof": 0}), Variant("unbiased", {"ddof": 1}, shapes=Shapes(("33x7",)))),
    ),
    _layer(
        "layer_norm",
        lambda x, weight, bias: _standardize(x, epsilon=_EPSILON, algorithm="stable") * weight + bias,
        torch=_torch_layer_norm,
        truth=_normalised,
        operands=_rows_and(vectors=2),
        notes="jax.nn.standardize with the two-pass variance, then a weight and a bias",
    ),
    _layer(
        "standardize",
        lambda x: _standardize(x, epsilon=_EPSILON),
        torch=_torch_layer_norm,
        truth=_normalised,
        notes="jax.nn.standardize with its default variance, mean(x^2) - mean(x)^2",
    ),
    _layer(
        "rms_norm",
        lambda x, weight: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + _EPSILON) * weight,
        torch=lambda torch, x, weight: torch.nn.functional.rms_norm(x, x.shape[-1:], weight, _EPSILON),
        truth=lambda x, weight: _normalised(x, weight, centre=False),
        operands=_rows_and(vectors=1),
    ),
)
