"""Sorting and selecting by rank. Ties are judged by what each op promises of them."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import Array, Case, Items, Operand
from opdiff.cases.dtypes import EVERY_DTYPE, FLOATS
from opdiff.judge import Rule, Truth
from opdiff.ops.folds import KERNEL_DTYPES, ORDERED
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import COLUMNS, DEGENERATE, LONG_AND_SHORT, Shapes

_SIZES = Variant("sizes", dtypes=("float32",), shapes=DEGENERATE)
_COLUMNS = Variant("columns", {"axis": 0}, KERNEL_DTYPES, COLUMNS)
_ROWS = Shapes(("5x67",))


def _ranking(name: str, category: str, **fields: Any) -> Op:
    defaults = {"rule": Rule.EXACT, "operands": (Items(),), "shapes": LONG_AND_SHORT}
    return Op(name=name, category=category, **{**defaults, **fields})


def _arg(name: str) -> Op:
    """Both frameworks promise the first of equal elements, and let a NaN win."""

    def twin(torch: Any, x: Any, axis: int = -1, index_dtype: str = "int32") -> Any:
        if x.dtype == torch.bool:
            raise NotImplementedError(f"PyTorch has no {name} of bools")
        return getattr(torch, name)(x, axis).to(getattr(torch, index_dtype))

    return _ranking(
        name,
        "reduction",
        jax=lambda x, axis=-1, index_dtype="int32": getattr(lax, name)(x, axis % x.ndim, index_dtype),
        torch=twin,
        truth=lambda x, axis=-1, index_dtype="int32": Truth(getattr(np, name)(x, axis), dtype=index_dtype),
        dtypes=ORDERED,
        variants=(
            Variant(),
            _COLUMNS,
            _SIZES,
            Variant("uint8_index", {"index_dtype": "uint8"}, ("float32",), Shapes(("5x251",))),
        ),
    )


def _stable_order(keys: tuple[Array, ...], axis: int) -> Array:
    """As `lax.sort` documents: zeros are equal, NaN comes last, and complex keys go by real part first."""
    parts = [part for key in keys for part in ((key.real, key.imag) if np.iscomplexobj(key) else (key,))]
    return np.asarray(np.lexsort(parts[::-1], axis))


def _sort_truth(
    *operands: Array, axis: int = -1, keys: int = 1, stable: bool = True, **_: Any
) -> list[Truth]:
    order = _stable_order(operands[:keys], axis)
    return [Truth(np.take_along_axis(x, order, axis), signed_zero=stable) for x in operands]


def _torch_sort(
    torch: Any, *operands: Any, axis: int = -1, keys: int = 1, stable: bool = True, **_: Any
) -> Any:
    if operands[0].is_complex():
        raise NotImplementedError("PyTorch does not order complex numbers")
    arrays = list(operands)
    for key in reversed(range(keys)):
        values, order = torch.sort(arrays[key], dim=axis, stable=stable)
        arrays = [values if at == key else x.gather(axis, order) for at, x in enumerate(arrays)]
    return arrays


def _sort(*operands: Any, axis: int = -1, keys: int = 1, stable: bool = True, **_: Any) -> Any:
    return lax.sort(operands, axis, stable, keys)


def _sort_operands(case: Case, arrays: int = 1, **_: Any) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Items())] * arrays


def _k(x: Any, k: int, axis: int) -> int:
    return int(min(k, x.shape[axis]))


def _repeats(indices: Array) -> Array:
    """How often each row names an element that it has named already."""
    return np.asarray((np.diff(np.sort(indices)) == 0).sum(-1))


def _passed_over(x: Array, indices: Array) -> Array:
    """How many copies of each chosen element have a lower index, and yet were not chosen before it."""
    chosen = np.take_along_axis(x, indices, -1)[..., None]

    def copies_before(values: Array, places: Array) -> Array:
        # XLA ranks +0 above -0 and PyTorch ties them. Neither says so, and so neither is held to it.
        same = (values[..., None, :] == chosen) & (
            np.signbit(values * 1.0)[..., None, :] == np.signbit(chosen * 1.0)
        )
        return np.asarray((same & (np.arange(values.shape[-1]) < places[..., None])).sum(-1))

    return np.asarray(copies_before(x, indices) - copies_before(chosen[..., 0], np.arange(indices.shape[-1])))


def _observe_best(
    outputs: list[Array], x: Array, axis: int = -1, ties: bool = False, **_: Any
) -> list[Array]:
    """The values, the elements that the indices point at, and counts of broken promises."""
    values, indices, x = (np.moveaxis(array, axis, -1) for array in (*outputs, x))
    inside = np.clip(indices, 0, x.shape[-1] - 1)
    misnamed = _repeats(inside) + (inside != indices).sum(-1)
    return [values, np.take_along_axis(x, inside, -1), misnamed, *([_passed_over(x, inside)] if ties else [])]


def _best_truth(
    x: Array, k: int = 5, axis: int = -1, ties: bool = False, largest: bool = True
) -> list[Truth]:
    rising = np.sort(np.moveaxis(x, axis, -1))
    best = (rising[..., ::-1] if largest else rising)[..., :k]
    counts = [np.zeros(best.shape[:-1], int), *([np.zeros(best.shape, int)] if ties else [])]
    # Unlike `sort`, these ops do not say where a NaN ranks.
    values = Truth(best, undefined=np.isnan(rising[..., -1:]), signed_zero=False)
    return [values, values, *(Truth(count, dtype="int32") for count in counts)]


def _torch_best(
    torch: Any, x: Any, k: int = 5, axis: int = -1, ties: bool = False, largest: bool = True
) -> Any:
    if ties:
        # `torch.topk` promises nothing of ties, so code that needs their order sorts.
        ranked = torch.sort(x, dim=axis, descending=True, stable=True)
        values, indices = (one.narrow(axis, 0, _k(x, k, axis)) for one in ranked)
    else:
        values, indices = torch.topk(x, _k(x, k, axis), axis, largest)
    return values, indices.int()


def _observe_approximate(
    outputs: list[Array], x: Array, largest: bool, recall: float, case: Case
) -> list[Array]:
    """Short of full recall, only the best is sure to be found. The others must be elements, in order."""
    values, pointed_at, misnamed = _observe_best(outputs, x)
    if recall == 1:
        return [values, pointed_at, misnamed]
    # Subnormals that were compared as zeros show in the best element, under a cause of their own.
    found, named = map(case.dtype.flush, (values, pointed_at))
    rising = found[..., ::-1] if largest else found
    broken = (found != named).sum(-1) + (rising[..., 1:] < rising[..., :-1]).sum(-1)
    return [values[..., :1], pointed_at[..., :1], misnamed + broken * ~np.isnan(x).any(-1)]


def _approximate(name: str, largest: bool) -> Op:
    function: Function = getattr(lax, name)
    return _ranking(
        name,
        "reduction",
        jax=lambda x, recall: function(x, _k(x, 5, -1), recall_target=recall),
        torch=lambda torch, x, recall: _torch_best(torch, x, largest=largest),
        truth=lambda x, recall: _best_truth(x, 5 if recall == 1 else 1, largest=largest),
        observe=partial(_observe_approximate, largest=largest),
        dtypes=FLOATS,
        main_dtypes=("float32",),
        variants=(
            Variant(params={"recall": 0.95}),
            Variant("full_recall", {"recall": 1.0}, KERNEL_DTYPES[:2]),
            Variant("sizes", {"recall": 1.0}, ("float32",), DEGENERATE),
        ),
    )


OPS = (
    _arg("argmax"),
    _arg("argmin"),
    _ranking(
        "sort",
        "reduction",
        jax=_sort,
        torch=_torch_sort,
        truth=_sort_truth,
        operands=_sort_operands,
        dtypes=EVERY_DTYPE,
        variants=(
            Variant(),
            Variant("unstable", {"stable": False}, KERNEL_DTYPES),
            Variant("two_keys", {"arrays": 3, "keys": 2}, KERNEL_DTYPES, _ROWS, quick=True),
            _COLUMNS,
            _SIZES,
        ),
    ),
    _ranking(
        "sort_key_val",
        "indexing",
        jax=lambda keys, values, axis=-1: lax.sort_key_val(keys, values, axis),
        torch=_torch_sort,
        truth=_sort_truth,
        operands=(Items(), Items()),
        dtypes=EVERY_DTYPE,
        main_dtypes=("float32",),
        shapes=Shapes(("3x259",), (), LONG_AND_SHORT.grid, LONG_AND_SHORT.accepts),
        variants=(Variant(), _COLUMNS, _SIZES),
    ),
    _ranking(
        "top_k",
        "indexing",
        jax=lambda x, k=5, axis=-1, ties=False: lax.top_k(x, _k(x, k, axis), axis=axis),
        torch=_torch_best,
        truth=_best_truth,
        observe=_observe_best,
        dtypes=ORDERED,
        variants=(
            Variant(),
            Variant(
                "ties", {"k": 19, "ties": True}, KERNEL_DTYPES, Shapes(_ROWS.quick, ("4099",)), quick=True
            ),
            Variant("one", {"k": 1}, KERNEL_DTYPES, _ROWS),
            Variant("all", {"k": 67}, KERNEL_DTYPES, _ROWS),
            _COLUMNS,
            _SIZES,
        ),
    ),
    _approximate("approx_max_k", largest=True),
    _approximate("approx_min_k", largest=False),
)
