"""A constructor for ops that move elements and compute nothing."""

from collections.abc import Mapping
from typing import Any

from opdiff.cases import Items
from opdiff.cases.dtypes import EVERY_DTYPE
from opdiff.judge import Rule
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import GRID_ARRAYS, LAST_AXIS, Shapes, has_last_axis

# A copy depends on the width of its elements, and on whether the backend widens them on the way.
WIDTHS = ("float32", "bfloat16", "int4", "complex128")
BLOCK = Shapes(("5x3x19",), (), GRID_ARRAYS, has_last_axis)
UNGRIDDED = Shapes(BLOCK.quick, accepts=has_last_axis)
SIZES = Variant("sizes", dtypes=("float32",), shapes=Shapes(("4099", *LAST_AXIS.more)))


def also(name: str, params: Mapping[str, Any], shape: str = BLOCK.quick[0], **fields: Any) -> Variant:
    """A further variant, in one shape and a few widths."""
    return Variant(name, params, **{"dtypes": WIDTHS, "shapes": Shapes((shape,)), **fields})


def mover(
    name: str,
    jax: Function | None,
    torch: Function | None,
    truth: Function,
    *more: Variant,
    category: str,
    **fields: Any,
) -> Op:
    """Every dtype runs in one shape, and every shape in one dtype."""
    defaults = {
        "rule": Rule.EXACT,
        "operands": (Items(),),
        "dtypes": EVERY_DTYPE,
        "main_dtypes": ("float32",),
        "shapes": BLOCK,
        "variants": (Variant(), SIZES, *more),
    }
    return Op(name=name, category=category, jax=jax, torch=torch, truth=truth, **{**defaults, **fields})
