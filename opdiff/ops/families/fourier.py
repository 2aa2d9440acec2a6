"""Fast Fourier transforms."""

import math
from typing import Any

import numpy as np
import scipy.fft
from jax import lax

from opdiff.cases import Array, Dims
from opdiff.cases.contractions import PAIRED_TERMS
from opdiff.cases.dtypes import COMPLEX
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import Shapes, has_last_axis


def _lengths(shape: Dims, kind: str, rank: int, odd: bool) -> Dims:
    """The lengths of the signal. The input of `irfft` holds half of the last axis."""
    lengths = tuple(shape[-rank:])
    return (*lengths[:-1], 2 * (lengths[-1] - 1) + odd) if kind == "irfft" else lengths


def _fft(x: Any, kind: str = "fft", rank: int = 1, odd: bool = False) -> Any:
    return lax.fft(x, lax.FftType[kind.upper()], _lengths(x.shape, kind, rank, odd))


def _torch_fft(torch: Any, x: Any, kind: str = "fft", rank: int = 1, odd: bool = False) -> Any:
    return getattr(torch.fft, f"{kind}n")(x, _lengths(x.shape, kind, rank, odd))


def _truth(x: Array, kind: str = "fft", rank: int = 1, odd: bool = False) -> Truth:
    lengths, axes = _lengths(x.shape, kind, rank, odd), tuple(range(-rank, 0))
    points = math.prod(lengths)
    value = getattr(scipy.fft, f"{kind}n")(x, lengths)
    # Every result depends on every input, so none stays finite beside one that is not.
    value = np.where(np.isfinite(x).all(axes, keepdims=True), value, np.nan)
    weight = {"ifft": 1 / points, "irfft": 2 / points}.get(kind, 1)
    # A term passes through log2(n) butterflies and not n additions; SUM takes the root of `terms`.
    terms = min(points, math.ceil(math.log2(points)) ** 2) or 1
    return Truth(value, scale=weight * magnitudes(x).sum(axes, keepdims=True), terms=terms)


def _spectrum_of_a_real_signal(x: Array, kind: str = "fft", rank: int = 1, odd: bool = False) -> tuple[Array]:
    """`irfft` is defined only where the parts of the spectrum that mirror themselves are Hermitian."""
    if kind != "irfft":
        return (x,)
    # Some samples weigh a frequency by exactly zero, so only a NaN in the mean must reach them all.
    mean: tuple[Any, ...] = (..., *[0] * rank)
    spectrum = np.where(np.isfinite(x), x, 0)
    for frequency in (0,) if odd else (0, -1):
        mirrored = plane = spectrum[..., frequency]
        for axis in range(1 - rank, 0):
            mirrored = np.roll(np.flip(mirrored, axis), 1, axis)
        spectrum[..., frequency] = (plane + mirrored.conj()) * 0.5
    spectrum[mean] = np.where(np.isnan(x[mean]), np.nan, spectrum[mean])
    return (spectrum,)


def _variant(
    name: str, kind: str, quick: tuple[str, ...], more: tuple[str, ...] = (), **params: Any
) -> Variant:
    dtypes = ("float32", "float64") if kind == "rfft" else COMPLEX
    return Variant(name, {"kind": kind, **params}, dtypes, Shapes(quick, more), params.get("rank", 1) < 3)


# Powers of two, mixed radices, and primes small enough for one pass or large enough for Bluestein's method.
_QUICK, _MORE = ("5x16", "4099"), ("1", "2", "7", "3x360", "2x1x3x67", "8192", "0x8")

OPS = (
    Op(
        name="fft",
        category="fft",
        jax=_fft,
        torch=_torch_fft,
        truth=_truth,
        prepare=_spectrum_of_a_real_signal,
        rule=Rule.SUM,
        # Bluestein's method sums twice over, so the terms need the headroom of a product.
        operands=(PAIRED_TERMS,),
        dtypes=COMPLEX,
        shapes=Shapes(_QUICK, _MORE, ("8", "16", "1024", "4096"), has_last_axis),
        variants=(
            Variant(),
            _variant("ifft", "ifft", _QUICK, _MORE),
            _variant("rfft", "rfft", _QUICK, _MORE),
            _variant("irfft", "irfft", ("5x9",), ("2", "3x181", "4097", "4100", "0x5")),
            _variant("irfft_odd", "irfft", ("2050",), ("1", "5x4", "3x23"), odd=True),
            *(
                _variant(f"{kind}_{rank}d", kind, shapes[:1], shapes[1:], rank=rank)
                for kind in ("fft", "ifft", "rfft", "irfft")
                for rank, shapes in ((2, ("3x12x7", "64x33")), (3, ("2x5x4x6",)))
            ),
        ),
    ),
)
