"""Convolutions, window sums and scatter-adds in NumPy, from their equations' plain parameters.

A rerun in float64 would share a fault of their lowering.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.judge import magnitudes
from opdiff.ops.convolution import Geometry

Params = Mapping[str, Any]
Sum = Callable[..., Array]


def _convolution(params: Params, image: Array, kernel: Array, *bias: Array) -> Array:
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    image, kernel = image.transpose(image_axes), widen(kernel).transpose(kernel_axes)
    keys = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    geometry = Geometry(kernel.shape[2:], *(tuple(params[key]) for key in keys))
    if (groups := params["batch_group_count"]) > 1:  # They are groups of features that lie along the batch.
        parts = image.reshape(groups, -1, *image.shape[1:]).swapaxes(0, 1)
        image = parts.reshape(len(parts), -1, *image.shape[2:])
    # One image at a time, since its patches are many times its size.
    results = [
        geometry.convolve(widen(one[None]), kernel, groups * params["feature_group_count"]) for one in image
    ]
    by_channel = sum(widen(one).reshape(-1, *[1] * (image.ndim - 2)) for one in bias)
    return (np.concatenate(results) + by_channel if bias else np.concatenate(results)).transpose(
        np.argsort(result_axes)
    )


def _window_sum(params: Params, x: Array) -> Array:
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    windows = Geometry(*(tuple(params[key]) for key in keys)).windows(widen(x)[None, None])[0, 0]
    return np.asarray(windows.sum(tuple(range(x.ndim, windows.ndim))))


def _scatter_add(params: Params, table: Array, indices: Array, updates: Array) -> Array:
    window_axes, inserted, indexed, batched, batched_indices = params["dimension_numbers"]
    places = indices.shape[:-1]
    updates = np.moveaxis(widen(updates), window_axes, range(len(places), updates.ndim))
    grid = np.indices(updates.shape, sparse=True)
    offsets, index, is_inside = iter(grid[len(places) :]), [], np.True_
    for axis, length in enumerate(table.shape):
        offset = np.zeros((), int) if axis in (*inserted, *batched) else next(offsets)
        start = grid[batched_indices[batched.index(axis)]] if axis in batched else np.zeros((), int)
        if axis in indexed:
            start = (
                indices[..., indexed.index(axis)].astype(np.int64).reshape(places + (1,) * len(window_axes))
            )
        inside = np.clip(start, 0, length - offset.size)
        is_inside = is_inside & ((inside == start) | (params["mode"] == "CLIP"))
        index.append(np.broadcast_to(inside + offset, updates.shape))
    result = table.astype(updates.dtype)
    np.add.at(result, tuple(index), np.where(is_inside, updates, 0))
    return result


_SUMS: dict[str, Sum] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _window_sum,
    "scatter-add": _scatter_add,
}


def sum_of(primitive: str, params: Params, operands: Sequence[Array], result: Any) -> Sum | None:
    """The equation as a function in float64, if it is one of these on floats. `result` has its shape."""
    if primitive == "conv_general_dilated" and "dimension_numbers" not in params:
        return None
    if primitive not in _SUMS or not (dtype_of(operands[0]).is_inexact and operands[0].ndim):
        return None
    is_empty = 0 in result.shape or any(one.size == 0 for one in operands)
    return None if is_empty else partial(_SUMS[primitive], params)


def window_terms(primitive: str, params: Params, operands: Sequence[Array]) -> int:
    """How many terms make each result of a convolution or a window sum, and 1 for any other equation."""
    if primitive == "conv_general_dilated" and "dimension_numbers" in params:
        return operands[1].size // max(operands[1].shape[params["dimension_numbers"][1][0]], 1)
    return math.prod(params["window_dimensions"]) if primitive == "reduce_window_sum" else 1


def scale_and_terms(function: Sum, operands: Sequence[Array]) -> tuple[Array, Array]:
    """For each element of the result: the sum of its terms' sizes, and the number of those that are not 0."""

    def of(change: Callable[[Array], Array]) -> Array:
        return function(*(change(widen(one)) if dtype_of(one).is_inexact else one for one in operands))

    with np.errstate(all="ignore"):
        return of(magnitudes), np.maximum(of(lambda values: (values != 0) * 1.0), 1)
