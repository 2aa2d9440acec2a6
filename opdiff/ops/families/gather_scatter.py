"""Ops that read or write at many indices, which may repeat or leave the array."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, Case, Dims, DType, Indices, Items, Operand
from opdiff.cases.dtypes import Kind
from opdiff.cases.inputs import Source
from opdiff.judge import Truth
from opdiff.ops import folds
from opdiff.ops.folds import KERNEL_DTYPES, SUMMABLE, Fold
from opdiff.ops.movement import UNGRIDDED, also, mover
from opdiff.ops.record import Function, Op, Variant

_WINDOW = 3


@dataclass(frozen=True)
class Access:
    """How indices address an array. A variant's params are the fields after `shape`."""

    shape: Dims
    layout: str = "last"
    """`last` or `rows`: whole slices at indices of one axis. `windows`: runs along the last axis.
    `points`: single elements by all their coordinates. `batched`: other indices for each row."""
    mode: str = "clip"
    index_dtype: str = "int32"
    unique: bool = False

    @property
    def axes(self) -> Dims:
        rank = len(self.shape)
        return {"rows": (0,), "points": tuple(range(rank))}.get(self.layout, (rank - 1,))

    @property
    def batch_axes(self) -> Dims:
        return tuple(range(len(self.shape) - 1)) if self.layout == "batched" else ()

    @property
    def collapsed_axes(self) -> Dims:
        return () if self.layout == "windows" else self.axes

    @property
    def window_axes(self) -> Dims:
        """The axes of the result that run within one slice."""
        kept = len(self.shape) - len(self.collapsed_axes) - len(self.batch_axes)
        return tuple(range(kept)) if self.layout == "last" else tuple(range(1, kept + 1))

    @property
    def slice_sizes(self) -> Dims:
        size = _WINDOW if self.layout == "windows" else 1
        return tuple(size if at in self.axes + self.batch_axes else n for at, n in enumerate(self.shape))

    @property
    def indices(self) -> Operand:
        length = min(self.shape[axis] for axis in self.axes)
        dims = (*self.shape[: len(self.batch_axes)], length // 2 + 1, len(self.axes))
        source = Indices(length, may_repeat=not self.unique, may_stray=self.mode != "promise_in_bounds")
        return Operand(dims, DTYPES[self.index_dtype], source)

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """The flat position of each element that is read or written, and whether it takes part."""
        last = np.array([self.shape[axis] - self.slice_sizes[axis] for axis in self.axes], indices.dtype)
        starts = np.clip(indices, 0, last).astype(np.int64)
        inside = (starts == indices).all(-1) | (self.mode == "clip")
        grid, first = np.arange(math.prod(self.shape)).reshape(self.shape), starts[..., 0]
        match self.layout:
            case "last":
                positions = grid[..., first]
            case "batched":
                positions = np.take_along_axis(grid, first, -1)
            case "windows":
                positions = np.moveaxis(grid[..., first[:, None] + np.arange(_WINDOW)], -2, 0)
            case _:
                positions = grid[tuple(starts.T)]
        if self.layout not in ("last", "batched"):
            inside = inside.reshape(-1, *[1] * (positions.ndim - 1))
        return positions, np.broadcast_to(inside, positions.shape).copy()

    def locate_tensors(self, torch: Any, indices: Any) -> tuple[Any, Any]:
        """PyTorch refuses an index out of range, so its twins get the mode applied beforehand."""
        positions, inside = self.locate(
            np.array(indices.tolist(), _wide(self.index_dtype)).reshape(indices.shape)
        )
        return torch.as_tensor(positions, device=indices.device), torch.as_tensor(
            inside, device=indices.device
        )

    def keywords(self, numbers: Function) -> dict[str, Any]:
        """Gather's and scatter's dimension numbers have the same fields in the same order."""
        fields = (self.window_axes, self.collapsed_axes, self.axes, self.batch_axes, self.batch_axes)
        return {"dimension_numbers": numbers(*fields), "mode": self.mode, "unique_indices": self.unique}


def _wide(index_dtype: str) -> Any:
    return np.uint64 if DTYPES[index_dtype].kind is Kind.UINT else np.int64


def _variants(dtypes: tuple[str, ...], thorough: bool = False) -> tuple[Variant, ...]:
    one = dtypes[:1]
    index_dtypes = ("int8", "uint8", "uint32", "int64") if thorough else ()
    return (
        also("fill_or_drop", {"mode": "fill"}, dtypes=dtypes, quick=thorough),
        also("unique", {"mode": "promise_in_bounds", "unique": True}, dtypes=dtypes),
        also("rows", {"layout": "rows", "mode": "fill"}, "19x67", dtypes=dtypes),
        also("points", {"layout": "points", "mode": "fill"}, "19x23", dtypes=one),
        also("batched", {"layout": "batched"}, dtypes=one),
        also("clipped_windows", {"layout": "windows"}, dtypes=one),
        also("dropped_windows", {"layout": "windows", "mode": "fill"}, dtypes=one),
        # The axis is longer than an 8-bit index can count.
        *(
            also(f"{mode}_{name}_index", {"index_dtype": name, "mode": mode}, "2x300", dtypes=one)
            for name in index_dtypes
            for mode in ("clip", "fill")
        ),
    )


def _fill_value(dtype: DType) -> Any:
    """What `lax.gather` documents for a slice that is out of range."""
    if dtype.is_inexact:
        return np.nan
    return dtype.lowest if dtype.kind is Kind.INT else dtype.largest


def _gather(x: Any, indices: Any, **params: Any) -> Any:
    access = Access(x.shape, **params)
    return lax.gather(
        x, indices, slice_sizes=access.slice_sizes, **access.keywords(lax.GatherDimensionNumbers)
    )


def _torch_gather(torch: Any, x: Any, indices: Any, *, case: Case, **params: Any) -> Any:
    positions, inside = Access(tuple(x.shape), **params).locate_tensors(torch, indices)
    taken = x.flatten().index_select(0, positions.flatten()).reshape(positions.shape)
    return taken if inside.all() else taken.masked_fill(~inside, _fill_value(case.dtype))


def _gather_truth(x: Array, indices: Array, *, case: Case, **params: Any) -> Array:
    positions, inside = Access(x.shape, **params).locate(indices)
    return np.where(inside, x.ravel()[positions], np.array(_fill_value(case.dtype), x.dtype))


def _read_operands(case: Case, **params: Any) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Items()), Access(case.dims[0], **params).indices]


