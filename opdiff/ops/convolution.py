"""The geometry of a convolution, and its value in NumPy and in PyTorch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opdiff.cases import Array, Dims
from opdiff.ops.contraction import contract

Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Geometry:
    """The arguments of `conv_general_dilated`, settled for operands that have their channels first."""

    window: Dims
    strides: Dims
    pads: Pads
    lhs_dilation: Dims
    rhs_dilation: Dims

    @classmethod
    def of(
        cls,
        image: Dims,
        window: Dims,
        window_strides: Dims | None = None,
        padding: str | Pads = "SAME",
        lhs_dilation: Dims | None = None,
        rhs_dilation: Dims | None = None,
        **_: Any,
    ) -> "Geometry":
        ones = (1,) * len(window)
        strides, rhs_dilation = window_strides or ones, rhs_dilation or ones
        if isinstance(padding, str):
            axes = zip(image, dilated(window, rhs_dilation), strides, strict=True)
            padding = tuple(named_pads(padding, *axis) for axis in axes)
        return cls(tuple(window), strides, padding, lhs_dilation or ones, rhs_dilation)

    def windows(self, lhs: Array) -> Array:
        """A view of what each window sees, with axes batch, channel, output position and the window's."""
        rank = len(self.window)
        spread = np.zeros((*lhs.shape[:2], *dilated(lhs.shape[2:], self.lhs_dilation)), lhs.dtype)
        spread[_every(self.lhs_dilation)] = lhs
        padded = np.pad(spread, [(0, 0), (0, 0), *np.maximum(self.pads, 0)])
        crops = zip(np.minimum(self.pads, 0), padded.shape[2:], strict=True)
        kept: tuple[Any, ...] = (..., *(slice(-low, length + high) for (low, high), length in crops))
        spatial = tuple(range(2, 2 + rank))
        views = sliding_window_view(padded[kept], dilated(self.window, self.rhs_dilation), spatial)
        return views[_every(self.strides + self.rhs_dilation)]

    def patches(self, lhs: Array) -> Array:
        """What each window sees, with axes batch, channel, place in the window, and output position."""
        views = self.windows(lhs)
        flat = views.reshape(*views.shape[: 2 + len(self.window)], math.prod(self.window))
        return np.moveaxis(flat, -1, 2)

    def convolve(self, lhs: Array, rhs: Array, groups: int = 1) -> Array:
        patches = self.patches(lhs)
        batch, places = len(lhs), patches.shape[3:]
        kernels = rhs.reshape(groups, len(rhs) // groups, -1)
        columns = patches.reshape(batch, groups, kernels.shape[-1], math.prod(places))
        return contract("ngkp,gok->ngop", columns, kernels).reshape(batch, len(rhs), *places)

    def torch_padded(self, torch: Any, lhs: Any) -> tuple[Any, Dims]:
        """The image with whatever PyTorch's kernels cannot add themselves, and the padding left to them."""
        if max(self.lhs_dilation) > 1:
            spread = lhs.new_zeros((*lhs.shape[:2], *dilated(lhs.shape[2:], self.lhs_dilation)))
            spread[_every(self.lhs_dilation)] = lhs
            lhs = spread
        if all(0 <= low == high for low, high in self.pads):
            return lhs, tuple(low for low, _ in self.pads)
        return torch_pad(torch, lhs, self.pads), (0,) * len(self.pads)


def torch_pad(torch: Any, array: Any, pads: Pads) -> Any:
    return torch.nn.functional.pad(array, [side for pair in reversed(pads) for side in pair])


def dilated(lengths: Dims, dilation: Dims) -> Dims:
    return tuple((length - 1) * step + 1 for length, step in zip(lengths, dilation, strict=True))


def named_pads(name: str, length: int, reach: int, stride: int) -> tuple[int, int]:
    if name == "VALID":
        return 0, 0
    total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
    fewer, more = total // 2, total - total // 2
    return (more, fewer) if name == "SAME_LOWER" else (fewer, more)


def channels_first(layout: tuple[str, str, str] | None, rank: int) -> list[list[int]]:
    """The transpositions that bring image, kernel and result from `layout` to NC..., OI... and NC..."""
    if layout is None:
        return [list(range(rank))] * 3
    spatial = [axis for axis in layout[1] if axis not in "OI"]
    leading = zip(layout, ("NC", "OI", "NC"), strict=True)
    return [[spec.index(axis) for axis in (*first, *spatial)] for spec, first in leading]


def _every(steps: Dims) -> tuple[Any, ...]:
    return (..., *(slice(None, None, step) for step in steps))
