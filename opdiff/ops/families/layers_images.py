"""Pooling and resizing of (batch, channel, height, width) images."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from opdiff.cases import Array, Items, Terms
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.folds import along, greatest
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import Shapes

_IMAGES = Shapes(("2x3x9x14",), ("1x1x3x3", "1x2x67x65"))
_ONE_IMAGE = Shapes(_IMAGES.quick)
_WINDOW_AXES = (-2, -1)


def _windows(x: Array, fill: float, size: int, stride: int, padding: int) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, (size, size), _WINDOW_AXES)[:, :, ::stride, ::stride]


def _pool(x: Any, identity: float, combine: Any, size: int, stride: int, padding: int) -> Any:
    pads = [(0, 0), (0, 0), (padding, padding), (padding, padding)]
    return lax.reduce_window(x, identity, combine, (1, 1, size, size), (1, 1, stride, stride), pads)


def _average_pool(x: Array, count_padding: bool, **window: int) -> Truth:
    count = _windows(np.ones_like(x), count_padding, **window).sum(_WINDOW_AXES)
    terms = _windows(x, 0, **window)
    scale = magnitudes(terms).sum(_WINDOW_AXES) / count
    return Truth(terms.sum(_WINDOW_AXES) / count, scale=scale, terms=window["size"] ** 2)


def _jax_average_pool(x: Any, count_padding: bool, **window: int) -> Any:
    count = window["size"] ** 2 if count_padding else _pool(jnp.ones_like(x), 0.0, lax.add, **window)
    return _pool(x, 0.0, lax.add, **window) / count


_PADDED = {"size": 3, "stride": 2, "padding": 1}
_TILED = {"size": 2, "stride": 2, "padding": 0}


def _resized(dims: Sequence[int], percent: int) -> tuple[int, ...]:
    return (*dims[:2], *(max(length * percent // 100, 1) for length in dims[2:]))


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _keys_cubic(distance: Array) -> Array:
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


_KERNELS = {"linear": (_triangle, 1), "cubic": (_keys_cubic, 2)}


def _axis_weights(old: int, new: int, method: str, antialias: bool, dtype: Any) -> tuple[Array, Array]:
    """The (new, old) matrix of weights, and how far each moves in proportion to the sample's position."""
    kernel, radius = _KERNELS[method]
    # In units of 1 / (2 new) of a pixel, every centre is an integer.
    centres = (2 * np.arange(new)[:, None] + 1) * old
    width = 2 * (max(old, new) if antialias else new)
    distance = np.abs(centres - (2 * np.arange(old) + 1) * new).astype(dtype) / width
    weights = kernel(distance)
    total = weights.sum(-1, keepdims=True)
    return weights / total, (distance <= radius) * (centres / width + radius) / total


def _apply(rows: Array, x: Array, columns: Array) -> Array:
    """rows @ x @ columns.T, in which a weight of zero ignores its pixel even if that is not finite."""
    for weights in (columns, rows):
        x = np.where(weights == 0, 0, x[..., None, :] * weights).sum(-1).swapaxes(-1, -2)
    return x


def _nearest(x: Array, dims: Sequence[int]) -> Truth:
    (rows, row_rest), (columns, column_rest) = (
        np.divmod((2 * np.arange(new) + 1) * old, 2 * new)
        for old, new in zip(x.shape[2:], dims[2:], strict=True)
    )
    between_two_pixels = (row_rest == 0)[:, None] | (column_rest == 0)
    return Truth(x[..., rows[:, None], columns], undefined=between_two_pixels, rule=Rule.EXACT)


def _resize(x: Array, method: str, antialias: bool, percent: int) -> Truth:
    dims = _resized(x.shape, percent)
    if method == "nearest":
        return _nearest(x, dims)
    (rows, row_moves), (columns, column_moves) = (
        _axis_weights(old, new, method, antialias, x.dtype)
        for old, new in zip(x.shape[2:], dims[2:], strict=True)
    )
    value, sizes = _apply(rows, x, columns), magnitudes(x)
    scale = _apply(row_moves, sizes, np.abs(columns)) + _apply(np.abs(rows), sizes, column_moves)
    # A pixel on the rim of the kernel has no weight, but a kernel may still read it.
    rim = np.isfinite(value) & (_apply(row_moves, ~np.isfinite(x), column_moves) > 0)
    terms = np.count_nonzero(rows, axis=1).max() + np.count_nonzero(columns, axis=1).max()
    return Truth(value, scale=magnitudes(value) + scale, terms=terms, undefined=rim)


def _torch_resize(torch: Any, x: Any, method: str, antialias: bool, percent: int) -> Any:
    mode = "nearest-exact" if method == "nearest" else f"bi{method}"
    return torch.nn.functional.interpolate(x, _resized(x.shape, percent)[2:], mode=mode, antialias=antialias)


def _resizing(name: str, method: str, percent: int, antialias: bool = False, **fields: Any) -> Variant:
    return Variant(name, {"method": method, "antialias": antialias, "percent": percent}, **fields)


OPS = (
    Op(
        name="max_pool",
        category="nn",
        jax=lambda x, **window: _pool(x, -np.inf, lax.max, **window),
        torch=lambda torch, x, size, stride, padding: torch.nn.functional.max_pool2d(
            x, size, stride, padding
        ),
        truth=lambda x, **window: greatest(along(_WINDOW_AXES), _windows(x, -np.inf, **window)),
        rule=Rule.EXACT,
        operands=(Items(),),
        dtypes=WIDE_FLOATS,
        shapes=_IMAGES,
        variants=(Variant(params=_PADDED), Variant("tiled", _TILED, shapes=_ONE_IMAGE)),
    ),
    Op(
        name="avg_pool",
        category="nn",
        jax=_jax_average_pool,
        torch=lambda torch, x, count_padding, size, stride, padding: torch.nn.functional.avg_pool2d(
            x, size, stride, padding, count_include_pad=count_padding
        ),
        truth=_average_pool,
        rule=Rule.SUM,
        operands=(Terms(),),
        dtypes=WIDE_FLOATS,
        shapes=_IMAGES,
        variants=(
            Variant(params={**_PADDED, "count_padding": True}),
            Variant("without_padding", {**_PADDED, "count_padding": False}, shapes=_ONE_IMAGE),
            Variant("tiled", {**_TILED, "count_padding": True}, shapes=_ONE_IMAGE),
        ),
    ),
    Op(
        name="resize",
        category="nn",
        jax=lambda x, method, antialias, percent: jax.image.resize(
            x, _resized(x.shape, percent), method, antialias
        ),
        torch=_torch_resize,
        truth=_resize,
        rule=Rule.COMPOSITE,
        operands=(Terms(),),
        dtypes=WIDE_FLOATS,
        shapes=_ONE_IMAGE,
        variants=(
            _resizing("linear", "linear", 250, shapes=Shapes(_IMAGES.quick, ("1x1x1x1", "1x1x67x33"))),
            _resizing("linear_down", "linear", 45),
            _resizing("linear_down_antialias", "linear", 45, antialias=True, quick=True),
            # PyTorch's cubic kernel is Keys' with a = -0.5, as JAX's is, only under `antialias`.
            _resizing("cubic", "cubic", 250, antialias=True),
            _resizing("cubic_down", "cubic", 45, antialias=True),
            _resizing("nearest", "nearest", 250),
            _resizing("nearest_down", "nearest", 45),
        ),
    ),
)
