"""Reductions along axes."""

from functools import reduce
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, Case, Items, Operand
from opdiff.cases.dtypes import BOOL, INTEGERS
from opdiff.judge import Rule, Truth
from opdiff.ops import folds
from opdiff.ops.folds import KERNEL_DTYPES, along
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import COLUMNS, DEGENERATE, LAST_AXIS, LONG_AND_SHORT, Shapes

Axes = tuple[int, ...]
_LAST = (-1,)


def _variants(dtypes: tuple[str, ...], quick: bool, has_identity: bool) -> tuple[Variant, ...]:
    empty = Variant("empty_axis", dtypes=dtypes, shapes=Shapes(("5x0",)))
    return (
        Variant(),
        Variant("columns", {"axes": (0,)}, dtypes, COLUMNS, quick=quick),
        Variant("outer_axes", {"axes": (0, 2)}, dtypes, Shapes(("5x3x19",))),
        Variant("all_axes", {"axes": (0, 1)}, dtypes, Shapes(("67x67",))),
        *([empty] if has_identity else []),
    )


def _over_axes(function: Function) -> Function:
    return lambda x, axes=_LAST: function(x, [axis % x.ndim for axis in axes])


def _arithmetic(name: str, reducer: str, torch: Function, category: str = "normalization") -> Op:
    return Op(
        name=name,
        category=category,
        jax=_over_axes(getattr(lax, name)),
        torch=torch,
        truth=lambda x, axes=_LAST: folds.TRUTHS[reducer](along(axes), x),
        rule=folds.RULES[reducer],
        operands=(folds.SOURCES[reducer],),
        dtypes=folds.TAKES[reducer],
        shapes=LAST_AXIS,
        variants=_variants(KERNEL_DTYPES, reducer in ("add", "max"), reducer in ("add", "mul")),
    )


def _torch_prod(torch: Any, x: Any, axes: Axes = _LAST) -> Any:
    return reduce(lambda partial, axis: torch.prod(partial, axis, dtype=x.dtype), reversed(axes), x)


def _bitwise(name: str, ufunc: np.ufunc, on_bools: Function) -> Op:
    def twin(torch: Any, x: Any, axes: Axes = _LAST) -> Any:
        if x.dtype != torch.bool:
            raise NotImplementedError("PyTorch has no bitwise reduction of integers")
        return on_bools(x, axes)

    few = ("int32", "bool")
    return Op(
        name=name,
        category="reduction",
        jax=_over_axes(getattr(lax, name)),
        torch=twin,
        truth=lambda x, axes=_LAST: along(axes)(ufunc, x),
        rule=Rule.EXACT,
        operands=(Items(),),
        dtypes=(*(one for one in INTEGERS if DTYPES[one].bits >= 8), *BOOL),
        main_dtypes=few,
        shapes=LONG_AND_SHORT,
        variants=(*_variants(few, False, True), Variant("sizes", dtypes=few, shapes=DEGENERATE)),
    )


def _reducer_operands(case: Case, reducers: tuple[str, ...]) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, folds.SOURCES[reducer]) for reducer in reducers]


def _reduce(*operands: Any, reducers: tuple[str, ...], case: Case) -> Any:
    """A function of our own, which JAX cannot swap for `reduce_sum` and its kin."""

    def combine(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(getattr(lax, name)(a, b) for name, a, b in zip(reducers, left, right, strict=True))

    initial = tuple(folds.identity(reducer, case.dtype) for reducer in reducers)
    return lax.reduce(operands, initial, combine, [operands[0].ndim - 1])


def _torch_reduce(torch: Any, *operands: Any, reducers: tuple[str, ...]) -> list[Any]:
    return [
        x.sum(-1, dtype=x.dtype) if reducer == "add" else getattr(torch, f"a{reducer}")(x, -1)
        for reducer, x in zip(reducers, operands, strict=True)
    ]


def _reduce_truth(*operands: Array, reducers: tuple[str, ...]) -> list[Truth]:
    return [folds.TRUTHS[reducer](along(-1), x) for reducer, x in zip(reducers, operands, strict=True)]


OPS = (
    _arithmetic("reduce_sum", "add", lambda torch, x, axes=_LAST: torch.sum(x, axes, dtype=x.dtype)),
    _arithmetic("reduce_max", "max", lambda torch, x, axes=_LAST: torch.amax(x, axes)),
    _arithmetic("reduce_min", "min", lambda torch, x, axes=_LAST: torch.amin(x, axes)),
    _arithmetic("reduce_prod", "mul", _torch_prod, category="reduction"),
    _bitwise("reduce_and", np.bitwise_and, lambda x, axes: x.all(axes)),
    _bitwise("reduce_or", np.bitwise_or, lambda x, axes: x.any(axes)),
    _bitwise("reduce_xor", np.bitwise_xor, lambda x, axes: x.sum(axes) % 2 == 1),
    Op(
        name="reduce",
        category="unmapped",
        jax=_reduce,
        torch=_torch_reduce,
        truth=_reduce_truth,
        rule=Rule.SUM,
        operands=_reducer_operands,
        dtypes=folds.SUMMABLE,
        main_dtypes=("float32",),
        shapes=Shapes(LAST_AXIS.quick, accepts=LAST_AXIS.accepts),
        variants=(
            Variant("add", {"reducers": ("add",)}),
            Variant("max", {"reducers": ("max",)}, KERNEL_DTYPES),
            Variant("add_and_min", {"reducers": ("add", "min")}, KERNEL_DTYPES, quick=True),
            Variant("sizes", {"reducers": ("add", "min")}, ("float32",), DEGENERATE),
        ),
    ),
)
