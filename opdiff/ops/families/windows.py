"""Reductions over sliding windows."""

from typing import Any

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from opdiff.cases import Array, Case, Dims, Operand, widen
from opdiff.judge import Rule, Truth
from opdiff.ops import folds
from opdiff.ops.folds import KERNEL_DTYPES, ORDERED
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import Shapes

Padding = str | tuple[tuple[int, int], ...]

_PLAIN = {"window": (2, 3), "strides": (1, 1), "padding": "VALID", "holes": (1, 1), "dilation": (1, 1)}
_GEOMETRIES: dict[str, dict[str, Any]] = {
    "same": {"window": (3, 4), "strides": (2, 3), "padding": "SAME"},
    # The first window lies wholly in the padding.
    "padded": {"padding": ((2, 0), (1, 2))},
    "dilated": {"dilation": (2, 3), "strides": (1, 2), "padding": ((1, 1), (0, 2))},
    "base_dilated": {"holes": (2, 3), "padding": ((0, 1), (2, 0))},
}
_QUICK = {("max", "same"), ("min", "base_dilated"), ("add", "dilated")}
_IMAGE = Shapes(("9x37",), accepts=lambda dims: len(dims) == 1 and len(dims[0]) == 2 and min(dims[0]) >= 3)


def _pads(padding: Padding, length: int, reach: int, stride: int, axis: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding[axis]
    missing = max((-(-length // stride) - 1) * stride + reach - length, 0) if padding == "SAME" else 0
    return missing // 2, missing - missing // 2


def _windows(
    shape: Dims, window: Dims, strides: Dims, padding: Padding, holes: Dims, dilation: Dims
) -> Array:
    """The flat positions in each window, along a last axis. Padding and holes are at position -1."""
    spread = np.full([(length - 1) * step + 1 for length, step in zip(shape, holes, strict=True)], -1)
    spread[_every(holes)] = np.arange(np.prod(shape)).reshape(shape)
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    pads = [_pads(padding, spread.shape[at], reach[at], strides[at], at) for at in range(len(shape))]
    views = sliding_window_view(np.pad(spread, pads, constant_values=-1), tuple(reach))
    views = views[_every(strides + dilation)]
    return np.array(views.reshape(*views.shape[: len(shape)], -1))


def _every(steps: Dims) -> tuple[slice, ...]:
    return tuple(slice(None, None, step) for step in steps)


def _reduce_window(x: Any, *, case: Case, reducer: str, **geometry: Any) -> Any:
    initial = folds.identity(reducer, case.dtype)
    return lax.reduce_window(x, initial, getattr(lax, reducer), *(geometry[key] for key in _PLAIN))


def _twin(torch: Any, x: Any, *, case: Case, reducer: str, **geometry: Any) -> Any:
    initial = torch.tensor(
        [widen(folds.identity(reducer, case.dtype)).item()], dtype=x.dtype, device=x.device
    )
    windows = torch.cat([x.flatten(), initial])[torch.as_tensor(_windows(x.shape, **geometry))]
    if reducer in ("max", "min"):
        return getattr(torch, f"a{reducer}")(windows, -1)
    return (torch.sum if reducer == "add" else torch.prod)(windows, -1, dtype=x.dtype)


def _truth(x: Array, *, case: Case, reducer: str, **geometry: Any) -> Truth:
    windows = np.append(x, widen(folds.identity(reducer, case.dtype)))[_windows(x.shape, **geometry)]
    return folds.TRUTHS[reducer](folds.along(-1), windows)


def _variant(reducer: str, name: str, geometry: dict[str, Any], **fields: Any) -> Variant:
    return Variant(f"{reducer}_{name}", {"reducer": reducer, **_PLAIN, **geometry}, **fields)


OPS = (
    Op(
        name="reduce_window",
        category="unmapped",
        jax=_reduce_window,
        torch=_twin,
        truth=_truth,
        rule=Rule.SUM,
        operands=lambda case, reducer, **_: [Operand(case.dims[0], case.dtype, folds.SOURCES[reducer])],
        dtypes=folds.SUMMABLE,
        shapes=_IMAGE,
        variants=(
            _variant("add", "valid", {}),
            _variant("max", "valid", {}, dtypes=ORDERED),
            _variant("min", "valid", {}, dtypes=KERNEL_DTYPES),
            _variant("mul", "valid", {}, dtypes=KERNEL_DTYPES),
            *(
                _variant(reducer, name, geometry, dtypes=KERNEL_DTYPES, quick=(reducer, name) in _QUICK)
                for reducer in ("add", "max", "min")
                for name, geometry in _GEOMETRIES.items()
            ),
            *(
                _variant(
                    reducer, "long", {"window": (1, 4097)}, dtypes=KERNEL_DTYPES, shapes=Shapes(("1x4099",))
                )
                for reducer in ("add", "max")
            ),
        ),
    ),
)

EXCLUDED = {
    "padtype_to_pads": "computes padding widths from shapes, not an array",
    "reduce_window_shape_tuple": "computes a shape, not an array",
}
