"""Functions of jax.numpy that sort, search, count and make sets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, Values
from opdiff.judge import Truth
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.families.moves import ITEMS, filled, move, no_twin
from opdiff.ops.library.table import Call, Meaning, elementwise
from opdiff.ops.record import Function, Op

_ROWS = ("3x7", "3x1031")
_TWO = (ITEMS, ITEMS)
_KTH, _SIZE = 3, 16
_PLAINLY = Call()


def _in_32_bits(twin: Function, f: Function, *tensors: Any) -> Any:
    """PyTorch's indices and counts have 64 bits, and JAX's 32."""
    answer = twin(f, *tensors)
    outputs = answer if isinstance(answer, tuple | list) else [answer]
    return [one.int() if one.element_size() == 8 else one for one in outputs]


def _narrowed(call: Call | Function) -> Call:
    call = call if isinstance(call, Call) else Call(call)
    return replace(call, torch=partial(_in_32_bits, call.torch or call.jax))


def integers(name: str, torch: str | None, call: Call | Function = _PLAINLY, **fields: Any) -> Op:
    """An op whose results are indices, counts or bools."""
    calls = {key: _narrowed(one) for key, one in fields.pop("calls", {}).items()}
    return move(name, torch, _narrowed(call), calls=calls, differentiable=False, **fields)


def _rows(f: Function, x: Any) -> Any:
    return f(x, -1)


def _sorted(x: Array) -> Truth:
    """By the real part first, also where the other is NaN. Either of the two zeros may come first."""
    return Truth(np.take_along_axis(x, np.lexsort((x.imag, x.real)), -1), signed_zero=False)


def _not_nan(name: str) -> Op:
    """No one promises which of two equal zeros is picked."""

    def truth(x: Array, y: Array) -> Truth:
        return Truth(getattr(np, name)(x, y), signed_zero=False)

    return elementwise(f"jnp.{name}", name, Values(), Values(), truth=truth, bound=Bound.EXACT)


def _nan_arg(pick: np.ufunc, x: Array, axis: int) -> Array:
    """NumPy may pick a NaN beside an infinity. A row of NaN gives -1, as JAX documents."""
    is_best = x == pick.reduce(x, axis, keepdims=True)
    return np.where(is_best.any(axis), is_best.argmax(axis), -1)


def _in_order(values: Any) -> Any:
    """The order on each side of the pivot is left open."""
    xp = values.__array_namespace__()
    return xp.concat([xp.sort(values[:_KTH]), values[_KTH : _KTH + 1], xp.sort(values[_KTH + 1 :])])


def _partitioned(x: Array) -> Truth:
    """JAX documents that a NaN's place depends on its sign, which a truth cannot see."""
    return Truth(np.sort(x), undefined=np.isnan(x).any(), signed_zero=False)


def _partition(name: str, call: Function) -> Op:
    return move(name, None, Call(call, truth=lambda f, x: f(x)), truth=_partitioned, shapes=("19",))


def _top_truth(x: Array, mode: str) -> list[Truth]:
    """As for `lax.top_k`, no one says where a NaN ranks, or which zero comes first."""
    best = np.sort(x)[:_KTH] if mode == "smallest" else -np.sort(-x)[:_KTH]
    return [Truth(best, undefined=np.isnan(x).any(), signed_zero=False)] * 2


def _top(mode: str) -> Call:
    """The values, and the elements that the indices point at, since the order of ties is left open."""

    def pointed(x: Any, values: Any, indices: Any) -> tuple[Any, Any]:
        return values, x[indices]

    return Call(
        lambda f, x: pointed(x, *f(x, _KTH, mode=mode)),
        lambda f, x: pointed(x, *f(x, _KTH, largest=mode == "largest")),
        lambda f, x: f(x, mode),
    )


def _rising_edges(x: Array, edges: Array, **_: Any) -> tuple[Array, Array]:
    return x, np.sort(np.where(np.isnan(edges), 0, edges))


def _search(name: str, torch: str, call: Call | Function, **fields: Any) -> Op:
    return integers(name, torch, call, operands=_TWO, shapes=("67__19",), prepare=_rising_edges, **fields)


def _method(method: str) -> Call:
    return Call(lambda f, x, edges: f(edges, x, method=method), no_twin, lambda f, x, edges: f(edges, x))


def _found(name: str, torch: str | None, twin: Function | None = None) -> Op:
    def truth(f: Function, x: Array, size: int) -> Any:
        found = f(x)
        return tuple(filled(one, size) for one in found) if isinstance(found, tuple) else filled(found, size)

    call = Call(lambda f, x: f(x, size=_SIZE), twin, lambda f, x: f(x, _SIZE))
    return integers(name, torch, call, truth=partial(truth, getattr(np, name)))


def _torch_filled(values: Any) -> Any:
    result = values.new_zeros(_SIZE, *values.shape[1:])
    result[: len(values)] = values[:_SIZE]
    return result