def _write_operands(source: Source) -> Function:
    def operands(case: Case, **params: Any) -> list[Operand]:
        access = Access(case.dims[0], **params)
        positions, _ = access.locate(np.zeros(access.indices.dims, np.int64))
        array, updates = (Operand(dims, case.dtype, source) for dims in (access.shape, positions.shape))
        return [array, access.indices, updates]

    return operands


def _into(shape: Dims, positions: Array) -> Fold:
    """The fold of the array's elements followed by the updates, one for each of `positions`."""

    def fold(ufunc: np.ufunc, values: Array) -> Array:
        result, updates = np.split(values.copy(), [math.prod(shape)])
        ufunc.at(result, positions, updates)
        return result.reshape(shape)

    return fold


def _overwrite(x: Array, positions: Array, updates: Array) -> Truth:
    result = x.flatten()
    result[positions] = updates
    # StableHLO leaves the order of updates open, so it is open which of several stays.
    contested = np.bincount(positions, minlength=x.size) > 1
    return Truth(result.reshape(x.shape), undefined=contested.reshape(x.shape))


def _scatter(
    name: str, write: Function, combine: Function, source: Source, thorough: bool = False, **fields: Any
) -> Op:
    """`write` (on tensors) and `combine` (the truth) take the array, flat positions and flat updates."""

    def jax(x: Any, indices: Any, updates: Any, **params: Any) -> Any:
        keywords = Access(x.shape, **params).keywords(lax.ScatterDimensionNumbers)
        return getattr(lax, name)(x, indices, updates, **keywords)

    def twin(torch: Any, x: Any, indices: Any, updates: Any, **params: Any) -> Any:
        positions, inside = Access(tuple(x.shape), **params).locate_tensors(torch, indices)
        return write(x.flatten(), positions[inside], updates[inside]).reshape(x.shape)

    def truth(x: Array, indices: Array, updates: Array, **params: Any) -> Any:
        positions, inside = Access(x.shape, **params).locate(indices)
        return combine(x, positions[inside], updates[inside])

    variants = _variants(KERNEL_DTYPES, thorough)
    return mover(
        name, jax, twin, truth, *variants, category="indexing", operands=_write_operands(source), **fields
    )


