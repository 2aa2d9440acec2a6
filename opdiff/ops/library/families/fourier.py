"""The transforms and helpers of jax.numpy.fft."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, Items
from opdiff.cases.contractions import PAIRED_TERMS
from opdiff.judge import Truth
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, function
from opdiff.ops.record import Function, Op

_REAL, _EITHER = ("float32",), ("float32", "complex64")
"""Neither side transforms 16 bits on a CPU. Only a real operand gets a derivative."""
_ROWS, _PLANES = "3x10", "2x3x6"
_FOUR_AXES = "2x2x3x3"
"""XLA takes three axes at most, so JAX splits this transform."""
_LAYOUTS = ("transposed", "strided")


def _of_finite(truth: Function, x: Array, *arguments: Any, **options: Any) -> Truth:
    """Where an infinity or NaN spreads to depends on the algorithm."""
    return Truth(truth(x, *arguments, **options), undefined=not np.isfinite(x).all())


def _transform(name: str, shape: str, dtypes: tuple[str, ...] = _EITHER, **fields: Any) -> Op:
    op = function(
        f"jnp.fft.{name}",
        f"fft.{name}",
        truth=partial(_of_finite, getattr(np.fft, name)),
        operands=(PAIRED_TERMS,),
        shapes=(shape,),
        dtypes=dtypes,
        bound=Bound.BY_NORM,
        **fields,
    )
    return replace(op, main_dtypes=dtypes)


def _resized(lengths: Any, axes: Any, norm: str) -> dict[str, Function]:
    """Cut or padded, along other axes and with another scaling."""
    return {"resized": lambda f, x: f(x, lengths, axes, norm)}


def _frequencies(name: str) -> Op:
    return function(f"jnp.fft.{name}", f"fft.{name}", lambda f: f(1031, 0.1), operands=(), dtypes=_REAL)


def _shift(name: str) -> Op:
    last = {"last_axis": Call(lambda f, x: f(x, -1))}
    return function(f"jnp.fft.{name}", f"fft.{name}", operands=(Items(),), bound=Bound.EXACT, calls=last)


OPS = (
    _transform("fft", _ROWS, calls=_resized(7, 0, "ortho"), layouts=_LAYOUTS),
    _transform("ifft", _ROWS, calls=_resized(7, -1, "forward")),
    _transform("rfft", _ROWS, _REAL, calls=_resized(13, -1, "forward"), layouts=_LAYOUTS),
    _transform("irfft", _ROWS, calls=_resized(13, -1, "ortho"), layouts=_LAYOUTS),
    _transform("hfft", _ROWS),
    _transform("ihfft", _ROWS, _REAL),
    _transform("fft2", _PLANES, layouts=_LAYOUTS),
    _transform("ifft2", _PLANES),
    _transform("rfft2", _PLANES, _REAL),
    _transform("irfft2", _PLANES),
    _transform("fftn", _FOUR_AXES),
    _transform("ifftn", _FOUR_AXES),
    _transform("rfftn", _FOUR_AXES, _REAL, calls=_resized((2, 5), (3, 0), "ortho")),
    _transform("irfftn", _FOUR_AXES),
    _frequencies("fftfreq"),
    _frequencies("rfftfreq"),
    _shift("fftshift"),
    _shift("ifftshift"),
)
