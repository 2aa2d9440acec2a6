"""Conversions between formats: by value, by bits, and to fewer bits within one format."""

import warnings
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, Case, DType, Operand, Values, widen
from opdiff.cases.dtypes import EVERY_DTYPE, FLOATS, REALS, WIDE_FLOATS, Kind
from opdiff.judge import Rule, Truth
from opdiff.ops.pointwise import pointwise
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import UNARY, Shapes

_ONE_SHAPE = Shapes(UNARY.quick, accepts=UNARY.accepts)
_QUICK_TARGETS = ("float32", "float16", "float8_e4m3fn", "float8_e5m2", "int32", "uint8", "bool")


def _both_signs(sizes: Iterable[float]) -> tuple[float, ...]:
    return tuple(dict.fromkeys(sign * size for size in sizes for sign in (1, -1)))


def _halfway_points(precision: int) -> list[float]:
    """Ties that round down and up. Beside them, rounding through a format in between goes wrong."""
    among_integers = [2**power + 2 ** (power - precision) for power in (30, 62) if power >= precision]
    return [1 + 2.0**-precision, 1 + 3 * 2.0**-precision, 2**precision + 1, *among_integers]


def _edges_of(target: DType) -> tuple[float, ...]:
    if not target.is_inexact:
        return _both_signs([target.largest + 1, 2**target.bits])
    step = float(target.spacing(np.array(target.largest)))
    top = [target.largest + steps * step for steps in (0, 0.5, 1)]
    bottom = [target.smallest_normal, target.smallest / 2]
    return _both_signs([*top, *bottom, *_halfway_points(target.precision)])


def _to(name: str, prefix: str = "to", **fields: Any) -> Variant:
    x64 = {"jax_enable_x64": True} if DTYPES[name].real.bits == 64 else {}
    return Variant(f"{prefix}_{name}", {"to": name}, jax_config=x64, **fields)


def _torch_dtype(torch: Any, name: str) -> Any:
    if DTYPES[name].bits == 4 or not hasattr(torch, name):
        raise NotImplementedError(f"PyTorch has no {name}")
    return getattr(torch, name)


def _convert(x: Any, to: str) -> Any:
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        return lax.convert_element_type(x, DTYPES[to].numpy)


