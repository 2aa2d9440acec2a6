"""Number formats as data. Everything about a format is derived from its name, kind and width."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opdiff.names import dtype_meant

Array = NDArray[Any]

_EXPONENT_FIELD = np.int64(0x7FF << 52)


class Kind(StrEnum):
    BOOL = "bool"
    INT = "int"
    UINT = "uint"
    FLOAT = "float"
    COMPLEX = "complex"


@dataclass(frozen=True)
class DType:
    """A format. For a complex one, the floating-point properties are those of one part."""

    name: str
    kind: Kind
    bits: int

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @property
    def is_inexact(self) -> bool:
        return self.kind in (Kind.FLOAT, Kind.COMPLEX)

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT)

    @property
    def real(self) -> "DType":
        return DTYPES[f"float{self.bits // 2}"] if self.is_complex else self

    @property
    def complex(self) -> "DType":
        return DTYPES["complex128" if self.real.bits == 64 else "complex64"]

    @cached_property
    def precision(self) -> int:
        """Significand bits, the hidden one included."""
        return int(ml_dtypes.finfo(self.numpy).nmant) + 1

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.precision

    @cached_property
    def largest(self) -> Any:
        if self.is_inexact:
            return float(ml_dtypes.finfo(self.numpy).max)
        return int(ml_dtypes.iinfo(self.numpy).max) if self.is_integer else 1

    @cached_property
    def lowest(self) -> Any:
        if self.is_inexact:
            return float(ml_dtypes.finfo(self.numpy).min)
        return int(ml_dtypes.iinfo(self.numpy).min) if self.is_integer else 0

    @cached_property
    def smallest_normal(self) -> float:
        return float(ml_dtypes.finfo(self.numpy).smallest_normal)

    @property
    def smallest(self) -> float:
        return self.smallest_normal * 2.0 ** (1 - self.precision)

    @cached_property
    def overflow(self) -> float:
        """What a value past the largest becomes: infinity, NaN or the largest value."""
        return self._through(np.inf)

    @cached_property
    def has_nan(self) -> bool:
        return bool(np.isnan(self._through(np.nan)))

    @cached_property
    def has_zero(self) -> bool:
        return self._through(0.0) == 0

    @cached_property
    def has_negative_zero(self) -> bool:
        return self.has_zero and bool(np.signbit(self._through(-0.0)))

    def _through(self, value: float) -> float:
        with np.errstate(all="ignore"):
            return float(np.array(value).astype(self.real.numpy).astype(np.float64))

    def spacing(self, values: Array) -> Array:
        """One ULP of this format at each real value. Past the largest value it is the last spacing."""
        binade = np.asarray(np.asarray(values, np.float64).view(np.int64) & _EXPONENT_FIELD)
        # Powers of two are ordered as their bits are, and integers are the faster to clip.
        spacing = np.clip(binade, *self._binade_limits, out=binade).view(np.float64)
        spacing *= 2.0 ** (1 - self.precision)
        return spacing

    @cached_property
    def _binade_limits(self) -> tuple[np.int64, np.int64]:
        low, high = np.array([self.smallest_normal, self.largest]).view(np.int64) & _EXPONENT_FIELD
        return low, high

    def round(self, values: Array) -> Array:
        """The nearest values of this format, still widened: ties go to even, and integers wrap."""
        values = np.asarray(values)
        if self.kind is Kind.BOOL:
            return values != 0
        if self.is_integer:
            return self._wrap(values)
        if self.is_complex:
            return join_parts(self.real.round(values.real), self.real.round(values.imag))
        with np.errstate(all="ignore"):
            values = values.astype(np.float64)
            if self.bits == 64:
                return values
            # By hand, because ml_dtypes goes through float32 and so rounds twice.
            spacing = self.spacing(values)
            rounded = np.rint(values / spacing) * spacing
            rounded = np.where(np.abs(rounded) > self.largest, np.copysign(self.overflow, values), rounded)
        if not self.has_zero:
            return np.where(values > 0, np.maximum(rounded, self.smallest), np.nan)
        return rounded if self.has_negative_zero else rounded + 0.0

    def _wrap(self, values: Array) -> Array:
        wide = np.int64 if self.kind is Kind.INT else np.uint64
        if values.dtype.kind == "f":
            values = np.rint(values).astype(np.int64)
        spare_bits = wide(64 - self.bits)
        return np.asarray((values.astype(wide) << spare_bits) >> spare_bits)

    def narrow(self, values: Array) -> Array:
        """An array of this format, rounded once. Every NaN becomes the same quiet NaN."""
        rounded = self.round(values)
        if self.is_inexact:
            rounded = map_parts(lambda part: np.where(np.isnan(part), np.nan, part), rounded)
        return np.asarray(rounded).astype(self.numpy)

    def from_bits(self, patterns: Array) -> Array:
        """The widened values of a real format whose encodings are the low bits of `patterns`."""
        low_bits = patterns.astype(np.uint64) & np.uint64(2**self.bits - 1)
        return widen(low_bits.astype(f"u{self.numpy.itemsize}").view(self.numpy))

    def is_subnormal(self, values: Array) -> Array:
        if not self.is_inexact:
            return np.zeros(values.shape, bool)
        if np.iscomplexobj(values):
            return self.is_subnormal(values.real) | self.is_subnormal(values.imag)
        return np.asarray((np.abs(values) < self._least_kept) & (values != 0))

    @property
    def _least_kept(self) -> float:
        """float8_e8m0fnu's least value is normal for it, but subnormal in the float32 that computes it."""
        return self.smallest_normal if self.has_zero else 2 * self.smallest_normal

    def flush(self, values: Array) -> Array:
        """Widened values with each subnormal replaced by a zero of its sign."""
        least = self._least_kept
        return map_parts(lambda part: np.where(np.abs(part) < least, np.copysign(0.0, part), part), values)


