"""Functions of jax.numpy that pad, repeat, cut and index arrays."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from opdiff.cases import DTYPES, Array, Case, Indices, Items, Operand, Terms
from opdiff.cases.inputs import Source
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

ITEMS = Items()
MASK = (ITEMS, "bool")
_WIDTHS, _TORCH_WIDTHS = ((1, 2), (3, 0)), (3, 0, 1, 2)
_COMPUTED = ("maximum", "mean", "median", "linear_ramp")
_ROWS = 4


def typed(*sources: Source | tuple[Source, str]) -> Function:
    """Operands in the case's dtype, except those that come with their own."""

    def operands(case: Case, **_: Any) -> list[Operand]:
        dims = case.dims if len(case.dims) > 1 else case.dims * len(sources)
        return [
            Operand(shape, DTYPES[one[1]], one[0])
            if isinstance(one, tuple)
            else Operand(shape, case.dtype, one)
            for shape, one in zip(dims, sources, strict=True)
        ]

    return operands


def no_twin(*_: Any) -> Any:
    raise NotImplementedError("PyTorch has no such call")


def filled(values: Array, size: int, fill: Any = 0) -> Array:
    """Cut or filled up to `size`, as JAX's functions with that argument do."""
    return np.concatenate([values, np.full((size, *values.shape[1:]), fill, values.dtype)])[:size]


def move(name: str, torch: str | None, *call: Call | Function, **fields: Any) -> Op:
    defaults = {"operands": (ITEMS,), "shapes": ("4x5",), "bound": Bound.EXACT}
    return function(f"jnp.{name}", torch, *call, **{**defaults, **fields})


def _pad_truth(x: Array, widths: Any, mode: Any = "constant") -> Any:
    value = np.pad(x, widths, mode)
    if mode not in _COMPUTED:
        return value
    # Whether an infinity or a NaN becomes the other depends on a formula that is left open.
    undefined = ~np.isfinite(value) if mode in ("median", "linear_ramp") else False
    return Truth(value, magnitudes(x).max(), max(x.shape), undefined, rule=Rule.COMPOSITE)


def _pad_operands(case: Case, call: str = "") -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Terms() if call in _COMPUTED else ITEMS)]


def _padding(mode: str, theirs: str = "") -> Call:
    twin = (lambda f, x: f(x[None], _TORCH_WIDTHS, theirs)[0]) if theirs else no_twin
    return Call(lambda f, x: f(x, _WIDTHS, mode), twin)


def _positions(length: int, **fields: bool) -> tuple[Source, str]:
    return Indices(length, **{"may_stray": False, **fields}), "int32"


def _take_operands(case: Case, call: str = "") -> Any:
    """PyTorch raises where an index leaves the axis."""
    return typed(ITEMS, _positions(_ROWS, may_stray=call in ("fill", "clip")))(case)


def _filling(f: Function, x: Array, index: Array) -> Array:
    """An index counts from the end if it is negative, and gives NaN outside the axis."""
    inside = (index >= -_ROWS) & (index < _ROWS)
    return np.where(inside.reshape(len(index), -1), f(x, np.where(inside, index, 0), 0), np.nan)


def _on_copy(f: Function, x: Array, *others: Any) -> Array:
    x = x.copy()
    f(x, *others)
    return x


def _writing(twin: Function | None, *more: Any) -> Call:
    return Call(lambda f, *xs: f(*xs, *more, inplace=False), twin, lambda f, *xs: _on_copy(f, *xs, *more))


