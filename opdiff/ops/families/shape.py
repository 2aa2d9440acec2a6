"""Ops that make, join, split or rearrange whole arrays."""

import math
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import Case, Dims, Items, Operand
from opdiff.cases.dtypes import NUMBERS
from opdiff.judge import Truth
from opdiff.ops.movement import BLOCK, SIZES, UNGRIDDED, also, mover
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import UNARY, Shapes, one_array

_shape = partial(mover, category="shape")
_ANY_RANK = Shapes(BLOCK.quick, (), UNARY.grid, one_array)
_WITH_SCALAR = (Variant(), Variant("sizes", dtypes=("float32",), shapes=Shapes(("4099", *UNARY.more[1:]))))


def _by_shape(name: str, jax: Function, target: Function, **fields: Any) -> Op:
    """An op that keeps the elements in their order, and gives them the shape `target(shape)`."""

    def reshape(x: Any) -> Any:
        return x.reshape(target(tuple(x.shape)))

    return _shape(name, jax, lambda torch, x: reshape(x), reshape, **fields)


def _by_broadcast(name: str, jax: Function, target: Function, **fields: Any) -> Op:
    return _shape(
        name,
        jax,
        lambda torch, x: x.expand(target(tuple(x.shape))),
        lambda x: np.broadcast_to(x, target(x.shape)),
        **fields,
    )


def _order(x: Any, order: Dims | None) -> Dims:
    return order or tuple(reversed(range(x.ndim)))


def _reshape(permute: Function, x: Any, order: Dims | None = None) -> Any:
    return (permute(x, order) if order else x).reshape(tuple(x.shape)[::-1])


def _halves(x: Any, axis: int) -> list[int]:
    return [x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2]


def _repeats(x: Any, last: int) -> Dims:
    return (2, *[1] * (x.ndim - 1)) if last == 1 else (*[2] * (x.ndim - 1), last)


def _widened(x: Any, at: int) -> Dims:
    """The shape with a new axis of 3 at a position, counted from the end if negative."""
    shape = list(x.shape)
    shape.insert(at % (x.ndim + 1), 3)
    return tuple(shape)


def _broadcast_in_dim(x: Any, at: int = 0) -> Any:
    kept = [axis for axis in range(x.ndim + 1) if axis != at % (x.ndim + 1)]
    return lax.broadcast_in_dim(x, _widened(x, at), kept)


def _array_and_scalar(case: Case) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Items()), Operand((), case.dtype, Items())]


def _iota_truth(dims: Dims, axis: int, case: Case) -> Truth:
    counts = np.indices(dims, sparse=True)[axis]
    counts = np.broadcast_to(counts, dims)
    # StableHLO does not say what becomes of a count that the format cannot hold.
    value = counts.astype(complex if case.dtype.is_complex else float if case.dtype.is_inexact else int)
    return Truth(value, undefined=counts > case.dtype.largest)


def _torch_iota(torch: Any, dims: Dims, axis: int, case: Case) -> Any:
    dtype = getattr(torch, case.dtype_name, None)
    if dtype is None or case.dtype.bits == 4 or dims[axis] - 1 > case.dtype.largest:
        raise NotImplementedError(f"PyTorch cannot count to {dims[axis] - 1} in {case.dtype_name}")
    trailing = len(dims) - 1 - axis % len(dims)
    return torch.arange(dims[axis], dtype=dtype).reshape(-1, *[1] * trailing).expand(dims)


def _iota(name: str, jax: Function, dims: Function, *more: Variant, **fields: Any) -> Op:
    return _shape(
        name,
        lambda case, axis=-1: jax(case.dtype.numpy, dims(case), axis % len(dims(case))),
        lambda torch, case, axis=-1: _torch_iota(torch, dims(case), axis, case),
        lambda case, axis=-1: _iota_truth(dims(case), axis, case),
        *more,
        operands=(),
        dtypes=NUMBERS,
        **fields,
    )


