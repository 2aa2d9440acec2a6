"""jax.image on (batch, channel, height, width) arrays, against PyTorch's interpolate."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from opdiff.cases import Array
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function

_INTERPOLATE = "nn.functional.interpolate"
_IMAGE = ("1x2x3x5",)
_UP, _DOWN = (7, 8), (2, 2)


def _cubic(a: float, distance: Array) -> Array:
    """Keys' kernel, whose slope at 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance < 1, near, a * (distance - 1) * (distance - 2) ** 2)


def _lanczos(radius: int, distance: Array) -> Array:
    return np.where(distance % 1 == 0, distance == 0, np.sinc(distance) * np.sinc(distance / radius))


_KERNELS: dict[str, tuple[Function, int]] = {
    "bilinear": (lambda distance: 1 - distance, 1),
    "bicubic": (partial(_cubic, -0.5), 2),
    "bicubic-pytorch": (partial(_cubic, -0.75), 2),
    "lanczos3": (partial(_lanczos, 3), 3),
    "lanczos5": (partial(_lanczos, 5), 5),
}


def _weights(old: int, new: int, scale: float, shift: float, method: str, antialias: bool) -> list[Array]:
    """The (new, old) matrix of weights, and how far each moves with the last bit of the sample's position."""
    kernel, radius = _KERNELS[method]
    # PyTorch's cubic repeats the pixels of the border. The others weigh only what is inside.
    margin = radius if method == "bicubic-pytorch" else 0
    pixels, width = np.arange(-margin, old + margin), max(1 / scale, 1) if antialias else 1
    centres = (np.arange(new)[:, None] + 0.5 - shift) / scale
    distance = np.round(np.abs(centres - pixels - 0.5) / width, 12)
    weights = np.where(distance < radius, kernel(distance), 0)
    moves = (distance <= radius) * (centres / width + radius)
    read = np.eye(old)[np.clip(pixels, 0, old - 1)]
    return [one @ read / weights.sum(-1, keepdims=True) for one in (weights, moves)]


def _weighted(rows: Array, x: Array, columns: Array) -> Array:
    """rows @ x @ columns.T, in which a weight of zero ignores its pixel even if that is not finite."""
    for weights in (columns, rows):
        x = np.where(weights == 0, 0, x[..., None, :] * weights).sum(-1).swapaxes(-1, -2)
    return x


def _scale_and_translate(
    x: Array, shape: Sequence[int], _: Any, scale: Any, shift: Any, method: str, antialias: bool = True
) -> Truth:
    (rows, row_moves), (columns, column_moves) = (
        _weights(*axis, method, antialias) for axis in zip(x.shape[2:], shape[2:], scale, shift, strict=True)
    )
    value, sizes = _weighted(rows, x, columns), magnitudes(x)
    moves = _weighted(row_moves, sizes, np.abs(columns)) + _weighted(np.abs(rows), sizes, column_moves)
    # A kernel may read a pixel within its reach that has no weight, and may add a repeated one in parts.
    in_reach = _weighted(row_moves, ~np.isfinite(x), column_moves) > 0
    undefined = in_reach & (np.isfinite(value) | (method == "bicubic-pytorch"))
    return Truth(value, magnitudes(value) + moves, sum(x.shape[2:]), undefined)


def _pixels(x: Any, size: Sequence[int], offset: float) -> Any:
    """The pixel that lies under this point of each new one."""
    rows, columns = (
        ((np.arange(new) + offset) * old // new).astype(int)
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return x[..., rows[:, None], columns]


def _resize(x: Array, shape: Sequence[int], method: str, antialias: bool = True) -> Truth:
    if method == "nearest":
        return Truth(_pixels(x, shape[2:], 0.5), rule=Rule.EXACT)
    return _scale_and_translate(
        x, shape, (2, 3), np.divide(shape[2:], x.shape[2:]), (0, 0), method, antialias
    )


def _resizing(size: tuple[int, int], method: str, torch: Function | None = None, **options: Any) -> Call:
    """Unless it is told otherwise, PyTorch gets the same size and method, and its defaults."""
    return Call(
        lambda f, x: f(x, (*x.shape[:2], *size), method, **options),
        torch or (lambda f, x: f(x, size, mode=method)),
    )


def _antialiased(size: tuple[int, int], method: str, mode: str = "") -> Call:
    return _resizing(size, method, lambda f, x: f(x, size, mode=mode or method, antialias=True))


def _not_in_torch(*_: Any) -> Any:
    raise NotImplementedError("PyTorch has no such kernel")


def _corners_aligned(array: Function, f: Function, x: Any) -> Any:
    scale = (np.array(_UP) - 1) / (np.array(x.shape[2:]) - 1)
    return f(x, (*x.shape[:2], *_UP), (2, 3), array(scale), array((1 - scale) / 2), "bilinear")


_MEANINGS = (
    Meaning(
        "when it shrinks an image, JAX filters it first, and PyTorch does not",
        "antialias=False",
        _resizing(_DOWN, "bilinear"),
        _resizing(_DOWN, "bilinear", antialias=False),
        "_bilinear",
    ),
    Meaning(
        "JAX's cubic kernel has a = -0.5, and PyTorch's has a = -0.75 and repeats the border",
        'method="bicubic-pytorch", antialias=False',
        _resizing(_UP, "bicubic"),
        _resizing(_UP, "bicubic-pytorch", antialias=False),
        "_bicubic",
    ),
    Meaning(
        "JAX takes the pixel under the centre of each new one, and PyTorch that under its first corner",
        "indexing each axis with jnp.arange(new) * old // new",
        _resizing(_UP, "nearest"),
        Call(lambda _, x: _pixels(x, _UP, 0)),
        "_nearest",
    ),
)
OPS = (
    function(
        "jax.image.resize",
        _INTERPOLATE,
        _resizing(_UP, "bilinear"),
        truth=_resize,
        shapes=_IMAGE,
        calls={
            "bilinear_down": _antialiased(_DOWN, "bilinear"),
            "bicubic": _antialiased(_UP, "bicubic"),
            "lanczos3": _antialiased(_UP, "lanczos3", "lanczos"),
            "lanczos5": _resizing(_DOWN, "lanczos5", _not_in_torch),
        },
        meanings=_MEANINGS,
        layouts=("channels_last",),
    ),
    function(
        "jax.image.scale_and_translate",
        _INTERPOLATE,
        Call(
            partial(_corners_aligned, jnp.asarray),
            lambda f, x: f(x, _UP, mode="bilinear", align_corners=True),
            partial(_corners_aligned, np.asarray),
        ),
        truth=_scale_and_translate,
        shapes=_IMAGE,
        layouts=("channels_last",),
    ),
)