def _torch_grid(f: Function, x: Any, y: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # It asks for `indexing`.
        return f(x, y)[0]


_PAD_ORDER = Meaning(
    "JAX's widths start at the first axis, and PyTorch's at the last",
    "pad_width[::-1]",
    Call(lambda f, x: f(x, ((1, 0), (0, 1))), lambda f, x: f(x, (1, 0, 0, 1))),
    Call(lambda f, x: f(x, ((0, 1), (1, 0)))),
)
_PAD_MODES = {
    "edge": _padding("edge", "replicate"),
    "reflect": _padding("reflect", "reflect"),
    "wrap": _padding("wrap", "circular"),
    **{mode: _padding(mode) for mode in ("symmetric", *_COMPUTED)},
}
_WHOLE = Meaning(
    "JAX repeats each element, and PyTorch's Tensor.repeat the whole array",
    "jnp.tile",
    Call(lambda f, x: f(x, 2), lambda _, x: x.repeat(2), shapes=("3",)),
    Call(lambda _, x: jnp.tile(x, 2), truth=lambda _, x: np.tile(x, 2)),
)
_PIECES = Meaning(
    "JAX's number is how many pieces there are, and PyTorch's is the size of each",
    "jnp.split(x, np.arange(size, len(x), size))",
    # The start of the second piece, which has one shape under both meanings.
    Call(lambda f, x: f(x, 2)[1][:2], shapes=("6",)),
    Call(lambda f, x: f(x, [2, 4])[1][:2]),
)
_CUTS = Meaning(
    "JAX's list has the places to cut at, and PyTorch's the sizes of the pieces",
    "jnp.split(x, np.cumsum(sizes)[:-1])",
    Call(lambda f, x: f(x, [1, 2, 3])[2][:1], shapes=("6",)),
    Call(lambda f, x: f(x, [1, 3])[2][:1]),
    suffix="_list",
)
_INDEXING = Meaning(
    "JAX's first vector runs along the second axis, and PyTorch's along the first",
    'indexing="ij"',
    Call(lambda f, x, y: f(x, y)[0], _torch_grid, shapes=("3",)),
    Call(lambda f, x, y: f(x, y, indexing="ij")[0]),
)
_FILL = Call(lambda f, x, i: f(x, i, 0), no_twin, _filling)
_TWO = (ITEMS, ITEMS)

OPS = (
    move(
        "pad",
        "nn.functional.pad",
        _padding("constant", "constant"),
        truth=_pad_truth,
        operands=_pad_operands,
        shapes=("3x4",),
        calls=_PAD_MODES,
        meanings=[_PAD_ORDER],
    ),
    move(
        "repeat",
        "repeat_interleave",
        lambda f, x: f(x, 3, 1),
        meanings=[_WHOLE],
        same=["torch.Tensor.repeat"],
    ),
    move("tile", "tile", lambda f, x: f(x, (2,))),
    move("resize", None, lambda f, x: f(x, (3, 9))),
    move("roll", "roll", lambda f, x: f(x, -7), calls={"axes": lambda f, x: f(x, (1, -7), (0, 1))}),
    move("rot90", "rot90"),
    move(
        "split",
        "split",
        Call(lambda f, x: f(x, [1, 3]), lambda f, x: f(x, [1, 2, 1])),
        meanings=[_PIECES, _CUTS],
    ),
    move("array_split", "tensor_split", lambda f, x: f(x, 3, 1)),
    move(
        "meshgrid",
        "meshgrid",
        lambda f, x, y: f(x, y, indexing="xy"),
        operands=_TWO,
        shapes=("4__5",),
        meanings=[_INDEXING],
    ),
    move("tril", "tril", lambda f, x: f(x, -1)),
    move("triu", "triu", lambda f, x: f(x, 1)),
    move("diag", "diag", lambda f, x: f(x, 1), shapes=("8", "4x5")),
    move("diagflat", "diagflat", lambda f, x: f(x, -1), shapes=("2x4",)),
    move("diagonal", "diagonal", lambda f, x: f(x, 1), shapes=("3x4x2",)),
    move("append", None, operands=_TWO, shapes=("2x3__4",)),
    move("delete", None, lambda f, x: f(x, np.array([-1, 1]), 1)),
    move("insert", None, lambda f, x, new: f(x, np.array([4, -1, 1]), new), operands=_TWO, shapes=("7__3",)),
    move(
        "take",
        "index_select",
        Call(lambda f, x, i: f(x, i, 0), lambda f, x, i: f(x, 0, i)),
        operands=_take_operands,
        shapes=("4x5__6",),
        calls={"fill": _FILL, "clip": Call(lambda f, x, i: f(x, i, 0, mode="clip"), no_twin)},
        same=["torch.take"],
    ),
    move(
        "take_along_axis",
        "take_along_dim",
        Call(lambda f, x, i: f(x, i, 0), lambda f, x, i: f(x, i.long(), 0)),
        operands=_take_operands,
        shapes=("4x5__3x5",),
        calls={"fill": _FILL},
        same=["torch.gather"],
    ),
    # Which of two values for one place is kept is left open, so no index repeats.
    move(
        "put",
        "put",
        _writing(lambda f, x, i, new: f(x, i.long(), new)),
        operands=typed(ITEMS, _positions(12, may_repeat=False), ITEMS),
        shapes=("3x4__5__5",),
    ),
    move(
        "put_along_axis",
        "scatter",
        _writing(lambda f, x, i, new: f(x, 1, i.long(), new), 1),
        operands=typed(ITEMS, _positions(4, may_repeat=False), ITEMS),
        shapes=("3x4__3x2__3x2",),
    ),
    move("place", None, _writing(None), operands=typed(ITEMS, MASK, ITEMS), shapes=("3x4__3x4__3",)),
    move("fill_diagonal", None, _writing(None), operands=_TWO, shapes=("5x3__2",)),
    move(
        "choose",
        None,
        lambda f, x, i: f(i, x, mode="wrap"),
        operands=typed(ITEMS, _positions(7)),
        shapes=("4x5__5",),
    ),
    move(
        "select",
        None,
        lambda f, x, mask: f(list(mask), list(x)),
        operands=typed(ITEMS, MASK),
        shapes=("3x7",),
    ),
    move(
        "piecewise",
        None,
        lambda f, x, mask: f(x, list(mask), [lambda x: -x, 2, abs]),
        operands=typed(ITEMS, MASK),
        shapes=("12__2x12",),
    ),
    move(
        "compress",
        None,
        Call(lambda f, x, mask: f(mask, x, 0, size=3), truth=lambda f, x, mask: filled(f(mask, x, 0), 3)),
        operands=typed(ITEMS, MASK),
        shapes=("5x4__5",),
    ),
    move(
        "extract",
        None,
        Call(lambda f, x, mask: f(mask, x, size=12), truth=lambda f, x, mask: filled(f(mask, x), 12)),
        operands=typed(ITEMS, MASK),
    ),
)