def join_parts(real: Array, imag: Array) -> Array:
    """`real + 1j * imag` without the arithmetic, which would spoil infinities and signed zeros."""
    joined = np.empty(np.broadcast(real, imag).shape, np.result_type(real, imag, np.complex128))
    joined.real, joined.imag = real, imag
    return joined


def map_parts(function: Any, *arrays: Array) -> Array:
    """Apply a real function to real arrays, or to each part of complex ones."""
    if np.iscomplexobj(arrays[0]):
        return join_parts(function(*(a.real for a in arrays)), function(*(a.imag for a in arrays)))
    return np.asarray(function(*arrays))


def _of_kind(kind: Kind, **widths: int) -> tuple[DType, ...]:
    return tuple(DType(name, kind, bits) for name, bits in widths.items())


_ALL = (
    *_of_kind(Kind.FLOAT, float64=64, float32=32, float16=16, bfloat16=16),
    *_of_kind(Kind.FLOAT, float8_e4m3fn=8, float8_e5m2=8, float8_e3m4=8, float8_e4m3=8, float8_e4m3fnuz=8),
    *_of_kind(Kind.FLOAT, float8_e4m3b11fnuz=8, float8_e5m2fnuz=8, float8_e8m0fnu=8, float4_e2m1fn=4),
    *_of_kind(Kind.COMPLEX, complex64=64, complex128=128),
    *_of_kind(Kind.INT, int4=4, int8=8, int16=16, int32=32, int64=64),
    *_of_kind(Kind.UINT, uint4=4, uint8=8, uint16=16, uint32=32, uint64=64),
    *_of_kind(Kind.BOOL, bool=1),
)
DTYPES = {dtype.name: dtype for dtype in _ALL}


def _names(kind: Kind) -> tuple[str, ...]:
    return tuple(dtype.name for dtype in _ALL if dtype.kind is kind)


FLOATS = _names(Kind.FLOAT)
WIDE_FLOATS = tuple(name for name in FLOATS if DTYPES[name].bits >= 16)
# float8_e8m0fnu holds scales: with no zero and no sign, nothing can be summed in it.
SIGNED_FLOATS = tuple(name for name in FLOATS if DTYPES[name].has_zero)
COMPLEX = _names(Kind.COMPLEX)
SIGNED = _names(Kind.INT)
UNSIGNED = _names(Kind.UINT)
INTEGERS = SIGNED + UNSIGNED
BOOL = ("bool",)
INEXACT = FLOATS + COMPLEX
REALS = FLOATS + INTEGERS
NUMBERS = INEXACT + INTEGERS
EVERY_DTYPE = NUMBERS + BOOL

ALIASES = {
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"int{bits}" for short in ("i", "s") for bits in (4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (4, 8, 16, 32, 64)},
    **{name.replace("float", "fp"): name for name in FLOATS if DTYPES[name].bits <= 8},
    "bf16": "bfloat16",
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "fp8": "float8_*",
    "float8": "float8_*",
    "fp4": "float4_e2m1fn",
    "e4m3fn": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "c64": "complex64",
    "c128": "complex128",
}


def dtype_pattern(typed: str) -> str:
    """The name or glob that a typed dtype, such as `bf16` or `torch.float32`, stands for."""
    return dtype_meant(typed, ALIASES)


def dtype_of(array: Array) -> DType:
    return _named(array.dtype)


@cache
def _named(dtype: np.dtype[Any]) -> DType:
    """NumPy builds a dtype's name anew on each request."""
    return DTYPES[dtype.name]


_WIDE = {
    Kind.BOOL: np.bool_,
    Kind.INT: np.int64,
    Kind.UINT: np.uint64,
    Kind.FLOAT: np.float64,
    Kind.COMPLEX: np.complex128,
}


def widen(array: Array) -> Array:
    """The same values as float64, complex128, int64, uint64 or bool, which NumPy computes in."""
    if array.dtype.type in (np.longdouble, np.clongdouble):
        return array
    dtype = dtype_of(array)
    if dtype.kind is Kind.FLOAT and dtype.bits == 8:
        return np.asarray(_byte_values(dtype).take(array.view(np.uint8)))
    with np.errstate(invalid="ignore"):
        return array.astype(_WIDE[dtype.kind], copy=False)


@cache
def _byte_values(dtype: DType) -> Array:
    """Looking a value up is several times faster than ml_dtypes' conversion."""
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float64)
