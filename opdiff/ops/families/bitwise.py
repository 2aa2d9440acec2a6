"""Logic on bits, shifts and bit counts."""

from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import POSITIVE, Array, Case, DType, Values
from opdiff.cases.dtypes import BOOL, INTEGERS, Kind
from opdiff.judge import Rule
from opdiff.ops.pointwise import BROADCASTS, binary, unary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import UNARY

_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


def _bits(values: Array, dtype: DType) -> Array:
    return values.astype(np.uint64) & np.uint64(2**dtype.bits - 1)


# XLA reads an amount as unsigned and shifts every bit out at the width or more. So does NumPy in 64 bits.
def _shift_left(x: Array, amount: Array, case: Case) -> Array:
    return case.dtype.round(_bits(x, case.dtype) << _bits(amount, case.dtype))


def _shift_right_logical(x: Array, amount: Array, case: Case) -> Array:
    return case.dtype.round(_bits(x, case.dtype) >> _bits(amount, case.dtype))


def _shift_right_arithmetic(x: Array, amount: Array, case: Case) -> Array:
    """The top bit is copied in, in unsigned formats too."""
    top_bit_set = _bits(x, case.dtype) >> np.uint64(case.dtype.bits - 1) == 1
    ones_shifted_in = case.dtype.round(~_shift_right_logical(~x, amount, case))
    return np.where(top_bit_set, ones_shifted_in, _shift_right_logical(x, amount, case))


def _torch_shift_right_logical(torch: Any, x: Any, amount: Any) -> Any:
    if not x.dtype.is_signed:
        return x >> amount
    # Once the first step has cleared the sign, PyTorch's arithmetic shift brings in zeros.
    return torch.where(amount == 0, x, ((x >> 1) & torch.iinfo(x.dtype).max) >> (amount - 1))


def _torch_shift_right_arithmetic(torch: Any, x: Any, amount: Any, case: Case) -> Any:
    signed = getattr(torch, f"int{case.dtype.bits}")
    return (x.view(signed) >> amount.view(signed)).view(x.dtype)


def _population_count(x: Array, case: Case) -> Array:
    return np.asarray(np.bitwise_count(_bits(x, case.dtype)))


def _leading_zeros(x: Array, case: Case) -> Array:
    bits = _bits(x, case.dtype)
    return np.asarray(sum(bits >> np.uint64(place) == 0 for place in range(case.dtype.bits)))


def _mulhi(x: Array, y: Array, case: Case) -> Array:
    if case.dtype.bits < 64:
        return np.asarray((x * y) >> case.dtype.bits)
    left, right = x.astype(np.uint64), y.astype(np.uint64)
    first = (left >> _HALF) * (right & _LOW_HALF) + ((left & _LOW_HALF) * (right & _LOW_HALF) >> _HALF)
    second = (left & _LOW_HALF) * (right >> _HALF) + (first & _LOW_HALF)
    high = (left >> _HALF) * (right >> _HALF) + (first >> _HALF) + (second >> _HALF)
    # Read as unsigned, a negative factor is 2^64 too large.
    return case.dtype.round(high - right * (x < 0) - left * (y < 0))


def _torch_mulhi(torch: Any, x: Any, y: Any, case: Case) -> Any:
    if case.dtype.bits == 64:
        raise NotImplementedError("PyTorch has no 128-bit product")
    return (x.long() * y.long() >> case.dtype.bits).to(x.dtype)


def _widths(dtype: DType) -> tuple[int, ...]:
    """Hardware takes an amount modulo the register's width, which may exceed the format's."""
    return dtype.bits, 32, 64, 256


def _limits(dtype: DType) -> tuple[int, ...]:
    top_bit = dtype.lowest if dtype.kind is Kind.INT else dtype.largest // 2 + 1
    return dtype.largest, top_bit, 2 ** (dtype.bits // 2)


def _binary(name: str, torch: str | Function, truth: Function, **fields: Any) -> Op:
    broadcasts = [
        Variant(one.name, dtypes=("int32", "uint8", "int64"), shapes=one.shapes, quick=one.quick)
        for one in BROADCASTS
    ]
    defaults = {"category": "bitwise", "dtypes": INTEGERS, "variants": (Variant(), *broadcasts)}
    return binary(
        name,
        getattr(lax, name, None),
        torch=torch,
        truth=truth,
        rule=Rule.EXACT,
        shapes=UNARY,
        **{**defaults, **fields},
    )


def _logic(name: str) -> Op:
    return _binary(name, name, getattr(np, name), dtypes=INTEGERS + BOOL, main_dtypes=("int32", "bool"))


def _shift(name: str, torch: str | Function, truth: Function) -> Op:
    return _binary(name, torch, truth, right=Values(POSITIVE, _widths), main_dtypes=("int32", "uint8"))


def _count(name: str, truth: Function) -> Op:
    return unary(
        name,
        getattr(lax, name),
        category="unmapped",
        torch=None,
        truth=truth,
        rule=Rule.EXACT,
        dtypes=INTEGERS,
        edges=_limits,
    )


OPS = (
    _logic("bitwise_and"),
    _logic("bitwise_or"),
    _logic("bitwise_xor"),
    unary(
        "bitwise_not",
        lax.bitwise_not,
        category="bitwise",
        torch="bitwise_not",
        truth=np.invert,
        rule=Rule.EXACT,
        dtypes=INTEGERS + BOOL,
        main_dtypes=("int32", "bool"),
    ),
    _shift("shift_left", "bitwise_left_shift", _shift_left),
    _shift("shift_right_arithmetic", _torch_shift_right_arithmetic, _shift_right_arithmetic),
    _shift("shift_right_logical", _torch_shift_right_logical, _shift_right_logical),
    _count("population_count", _population_count),
    _count("clz", _leading_zeros),
    _binary(
        "mulhi", _torch_mulhi, _mulhi, in_grid=False, left=Values(edges=_limits), right=Values(edges=_limits)
    ),
)
