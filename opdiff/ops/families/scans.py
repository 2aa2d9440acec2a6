"""Running results along an axis."""

from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import Array, Items
from opdiff.cases.dtypes import NUMBERS, SIGNED_FLOATS
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops import folds
from opdiff.ops.folds import KERNEL_DTYPES, Fold
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import DEGENERATE, LONG_AND_SHORT, Shapes, has_last_axis


def _scan(name: str, category: str, torch: Function, truth: Function, **fields: Any) -> Op:
    """`torch(tensor, axis)` scans forwards, and `truth(fold, x)` is as in `folds`."""

    def twin(_: Any, x: Any, axis: int = -1, reverse: bool = False) -> Any:
        return torch(x.flip(axis), axis).flip(axis) if reverse else torch(x, axis)

    function = fields.pop("jax", None) or getattr(lax, name)
    few = tuple(dtype for dtype in KERNEL_DTYPES if dtype in fields["dtypes"])
    variants = (
        Variant(),
        Variant("reverse", {"reverse": True}, few, Shapes(("3x259",))),
        Variant("columns", {"axis": 0}, few, Shapes(("259x3",))),
        Variant("sizes", dtypes=few[:1], shapes=DEGENERATE),
    )
    return Op(
        name=name,
        category=category,
        jax=lambda x, axis=-1, reverse=False: function(x, axis=axis % x.ndim, reverse=reverse),
        torch=twin,
        truth=lambda x, axis=-1, reverse=False: truth(folds.running(axis, reverse), x),
        **{"shapes": LONG_AND_SHORT, "variants": variants, **fields},
    )


def _cumulative(name: str, category: str, reducer: str, torch: Function, **fields: Any) -> Op:
    defaults = {"dtypes": tuple(dtype for dtype in folds.TAKES[reducer] if dtype in NUMBERS)}
    fields = {**defaults, "rule": folds.RULES[reducer], "operands": (folds.SOURCES[reducer],), **fields}
    return _scan(name, category, torch, folds.TRUTHS[reducer], **fields)


def _logsumexp(fold: Fold, x: Array) -> Truth:
    value, sizes = fold(np.logaddexp, x), magnitudes(x)
    # sum |x dy/dx| is the mean of |x| under softmax weights, so it never passes the largest |x|.
    weighted = np.exp(fold(np.logaddexp, np.where(sizes > 0, x + np.log(sizes), -np.inf)) - value)
    scale = magnitudes(value) + np.fmin(weighted, fold(np.maximum, sizes))
    return Truth(value, scale=scale, terms=fold(np.add, np.ones(x.shape)))


def _cumsum(x: Any, axis: int) -> Any:
    return x.cumsum(axis, dtype=x.dtype)


OPS = (
    _cumulative("cumsum", "normalization", "add", _cumsum),
    _cumulative("cumprod", "normalization", "mul", lambda x, axis: x.cumprod(axis, dtype=x.dtype)),
    _cumulative("cummax", "reduction", "max", lambda x, axis: x.cummax(axis).values),
    _cumulative("cummin", "reduction", "min", lambda x, axis: x.cummin(axis).values),
    _scan(
        "cumlogsumexp",
        "reduction",
        lambda x, axis: x.logcumsumexp(axis),
        _logsumexp,
        rule=Rule.COMPOSITE,
        operands=(Items(),),
        dtypes=SIGNED_FLOATS,
    ),
    _cumulative(
        "associative_scan",
        "reduction",
        "add",
        _cumsum,
        jax=lambda x, **params: lax.associative_scan(lax.add, x, **params),
        # The program grows with the logarithm of the length, and compiles slowly.
        shapes=Shapes(("3x19",), accepts=has_last_axis),
        main_dtypes=("float32",),
    ),
)