def _unique_truth(fields: tuple[str, ...], equal_nan: bool, x: Array) -> list[Truth]:
    """PyTorch keeps every NaN, and either zero may stand for both."""
    parts = np.unique(x, True, True, True, equal_nan=equal_nan)
    named = dict(zip(("values", "indices", "inverse", "counts"), parts, strict=True))
    # The index that stands beside a filled value is not documented.
    is_open = {"indices": np.arange(_SIZE) >= len(parts[0])}
    return [
        Truth(
            named[one] if one == "inverse" else filled(named[one], _SIZE),
            undefined=is_open.get(one, False),
            disputed=np.isnan(x).any(),
            signed_zero=False,
        )
        for one in fields
    ]


def _unique(name: str, torch: str | None, *fields: str) -> Op:
    call = Call(
        lambda f, x: f(x, size=_SIZE, fill_value=0), lambda f, x: _torch_filled(f(x)), lambda f, x: f(x)
    )
    # The array API's functions keep every NaN.
    truth = partial(_unique_truth, ("values", *fields), name == "unique")
    return move(name, torch, call, truth=truth, shapes=(str(_SIZE),), differentiable=name == "unique")


def _set(name: str) -> Op:
    def truth(x: Array, y: Array) -> Truth:
        # Whether one NaN is the same member as another is left open.
        has_nan = np.isnan(x).any() or np.isnan(y).any()
        return Truth(filled(getattr(np, name)(x, y), _SIZE), undefined=has_nan, signed_zero=False)

    call = Call(lambda f, x, y: f(x, y, size=_SIZE, fill_value=0), truth=lambda f, x, y: f(x, y))
    return move(name, None, call, truth=truth, operands=_TWO, shapes=("9__5",), differentiable=False)


_RIGHT = Meaning(
    "a value on an edge goes to the bin above it in JAX, and to the one below in PyTorch's bucketize",
    "right=True",
    _narrowed(lambda f, _, edges: f(edges, edges)),
    Call(lambda f, _, edges: f(edges, edges, right=True)),
)
OPS = (
    move("sort", "sort", Call(torch=lambda f, x: f(x).values), truth=_sorted, shapes=_ROWS),
    integers(
        "argsort",
        "argsort",
        Call(torch=lambda f, x: f(x, stable=True), truth=lambda f, x: f(x, stable=True)),
        shapes=_ROWS,
        calls={
            "descending": Call(
                lambda f, x: f(x, descending=True, stable=True),
                truth=lambda _, x: np.lexsort((-x, ~np.isnan(x))),
            )
        },
    ),
    integers("lexsort", None, shapes=("3x19",)),
    move("sort_complex", None, truth=_sorted, dtypes=("complex64",), shapes=("19",)),
    _partition("partition", lambda f, x: _in_order(f(x, _KTH))),
    _partition("argpartition", lambda f, x: _in_order(x[f(x, _KTH)])),
    move(
        "top_k",
        "topk",
        _top("largest"),
        truth=_top_truth,
        shapes=("19",),
        calls={"smallest": _top("smallest")},
    ),
    integers("argmax", "argmax", shapes=_ROWS),
    integers("argmin", "argmin", shapes=_ROWS),
    integers("nanargmax", None, _rows, truth=partial(_nan_arg, np.fmax)),
    integers("nanargmin", None, _rows, truth=partial(_nan_arg, np.fmin)),
    _search(
        "searchsorted",
        "searchsorted",
        lambda f, x, edges: f(edges, x),
        calls={
            "right": lambda f, x, edges: f(edges, x, side="right"),
            "sort": _method("sort"),
            "compare_all": _method("compare_all"),
        },
    ),
    _search(
        "digitize", "bucketize", Call(torch=lambda f, x, edges: f(x, edges, right=True)), meanings=[_RIGHT]
    ),
    _not_nan("fmax"),
    _not_nan("fmin"),
    integers("isreal", "isreal", dtypes=("complex64",)),
    integers("iscomplex", None, dtypes=("complex64",)),
    integers("any", "any", _rows),
    integers("all", "all", _rows),
    integers("count_nonzero", "count_nonzero", _rows, shapes=_ROWS),
    integers(
        "allclose",
        "allclose",
        Call(torch=lambda f, x, y: x.new_tensor(f(x, y)).bool()),
        operands=_TWO,
        shapes=("2",),
    ),
    integers(
        "array_equal",
        "equal",
        Call(torch=lambda f, x, y: x.new_tensor(f(x, y)).bool()),
        operands=_TWO,
        shapes=("2",),
    ),
    integers("array_equiv", None, operands=_TWO, shapes=("2x2__2",)),
    _found("nonzero", "nonzero", lambda f, x: [_torch_filled(one) for one in f(x, as_tuple=True)]),
    _found("argwhere", "argwhere", lambda f, x: _torch_filled(f(x))),
    _found("flatnonzero", None),
    integers("isin", "isin", operands=_TWO, shapes=("19__7",)),
    _unique("unique", "unique"),
    _unique("unique_values", None),
    _unique("unique_counts", None, "counts"),
    _unique("unique_inverse", None, "inverse"),
    _unique("unique_all", None, "indices", "inverse", "counts"),
    *map(_set, ("union1d", "intersect1d", "setdiff1d", "setxor1d")),
)
