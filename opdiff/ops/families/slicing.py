"""Ops that read or write one block of an array, at a fixed place or at one known only at run time."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Case, Dims, Indices, Items, Operand
from opdiff.ops.movement import UNGRIDDED, also, mover
from opdiff.ops.record import Function, Op, Variant

Config = tuple[int, int, int]

_indexing = partial(mover, category="indexing")
_ROWS = also("rows", {"axis": 0})
_INDEX_DTYPES = tuple(
    also(f"{name}_index", {"index_dtype": name}, dtypes=("float32",)) for name in ("uint8", "uint32", "int64")
)


def _at(x: Any, axis: int, place: slice | int) -> tuple[slice | int, ...]:
    return (*[slice(None)] * (axis % x.ndim), place)


def _half(length: int) -> int:
    return max(length // 2, 1)


def _static(name: str, jax: Function, read: Function, *more: Variant) -> Op:
    """`read` is Python indexing, which NumPy and PyTorch share."""
    return _indexing(name, jax, lambda torch, x, **params: read(x, **params), read, *more)


def _span(x: Any, axis: int = -1, start: int = 0, step: int = 1) -> Any:
    return x[_at(x, axis, slice(start, start + _half(x.shape[axis]), step))]


def _slice(x: Any, axis: int = -1, start: int = 0, step: int = 1) -> Any:
    starts, limits, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    starts[axis], limits[axis], steps[axis] = start, start + _half(x.shape[axis]), step
    return lax.slice(x, starts, limits, steps)


def _pad(x: Any, value: Any, new: Function, config: Config) -> Any:
    """Along the last axis. `new(shape)` allocates, and a negative width cuts."""
    low, high, interior = config
    spread = max(x.shape[-1] * (interior + 1) - interior, 0)
    before, length = max(low, 0), max(low, 0) + spread + max(high, 0)
    padded = new((*x.shape[:-1], length))
    padded[...] = value
    padded[..., before : before + spread : interior + 1] = x
    return padded[..., max(-low, 0) : length - max(-high, 0)]


def _start(index: Any, length: int, size: int) -> int:
    """A negative start counts from the end, and then the block is moved inside the array."""
    start = int(index)
    return min(max(start + length if start < 0 else start, 0), length - size)


def _block(x: Any, index: Any, axis: int, size: int) -> tuple[slice | int, ...]:
    start = _start(index, x.shape[axis], size)
    return _at(x, axis, slice(start, start + size))


def _starts(x: Any, index: Any, axis: int) -> list[Any]:
    return [index if at == axis % x.ndim else lax.full_like(index, 0) for at in range(x.ndim)]


def _resized(shape: Dims, axis: int, size: int) -> Dims:
    return tuple(size if at == axis % len(shape) else length for at, length in enumerate(shape))


def _operands(case: Case, size: Function | None, axis: int = -1, index_dtype: str = "int32") -> list[Operand]:
    """The array, the block to write if there is a `size`, and the start."""
    dims = case.dims[0]
    arrays = [dims, _resized(dims, axis, size(dims[axis]))] if size else [dims]
    index = Operand((), DTYPES[index_dtype], Indices(dims[axis]))
    return [*(Operand(one, case.dtype, Items()) for one in arrays), index]


def _dynamic_read(name: str, jax: Function | None, size: Function, *more: Variant, **fields: Any) -> Op:
    """`jax(x, index, size, axis)`, where `size(length)` is the block's extent along the axis."""

    def read(x: Any, index: Any, axis: int = -1, **_: Any) -> Any:
        return x[_block(x, index, axis, size(x.shape[axis]))]

    return _indexing(
        name,
        jax and (lambda x, index, axis=-1, **_: jax(x, index, size(x.shape[axis]), axis)),
        lambda torch, *operands, **params: read(*operands, **params),
        read,
        _ROWS,
        *more,
        operands=partial(_operands, size=None),
        **fields,
    )


def _write(x: Any, update: Any, index: Any, axis: int = -1, **_: Any) -> Any:
    x[_block(x, index, axis, update.shape[axis])] = update
    return x


def _dynamic_write(name: str, jax: Function | None, size: Function, *more: Variant, **fields: Any) -> Op:
    return _indexing(
        name,
        jax and (lambda x, update, index, axis=-1, **_: jax(x, update, index, axis % x.ndim)),
        lambda torch, x, *rest, **params: _write(x.clone(), *rest, **params),
        lambda x, *rest, **params: _write(x.copy(), *rest, **params),
        _ROWS,
        *more,
        operands=partial(_operands, size=size),
        **fields,
    )


def _reader(name: str) -> Function | None:
    """For functions that take a start on every axis. `block_slice` takes the block's shape first."""

    def read(x: Any, index: Any, size: int, axis: int) -> Any:
        starts, sizes = _starts(x, index, axis), _resized(x.shape, axis, size)
        return getattr(lax, name)(x, *((sizes, starts) if name == "block_slice" else (starts, sizes)))

    return read if hasattr(lax, name) else None


def _writer(name: str) -> Function | None:
    write = getattr(lax, name, None)
    return write and (lambda x, update, index, axis: write(x, update, _starts(x, index, axis)))


_STRIDED = also("strided", {"start": 2, "step": 3})
_ONE_EACH_SIDE = (1, 1, 0)

OPS = (
    _static("slice", _slice, _span, _STRIDED, _ROWS),
    _static(
        "slice_in_dim",
        lambda x, axis=-1, start=0, step=1: lax.slice_in_dim(
            x, start, start + _half(x.shape[axis]), step, axis
        ),
        _span,
        _STRIDED,
    ),
    _static(
        "index_in_dim",
        lambda x, axis=-1: lax.index_in_dim(x, x.shape[axis] // 2, axis, keepdims=False),
        lambda x, axis=-1: x[_at(x, axis, x.shape[axis] // 2)],
        _ROWS,
    ),
    _indexing(
        "pad",
        lambda x, value, config=_ONE_EACH_SIDE: lax.pad(x, value, [*[(0, 0, 0)] * (x.ndim - 1), config]),
        lambda torch, x, value, config=_ONE_EACH_SIDE: _pad(x, value, x.new_empty, config),
        lambda x, value, config=_ONE_EACH_SIDE: _pad(x, value, partial(np.empty, dtype=x.dtype), config),
        also("interior", {"config": (0, 3, 2)}),
        also("negative", {"config": (-2, -3, 1)}, quick=True),
        operands=lambda case, **_: [Operand(dims, case.dtype, Items()) for dims in (case.dims[0], ())],
    ),
    _dynamic_read("dynamic_slice", _reader("dynamic_slice"), _half, *_INDEX_DTYPES),
    _dynamic_read("block_slice", _reader("block_slice"), _half, shapes=UNGRIDDED),
    _dynamic_read("dynamic_slice_in_dim", lax.dynamic_slice_in_dim, _half),
    _dynamic_read(
        "dynamic_index_in_dim",
        lambda x, index, size, axis: lax.dynamic_index_in_dim(x, index, axis),
        lambda _: 1,
    ),
    _dynamic_write("dynamic_update_slice", _writer("dynamic_update_slice"), _half, *_INDEX_DTYPES),
    _dynamic_write("block_update", _writer("block_update"), _half, shapes=UNGRIDDED),
    _dynamic_write("dynamic_update_slice_in_dim", lax.dynamic_update_slice_in_dim, _half),
    _dynamic_write("dynamic_update_index_in_dim", lax.dynamic_update_index_in_dim, lambda _: 1),
)