OPS = (
    _shape(
        "concatenate",
        lambda x, y, axis=-1: lax.concatenate((x, y), axis % x.ndim),
        lambda torch, x, y, axis=-1: torch.cat((x, y), axis),
        lambda x, y, axis=-1: np.concatenate((x, y), axis),
        also("uneven_rows", {"axis": 0}, "5x19__2x19"),
        also("empty_operand", {}, "5x19__5x0"),
        operands=(Items(), Items()),
    ),
    _shape(
        "stack",
        lambda x, y, axis=0: lax.stack((x, y), axis % (x.ndim + 1)),
        lambda torch, x, y, axis=0: torch.stack((x, y), axis),
        lambda x, y, axis=0: np.stack((x, y), axis),
        also("interleaved", {"axis": -1}),
        operands=(Items(), Items()),
        shapes=UNGRIDDED,
    ),
    _shape(
        "split",
        lambda x, axis=-1: lax.split(x, _halves(x, axis), axis),
        lambda torch, x, axis=-1: torch.split(x, _halves(x, axis), axis),
        lambda x, axis=-1: np.split(x, _halves(x, axis)[:1], axis),
        also("rows", {"axis": 0}),
    ),
    _shape(
        "unstack",
        lambda x, axis=0: lax.unstack(x, axis),
        lambda torch, x, axis=0: torch.unbind(x, axis),
        lambda x, axis=0: list(np.moveaxis(x, axis, 0)),
        # Each row is an output of its own, so only short axes will do.
        shapes=Shapes(("3x19",)),
        variants=(Variant(), also("columns", {"axis": 1}, "4099x2")),
    ),
    _shape(
        "reshape",
        lambda x, order=None: lax.reshape(x, x.shape[::-1], order),
        lambda torch, x, order=None: _reshape(torch.permute, x, order),
        partial(_reshape, np.transpose),
        also("permuted", {"order": (1, 2, 0)}),
    ),
    _shape(
        "transpose",
        lambda x, order=None: lax.transpose(x, _order(x, order)),
        lambda torch, x, order=None: x.permute(_order(x, order)),
        lambda x, order=None: x.transpose(_order(x, order)),
        also("tiled", {}, "67x131"),
        also("leading_axes", {"order": (1, 0, 2)}),
    ),
    _shape(
        "rev",
        lambda x, axes=(-1,): lax.rev(x, [axis % x.ndim for axis in axes]),
        lambda torch, x, axes=(-1,): x.flip(axes),
        lambda x, axes=(-1,): np.flip(x, axes),
        also("leading_axes", {"axes": (0, 1)}),
    ),
    _shape(
        "tile",
        lambda x, last=1: lax.tile(x, _repeats(x, last)),
        lambda torch, x, last=1: x.tile(_repeats(x, last)),
        lambda x, last=1: np.tile(x, _repeats(x, last)),
        also("every_axis", {"last": 3}),
    ),
    _by_shape("squeeze", lambda x: lax.squeeze(x[None], (0,)), lambda shape: shape),
    _by_shape("expand_dims", lambda x: lax.expand_dims(x, (0,)), lambda shape: (1, *shape)),
    _by_shape(
        "collapse",
        lambda x: lax.collapse(x, 0, min(2, x.ndim)),
        lambda shape: (math.prod(shape[:2]), *shape[2:]),
    ),
    _by_broadcast("broadcast", lambda x: lax.broadcast(x, (2,)), lambda shape: (2, *shape)),
    _by_broadcast(
        "broadcast_to_rank", lambda x: lax.broadcast_to_rank(x, x.ndim + 1), lambda shape: (1, *shape)
    ),
    _by_broadcast(
        "broadcast_like",
        lambda x: lax.broadcast_like(x, lax.broadcast(x, (2,))),
        lambda shape: (2, *shape),
        shapes=UNGRIDDED,
    ),
    _shape(
        "broadcast_in_dim",
        _broadcast_in_dim,
        lambda torch, x, at=0: x.unsqueeze(at).expand(_widened(x, at)),
        lambda x, at=0: np.broadcast_to(np.expand_dims(x, at), _widened(x, at)),
        also("middle", {"at": 1}),
        also("last", {"at": -1}),
    ),
    _shape(
        "full",
        lambda value, case: lax.full(case.dims[0], value),
        lambda torch, value, case: value.new_empty(case.dims[0]).fill_(value),
        lambda value, case: np.full(case.dims[0], value),
        operands=lambda case: _array_and_scalar(case)[1:],
        shapes=_ANY_RANK,
        variants=_WITH_SCALAR,
    ),
    _shape(
        "full_like",
        lax.full_like,
        lambda torch, x, value: torch.empty_like(x).fill_(value),
        np.full_like,
        operands=_array_and_scalar,
        shapes=_ANY_RANK,
        variants=_WITH_SCALAR,
    ),
    mover(
        "empty",
        lambda x: lax.dynamic_update_slice(lax.empty((2, *x.shape), x.dtype), x[None], [0] * (x.ndim + 1))[0],
        lambda torch, x: torch.empty_like(x).copy_(x),
        lambda x: x,
        category="unmapped",
        shapes=UNGRIDDED,
        notes="Its contents are unspecified, so it is written to and read back.",
    ),
    _iota(
        "iota",
        lambda dtype, dims, axis: lax.iota(dtype, dims[0]),
        lambda case: case.dims[0][-1:],
        main_dtypes=("float32", "bfloat16"),
        shapes=Shapes(("4099",), ("7",), BLOCK.grid, BLOCK.accepts),
        variants=(Variant(), Variant("sizes", dtypes=SIZES.dtypes, shapes=Shapes(("0", "1")))),
    ),
    _iota("broadcasted_iota", lax.broadcasted_iota, lambda case: case.dims[0], also("rows", {"axis": 0})),
    _shape(
        "shape_as_value",
        lambda case: lax.shape_as_value(case.dims[0]),
        None,
        lambda case: np.array(case.dims[0]),
        operands=(),
        dtypes=("int32",),
        main_dtypes=("int32",),
        shapes=UNGRIDDED,
        variants=(Variant(),),
    ),
)

EXCLUDED = {
    "broadcast_shapes": "computes a shape, not an array",
    "dtype": "returns a dtype, not an array",
}
