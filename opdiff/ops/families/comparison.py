"""Comparisons, and choices between operands."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, Case, Indices, Operand
from opdiff.cases.dtypes import BOOL, EVERY_DTYPE, FLOATS, REALS
from opdiff.judge import Rule, Truth
from opdiff.ops.extrema import maximum, minimum
from opdiff.ops.pointwise import ANY, BROADCASTS, binary, pointwise, secondary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import BINARY, UNARY, Shapes

_ORDERED = REALS + BOOL
_FIELDS: dict[str, Any] = {"category": "comparison", "rule": Rule.EXACT}


def _comparison(name: str, truth: Function, dtypes: tuple[str, ...] = _ORDERED) -> Op:
    variants = (Variant(), secondary(replace(BROADCASTS[0], quick=False), dtypes))
    return binary(
        name,
        getattr(lax, name),
        torch=name,
        truth=truth,
        dtypes=dtypes,
        variants=variants,
        shapes=UNARY,
        **_FIELDS,
    )


def _total_order(name: str, compare: Function) -> Op:
    """IEEE 754's totalOrder, which `lax` offers as a primitive alone. Every NaN operand is positive."""

    def place(x: Array) -> Array:
        bits = np.where(np.isnan(x), np.nan, x).view(np.int64)
        return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)

    def truth(x: Array, y: Array, case: Case) -> Truth:
        # A format without -0 has one NaN, of no sign, which could come first or last.
        unplaced = (np.isnan(x) != np.isnan(y)) & (not case.dtype.has_negative_zero)
        return Truth(compare(place(x), place(y)), undefined=unplaced)

    return binary(
        name,
        getattr(lax, f"{name}_p").bind,
        torch=None,
        truth=truth,
        dtypes=FLOATS,
        main_dtypes=("float32",),
        shapes=Shapes(UNARY.quick, accepts=UNARY.accepts),
        variants=(Variant(),),
        **_FIELDS,
    )


def _choices(case: Case, count: int = 2) -> list[Operand]:
    """A selector, which is a bool for two choices, and the choices."""
    selector = Operand(case.dims[0], DTYPES["bool"], ANY)
    if count != 2:
        selector = Operand(case.dims[0], DTYPES["int32"], Indices(count, may_stray=False))
    return [selector, *[Operand(case.dims[-1], case.dtype, ANY)] * count]


def _torch_select_n(torch: Any, which: Any, *choices: Any, count: int) -> Any:
    result = choices[0]
    for index in range(1, count):
        result = torch.where(which == index, choices[index], result)
    return result


def _scalar_selector(**params: Any) -> Variant:
    return secondary(Variant("scalar_selector", params, shapes=Shapes(("scalar__67",))), EVERY_DTYPE)


OPS = (
    _comparison("eq", np.equal, EVERY_DTYPE),
    _comparison("ne", np.not_equal, EVERY_DTYPE),
    _comparison("lt", np.less),
    _comparison("le", np.less_equal),
    _comparison("gt", np.greater),
    _comparison("ge", np.greater_equal),
    _total_order("eq_to", np.equal),
    _total_order("lt_to", np.less),
    _total_order("le_to", np.less_equal),
    pointwise(
        "clamp",
        lax.clamp,
        torch=lambda torch, low, x, high: torch.clamp(x, low, high),
        truth=lambda low, x, high: minimum(maximum(x, low), high),
        exact=lambda low, x, high: min(max(x, low), high),
        operands=(ANY, ANY, ANY),
        dtypes=_ORDERED,
        shapes=BINARY,
        variants=(
            Variant(),
            secondary(Variant("scalar_bounds", shapes=Shapes(("scalar__67__scalar",))), _ORDERED),
        ),
        **_FIELDS,
    ),
    pointwise(
        "select",
        lax.select,
        torch="where",
        in_grid=False,
        truth=np.where,
        exact=lambda which, x, y: x if which else y,
        operands=_choices,
        dtypes=EVERY_DTYPE,
        variants=(Variant(), _scalar_selector()),
        **_FIELDS,
    ),
    pointwise(
        "select_n",
        lambda which, *choices, count: lax.select_n(which, *choices),
        torch=_torch_select_n,
        in_grid=False,
        truth=lambda which, *choices, count: np.choose(which.astype(int), choices),
        operands=_choices,
        dtypes=EVERY_DTYPE,
        variants=(
            Variant(params={"count": 3}),
            secondary(Variant("bool_selector", {"count": 2}, shapes=Shapes(UNARY.quick)), EVERY_DTYPE),
            _scalar_selector(count=5),
        ),
        **_FIELDS,
    ),
)