def _combining(name: str, reducer: str, write: Function, negate: bool = False, **fields: Any) -> Op:
    def combine(x: Array, positions: Array, updates: Array) -> Truth:
        values = np.append(x, -updates if negate else updates)
        return folds.TRUTHS[reducer](_into(x.shape, positions), values)

    fields = {"rule": folds.RULES[reducer], "dtypes": folds.TAKES[reducer], **fields}
    return _scatter(name, write, combine, folds.SOURCES[reducer], **fields)


def _reducing(how: str) -> Function:
    return lambda x, positions, updates: x.scatter_reduce(0, positions, updates, how)


def _scatter_apply(x: Any, indices: Any, **params: Any) -> Any:
    access = Access(x.shape, **params)
    positions, _ = access.locate(np.zeros(indices.shape, np.int64))
    keywords = access.keywords(lax.ScatterDimensionNumbers)
    return lax.scatter_apply(x, indices, lax.neg, update_shape=positions.shape, **keywords)


def _negated_per_index(x: Array, indices: Array, **params: Any) -> Array:
    positions, inside = Access(x.shape, **params).locate(indices)
    visits = np.bincount(positions[inside], minlength=x.size).reshape(x.shape)
    return np.where(visits % 2 == 1, -x, x)


OPS = (
    mover(
        "gather",
        _gather,
        _torch_gather,
        _gather_truth,
        *_variants(("float32", "bfloat16", "int8", "uint32", "bool", "complex64"), thorough=True),
        category="indexing",
        operands=_read_operands,
    ),
    mover(
        "index_take",
        lambda x, indices: lax.index_take(x, indices.T, (x.ndim - 1,)),
        lambda torch, x, indices: x.index_select(-1, indices[:, 0] % x.shape[-1]).movedim(-1, 0),
        lambda x, indices: np.moveaxis(x[..., indices[:, 0] % x.shape[-1]], -1, 0),
        category="indexing",
        operands=_read_operands,
    ),
    _scatter("scatter", lambda x, positions, updates: x.scatter(0, positions, updates), _overwrite, Items()),
    _combining(
        "scatter_add",
        "add",
        lambda x, positions, updates: x.scatter_add(0, positions, updates),
        main_dtypes=KERNEL_DTYPES[:2],
        thorough=True,
    ),
    _combining(
        "scatter_sub",
        "add",
        lambda x, positions, updates: x.index_add(0, positions, updates, alpha=-1),
        negate=True,
        shapes=UNGRIDDED,
    ),
    _combining("scatter_mul", "mul", _reducing("prod")),
    _combining("scatter_max", "max", _reducing("amax")),
    _combining("scatter_min", "min", _reducing("amin")),
    mover(
        "scatter_apply",
        _scatter_apply,
        None,
        _negated_per_index,
        *_variants(("float32",)),
        category="unmapped",
        operands=_read_operands,
        dtypes=SUMMABLE,
        shapes=UNGRIDDED,
    ),
)
