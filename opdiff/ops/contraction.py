"""What dots and convolutions share: the truth of a sum of products, and what `precision=` promises."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.cases.dtypes import BOOL, COMPLEX, INTEGERS, SIGNED_FLOATS
from opdiff.judge import Truth, magnitudes
from opdiff.ops.record import Function, Variant
from opdiff.ops.shapes import Shapes

SUMMABLE = SIGNED_FLOATS + COMPLEX + INTEGERS + BOOL
KERNEL_DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64", "int32")
"""One dtype for each kind of kernel, for variants that need not run in all."""

# The significand bits of each operand that a setting keeps on the platform where it keeps fewest.
# A split into several parts loses a bit or two, because the product of the last parts is dropped.
_PROMISED_BITS: Mapping[str | None, int] = {
    "default": 8,
    "high": 11,
    "DEFAULT": 8,
    "F16_F16_F32": 11,
    "BF16_BF16_F32": 8,
    "BF16_BF16_F32_X3": 15,
    "BF16_BF16_F32_X6": 22,
    "TF32_TF32_F32": 11,
    "TF32_TF32_F32_X3": 21,
    "F8E4M3FN_F8E4M3FN_F32_X3": 7,
    "F8E4M3FN_F8E4M3FN_F32_X4": 7,
    # The operands are exact, but tensor cores align each product to an accumulator of 14 bits.
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": 13,
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM": 13,
}


def sum_of_products(
    product: Function,
    lhs: Array,
    rhs: Array,
    terms: Any,
    precision: str | None = None,
    preferred_element_type: str | None = None,
) -> Truth:
    """The truth of a bilinear `product` that sums `terms` products into each element."""
    value = product(lhs, rhs)
    if lhs.dtype.kind not in "fc":
        return Truth(value, dtype=preferred_element_type)
    return Truth(
        value,
        scale=product(magnitudes(lhs), magnitudes(rhs)),
        terms=terms,
        dtype=preferred_element_type,
        operand_bits=_PROMISED_BITS.get(precision),
    )


def contract(subscripts: str, lhs: Array, rhs: Array) -> Array:
    """`np.einsum`, through BLAS only for finite values: BLAS may skip a zero that multiplies a NaN."""
    large = lhs.size + rhs.size > 4096 and lhs.dtype in (np.float64, np.complex128)
    through_blas = bool(large and np.isfinite(lhs).all() and np.isfinite(rhs).all())
    return np.asarray(np.einsum(subscripts, lhs, rhs, optimize=through_blas))


def precision(level: str, shapes: Shapes, **params: Any) -> Variant:
    """Known differences tell a stated precision from a backend's default by the variant's name."""
    dtypes = ("float32", "complex64")
    return Variant(f"precision_{level}", {**params, "precision": level}, dtypes, shapes, level == "highest")


def widening(shapes: Shapes, **params: Any) -> tuple[Variant, ...]:
    """Variants whose result is wider than their operands."""
    operands = {
        "float32": ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"),
        "float64": ("float32",),
        "int32": ("int8", "uint8", "int16", "int4"),
    }
    return tuple(
        Variant(
            f"into_{wide}",
            {**params, "preferred_element_type": wide},
            narrow,
            shapes,
            quick=wide == "float32",
            jax_config={"jax_enable_x64": True} if wide == "float64" else {},
        )
        for wide, narrow in operands.items()
    )


def refuse_widening(options: Mapping[str, Any]) -> None:
    if options.get("preferred_element_type"):
        raise NotImplementedError("PyTorch's result has the dtype of its operands")