def _torch_convert(torch: Any, x: Any, to: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex values to real")
        return x.to(_torch_dtype(torch, to))


def _rounded_to_odd(integers: Array) -> Array:
    """As float64, with the lost bits kept as one sticky bit, so that a second rounding is still right."""
    size = np.abs(integers).astype(np.uint64)
    lost = np.uint64(2**11 - 1)
    sticky = np.where(size & lost != 0, (size & ~lost) | np.uint64(2**11), size)
    return np.asarray(np.copysign(np.where(size >= 2**53, sticky, size), integers))


def _truncated(x: Array, target: DType) -> Truth:
    whole = np.trunc(x)
    fits = (whole >= target.lowest) & (whole < float(target.largest + 1))
    wide = np.int64 if target.kind is Kind.INT else np.uint64
    return Truth(np.where(fits, whole, 0).astype(wide), undefined=~fits, dtype=target.name)


def _converted(x: Array, to: str) -> Truth:
    target = DTYPES[to]
    if target.kind is Kind.BOOL:
        # StableHLO drops the imaginary part first. PyTorch asks whether either part is nonzero.
        return Truth(x.real != 0, disputed=(x.real == 0) & (x.imag != 0))
    if not target.is_complex:
        x = x.real
    if target.is_integer:
        return _truncated(x, target) if x.dtype.kind == "f" else Truth(target.round(x), dtype=to)
    if x.dtype.kind in "iu" and target.real.bits < 64:
        x = _rounded_to_odd(x)
    value = x.astype(np.complex128 if target.is_complex else np.float64)
    # The OCP 8-bit specification lets an overflow give NaN, as in JAX, or saturate, as in PyTorch.
    may_saturate = to == "float8_e4m3fn" and np.isnan(target.round(value)) & ~np.isnan(value)
    return Truth(value, dtype=to, rule=Rule.ROUNDED, disputed=may_saturate)


def _reinterpreted(x: Array, to: str, case: Case) -> Truth:
    """Parts of a wider value lie along the last axis, the least significant first."""
    source, target = case.dtype, DTYPES[to]
    bits = source.narrow(x).view(f"u{source.numpy.itemsize}").astype(np.uint64)
    bits &= np.uint64(2**source.bits - 1)
    if source.bits > target.bits:
        bits = bits[..., None] >> np.arange(0, source.bits, target.bits, dtype=np.uint64)
    elif source.bits < target.bits:
        bits = (bits << np.arange(0, target.bits, source.bits, dtype=np.uint64)).sum(-1)
    return Truth(target.from_bits(np.asarray(bits)), dtype=to)


def _torch_bitcast(torch: Any, x: Any, to: str, case: Case) -> Any:
    target = _torch_dtype(torch, to)
    if case.dtype.bits > DTYPES[to].bits:
        return x.unsqueeze(-1).view(target)
    return x.view(target) if case.dtype.bits == DTYPES[to].bits else x.view(target).squeeze(-1)


def _of_width(*widths: int) -> tuple[str, ...]:
    return tuple(name for name in REALS if DTYPES[name].bits in widths)


def _same_width(name: str, shapes: Shapes | None = _ONE_SHAPE, quick: bool = False) -> Variant:
    sources = tuple(source for source in _of_width(DTYPES[name].bits) if source != name)
    return _to(name, dtypes=sources, shapes=shapes, quick=quick)


def _largest_of(exponent_bits: int, mantissa_bits: int) -> float:
    return float((2 - 2.0**-mantissa_bits) * 2.0 ** (2 ** (exponent_bits - 1) - 1))


def _least_of(exponent_bits: int) -> float:
    return float(2.0 ** (2 - 2 ** (exponent_bits - 1)))


def _reduced(x: Array, exponent_bits: int, mantissa_bits: int, case: Case) -> Truth:
    """StableHLO rounds the mantissa first. A narrower exponent then overflows, or underflows to zero."""
    source = case.dtype
    step = source.spacing(x) * 2.0 ** max(source.precision - 1 - mantissa_bits, 0)
    value = np.rint(x / step) * step
    if exponent_bits >= ml_dtypes.finfo(source.numpy).nexp:
        return Truth(widen(source.narrow(value)))
    least, size = _least_of(exponent_bits), np.abs(value)
    size = np.select([size > _largest_of(exponent_bits, mantissa_bits), size < least], [np.inf, 0.0], size)
    # The cast that stands in for this op in PyTorch keeps the narrow format's subnormals.
    return Truth(np.copysign(size, x), disputed=np.abs(x) < least)


def _torch_reduce(torch: Any, x: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    formats = {(8, 7): torch.bfloat16, (5, 10): torch.float16, (8, 23): torch.float32}
    if x.dtype not in (torch.float32, torch.float64) or (exponent_bits, mantissa_bits) not in formats:
        raise NotImplementedError("PyTorch can only round float32 and float64 through a narrower dtype")
    return x.to(formats[exponent_bits, mantissa_bits]).to(x.dtype)


def _reduce_operands(case: Case, exponent_bits: int, mantissa_bits: int) -> list[Operand]:
    limits = [_largest_of(exponent_bits, mantissa_bits + 1), _least_of(exponent_bits)]
    edges = _both_signs([*limits, *_halfway_points(mantissa_bits + 1)])
    return [Operand(case.dims[0], case.dtype, Values(edges=edges))]


def _keeping(exponent_bits: int, mantissa_bits: int, **fields: Any) -> Variant:
    params = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
    fields = {"dtypes": WIDE_FLOATS, "shapes": _ONE_SHAPE, **fields}
    return Variant(f"e{exponent_bits}m{mantissa_bits}", params, **fields)


OPS = (
    pointwise(
        "convert_element_type",
        _convert,
        category="type_cast",
        torch=_torch_convert,
        truth=_converted,
        rule=Rule.ROUNDED,
        operands=lambda case, to: [Operand(case.dims[0], case.dtype, Values(edges=_edges_of(DTYPES[to])))],
        dtypes=EVERY_DTYPE,
        main_dtypes=("float32", "bfloat16", "float64", "int32"),
        variants=(
            _to("bfloat16"),
            *(
                _to(
                    name,
                    dtypes=tuple(source for source in EVERY_DTYPE if source != name),
                    shapes=_ONE_SHAPE,
                    quick=name in _QUICK_TARGETS,
                )
                for name in EVERY_DTYPE
                if name != "bfloat16"
            ),
        ),
    ),
    Op(
        name="bitcast_convert_type",
        category="type_cast",
        jax=lambda x, to: lax.bitcast_convert_type(x, DTYPES[to].numpy),
        torch=_torch_bitcast,
        differentiable=False,
        truth=_reinterpreted,
        rule=Rule.EXACT,
        operands=(Values(),),
        dtypes=REALS,
        shapes=UNARY,
        variants=(
            _same_width("int32", shapes=None),
            *(_same_width(name, quick=True) for name in ("float32", "uint16")),
            *map(_same_width, ("uint4", "uint8", "uint64", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2")),
            *map(_same_width, ("bfloat16", "float16", "float64")),
            _to("uint8", "split_to", dtypes=_of_width(16, 32, 64), shapes=_ONE_SHAPE, quick=True),
            _to("int4", "split_to", dtypes=("uint8", "bfloat16", "int32"), shapes=_ONE_SHAPE),
            _to("uint8", "join_to", dtypes=_of_width(4), shapes=Shapes(("4099x2",))),
            _to("float32", "join_to", dtypes=_of_width(16), shapes=Shapes(("4099x2",)), quick=True),
            _to("uint64", "join_to", dtypes=("uint8", "float8_e4m3fn"), shapes=Shapes(("515x8",))),
        ),
    ),
    pointwise(
        "reduce_precision",
        lax.reduce_precision,
        category="unmapped",
        torch=_torch_reduce,
        truth=_reduced,
        rule=Rule.ROUNDED,
        operands=_reduce_operands,
        variants=(
            _keeping(8, 7, dtypes=FLOATS, shapes=None),
            _keeping(5, 10, quick=True),
            _keeping(8, 10),
            _keeping(8, 23),
            _keeping(5, 2),
            _keeping(4, 3, dtypes=(*WIDE_FLOATS, "float8_e5m2"), quick=True),
            _keeping(2, 1),
        ),
    ),
)
