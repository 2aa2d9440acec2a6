"""How each chip cuts the float32 operands of a dot or convolution, and that product on a CPU."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_PRESET = re.compile(r"(BF16|F16|TF32|F8E4M3FN)_\1_\w+?(?:_X(\d))?")
_FORMATS = {"BF16": "bfloat16", "F16": "float16", "TF32": "tf32", "F8E4M3FN": "float8_e4m3fn"}
_PARTS = {1: 1, 3: 2, 4: 2, 6: 3, 9: 3}
"""By the number of products, into how many parts each operand is split."""


@dataclass(frozen=True)
class Cut:
    format: str
    products: int = 1

    def __str__(self) -> str:
        return ("TF32" if self.format == "tf32" else self.format) + (
            f" in {self.products} passes" if self.products > 1 else ""
        )


_BY_LEVEL = {
    "tpu": {"DEFAULT": Cut("bfloat16"), "HIGH": Cut("bfloat16", 3)},
    "gpu": {"DEFAULT": Cut("tf32"), "HIGH": Cut("tf32")},
}


def cut_of(equation: Any, chip: str) -> Cut | None:
    """None if the chip keeps all of the operands' bits. JAX has put its default precision in `params`."""
    if equation.primitive.name not in PRODUCTS:
        return None
    operands = [one.aval for one in equation.invars[:2]]
    dtypes = {one.dtype.name for one in operands}
    if not dtypes & {"float32", "complex64"} or dtypes & {"float64", "complex128"}:
        return None
    precision = equation.params["precision"]
    if isinstance(precision, lax.DotAlgorithm):
        format = jnp.dtype(precision.lhs_precision_type).name
        return Cut(format, precision.num_primitive_operations) if format in _FORMATS.values() else None
    levels = [one.name for one in (precision if isinstance(precision, tuple) else [precision]) if one]
    if preset := _PRESET.fullmatch("".join(levels)):
        return Cut(_FORMATS[preset[1]], int(preset[2] or 1))
    if equation.primitive.name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        if all(operands[0].shape[axis] == 1 for axis in summed):
            return None  # XLA makes a plain multiplication of it.
    # Where the two operands ask for different levels, the higher one holds.
    level = next((name for name in ("HIGHEST", "HIGH") if name in levels), levels[0] if levels else "DEFAULT")
    return _BY_LEVEL.get(chip, {}).get(level)


def narrowed(x: Any, format: str) -> Any:
    """Float32 values, rounded to a format."""
    if jnp.iscomplexobj(x):
        return lax.complex(narrowed(x.real, format), narrowed(x.imag, format))
    if format != "tf32":
        # Without the barrier, XLA may drop a cast there and back.
        return lax.optimization_barrier(x.astype(format)).astype(x.dtype)
    # As PTX's cvt.rna.tf32 does, with ties away from zero.
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + jnp.uint32(0x1000)) & jnp.uint32(0xFFFFE000)
    return jnp.where(jnp.isfinite(x), lax.bitcast_convert_type(bits, x.dtype), x)


def cut_product(product: Callable[[Any, Any], Any], cut: Cut, left: Any, right: Any) -> Any:
    count = _PARTS.get(cut.products, 3)
    lefts, rights = map(partial(_parts, cut.format, count), (left, right))
    # The products of the last parts are the smallest, and the first to be dropped.
    pairs = sorted(((i, j) for i in range(count) for j in range(count)), key=sum)[: cut.products]
    first, *others = (product(lefts[i], rights[j]) for i, j in pairs)
    if not others:
        return first
    rest = sum(reversed(others))
    return first + jnp.where(jnp.isfinite(rest), rest, 0)


def _parts(format: str, count: int, x: Any) -> list[Any]:
    x = x if jnp.iscomplexobj(x) else x.astype(jnp.float32)
    parts = [narrowed(x, format)]
    while len(parts) < count:
        x = x - parts[-1]
        parts.append(narrowed(x, format))
    return parts
