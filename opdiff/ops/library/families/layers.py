"""The functions of jax.nn that combine elements, and the layers of PyTorch that JAX's users write out."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from opdiff.cases import Array, Case, Indices, Terms
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.families import layers_softmax
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

_ROWS = ("4x6", "3x1030")
_LAYOUTS = ("transposed", "strided")
_SQUARED = Terms(degree=2)
_EPSILON = 1e-5
_CLASSES = 7
_LARGE = f"1x{2**24}"
_TRUTHS: dict[str, Any] = {op.name: op.truth for op in layers_softmax.OPS}


def _rows(f: Function, x: Any) -> Any:
    return f(x, -1)


def _without_axis(f: Function, x: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return f(x)


def _softmax(name: str) -> Op:
    axis = Meaning(
        "given no axis, JAX takes the last one, and PyTorch axis 1 (axis 0 of a 3-dimensional array)",
        "axis=1",
        Call(torch=_without_axis, shapes=("2x3x2x4",)),
        Call(lambda f, x: f(x, axis=1)),
    )
    return function(
        f"jax.nn.{name}",
        f"nn.functional.{name}",
        _rows,
        truth=lambda x, axis=-1: _TRUTHS[name](x, axis),
        shapes=_ROWS,
        layouts=_LAYOUTS,
        meanings=[axis],
    )


def _logsumexp(x: Array, axis: int) -> Array:
    """The largest term is kept apart, so that the others are not lost beside it."""
    top = x.max(axis, keepdims=True)
    terms = np.exp(x - top)
    np.put_along_axis(terms, x.argmax(axis, keepdims=True), 0, axis)
    return np.where(np.isinf(top), top, top + np.log1p(terms.sum(axis, keepdims=True))).squeeze(axis)


def _glu(x: Array) -> Array:
    values, gates = np.split(x, 2, -1)
    return np.asarray(values * special.expit(gates))


def _attention(*operands: Array) -> Truth:
    case = Case("attention", "default", "float32", "scalar", "normal")
    truth: Truth = _TRUTHS["attention"](*operands, is_causal=False, case=case)
    return truth


def _heads_first(f: Function, *operands: Any) -> Any:
    result = f(*(one.swapaxes(1, 2) for one in operands))
    if not isinstance(result, Truth):
        return result.swapaxes(1, 2)
    arrays = {name: getattr(result, name).swapaxes(1, 2) for name in ("value", "scale", "undefined")}
    return replace(result, **arrays)


def _standardized(x: Array, axes: Sequence[int] = (-1,)) -> Truth:
    """With z = (x - mean) / s, dz_i/dx_j is ([i = j] - 1 / n - z_i z_j / n) / s."""
    mean = partial(np.mean, axis=tuple(axes), keepdims=True)
    centred = x - mean(x)
    spread = np.sqrt(mean(centred * centred) + _EPSILON)
    z = centred / spread
    moves = (np.abs(x) + mean(np.abs(x)) + np.abs(z) * mean(np.abs(z * x))) / spread
    return Truth(z, magnitudes(z) + magnitudes(moves), terms=x.size // spread.size)


def _two_pass(x: Any, axes: Sequence[int]) -> Any:
    """In float32 whatever the dtype, as Flax and PyTorch do."""
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(axes, keepdims=True)
    return (centred * lax.rsqrt((centred * centred).mean(axes, keepdims=True) + _EPSILON)).astype(x.dtype)


def _in_groups(standardize: Function, x: Any, groups: int) -> Any:
    result = standardize(x.reshape(len(x), groups, -1), (-1,))
    if not isinstance(result, Truth):
        return result.reshape(x.shape)
    return replace(result, value=result.value.reshape(x.shape), scale=result.scale.reshape(x.shape))


def _image_norm(name: str, call: Call | Function, small: str, ours: Function, truth: Function) -> Op:
    return function(
        f"nn.{name}",
        f"nn.functional.{name}",
        call,
        jax=ours,
        truth=truth,
        operands=(_SQUARED,),
        shapes=(small, "1x8x64x64"),
        layouts=("channels_last", "strided"),
    )


def _along_axes(name: str, call: Call, axes: tuple[int, ...]) -> Op:
    return _image_norm(
        name, call, "2x2x2x3", partial(_two_pass, axes=axes), partial(_standardized, axes=axes)
    )


def _unit(xp: Any, x: Any, least: float) -> Any:
    """The rows over their lengths. The limit goes under the root, whose slope at 0 is infinite."""
    return x / xp.sqrt(xp.maximum((x * x).sum(1, keepdims=True), least * least))


def _normalize(x: Any) -> Any:
    return _unit(jnp, x.astype(jnp.float32), 1e-12).astype(x.dtype)


def _cosine(x: Any, y: Any) -> Any:
    first, second = (_unit(jnp, one.astype(jnp.float32), 1e-8) for one in (x, y))
    return (first * second).sum(1).astype(x.dtype)


def _true_cosine(x: Array, y: Array) -> Truth:
    terms = _unit(np, x, 1e-8) * _unit(np, y, 1e-8)
    return Truth(terms.sum(1), 2 * magnitudes(terms).sum(1), terms=x.shape[1])


_HEADS = Meaning(
    "JAX takes (batch, length, heads, width), and PyTorch (batch, heads, length, width)",
    "swapaxes(1, 2) on the query, the key, the value and the result",
    Call(),
    Call(_heads_first),
)


def _logmeanexp(x: Array, axis: int) -> Truth:
    """It is documented as a difference, so the rounding of log(n) counts even where the result is 0."""
    total, count = _logsumexp(x, axis), x.shape[axis]
    scale = magnitudes(total) + math.log(count)
    return Truth(total - math.log(count), scale, count, rule=Rule.COMPOSITE)


OPS = (
    _softmax("softmax"),
    _softmax("log_softmax"),
    function(
        "jax.nn.logsumexp", "logsumexp", _rows, truth=_logsumexp, shapes=_ROWS, layouts=_LAYOUTS, large=_LARGE
    ),
    function("jax.nn.logmeanexp", None, _rows, truth=_logmeanexp),
    function("jax.nn.glu", "nn.functional.glu", truth=_glu, shapes=_ROWS),
    function(
        "jax.nn.one_hot",
        "nn.functional.one_hot",
        Call(lambda f, x: f(x, _CLASSES), lambda f, x: f(x.long(), _CLASSES).float()),
        truth=lambda x, classes: Truth(np.eye(classes)[x], dtype="float32"),
        # PyTorch refuses an index that is out of range.
        operands=(Indices(_CLASSES, may_stray=False),),
        dtypes=("int32",),
        bound=Bound.EXACT,
        differentiable=False,
    ),
    # The op `attention` has the other dtypes and the masks.
    function(
        "jax.nn.dot_product_attention",
        "nn.functional.scaled_dot_product_attention",
        Call(torch=_heads_first),
        truth=_attention,
        operands=(_SQUARED,) * 3,
        shapes=("1x3x2x2",),
        dtypes=("float32",),
        layouts=("transposed",),
        meanings=[_HEADS],
    ),
    function(
        "jax.nn.standardize",
        "nn.functional.layer_norm",
        Call(torch=lambda f, x: f(x, x.shape[-1:])),
        truth=_standardized,
        operands=(_SQUARED,),
        shapes=_ROWS,
        layouts=_LAYOUTS,
    ),
    _image_norm(
        "group_norm",
        lambda f, x: f(x, 2),
        "1x4x2x3",
        partial(_in_groups, _two_pass),
        partial(_in_groups, _standardized),
    ),
    _along_axes("batch_norm", Call(torch=lambda f, x: f(x, None, None, training=True)), (0, 2, 3)),
    _along_axes("instance_norm", Call(), (2, 3)),
    function(
        "nn.normalize",
        "nn.functional.normalize",
        jax=_normalize,
        truth=lambda x: _unit(np, x, 1e-12),
        operands=(_SQUARED,),
        shapes=_ROWS,
        layouts=_LAYOUTS,
    ),
    function(
        "nn.cosine_similarity",
        "nn.functional.cosine_similarity",
        jax=_cosine,
        truth=_true_cosine,
        operands=(_SQUARED,) * 2,
        shapes=("3x5", "3x1030"),
        layouts=_LAYOUTS,
    ),
)
EXCLUDED = {
    "jax.nn.get_scaled_dot_general_config": "it only makes a configuration",
    "jax.nn.scaled_matmul": "JAX cannot compile it for a CPU, so its record could not be checked",
    "jax.nn.scaled_dot_general": "it is dot_general, or with configs a quantisation that is not specified",
}
