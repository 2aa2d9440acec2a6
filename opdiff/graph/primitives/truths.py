"""The truth of an equation from its primitive's name and parameters, without JAX."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array, Case, DType, dtype_of, in_pieces, widen
from opdiff.graph.primitives.tiles import Axes, Box
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.expectation import Expectation
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.folds import along, greatest, least, product, running, total

Params = Mapping[str, Any]
_OTHER_NAMES = {"add_any": "add"} | {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
_FEWEST_TERMS = 64
"""What a rerun allows for sums that it does not know of."""
_FOLDS = {"sum": total, "prod": product, "max": greatest, "min": least}


def _broadcast(x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any = None, **_: Any) -> Array:
    return np.asarray(x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))])


def _select(which: Array, first: Array, *others: Array, **_: Any) -> Array:
    """JAX leaves a selector out of range open, and lowers it to the nearest choice."""
    chosen = np.array(first)
    for number, other in enumerate(others, start=1):
        np.copyto(chosen, other, where=which >= number)
    return chosen


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "copy": lambda x, **_: x,
    "reshape": lambda x, new_sizes, dimensions=None, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "rev": lambda x, dimensions, **_: np.flip(x, tuple(dimensions)),
    "select_n": _select,
    "slice": _slice,
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "stop_gradient": lambda x, **_: x,
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
}
"""These take arrays of any dtype as they are, so a large one is never widened."""


def moved(primitive: str, params: Params, operands: Sequence[Array]) -> list[Array]:
    outputs = MOVES[primitive](*operands, **params)
    return [np.asarray(one) for one in (outputs if isinstance(outputs, list) else [outputs])]


def as_matrices(left: Array, right: Array, dimension_numbers: Any) -> tuple[Array, Array, list[int]]:
    """The operands of a `dot_general` as two stacks of matrices, and the shape of its result."""
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    terms = math.prod(left.shape[axis] for axis in left_summed)
    batch = [left.shape[axis] for axis in left_batch]

    def as_rows(x: Array, shared: Sequence[int], summed: Sequence[int]) -> tuple[Array, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*shared, *summed)]
        dims = [x.shape[axis] for axis in free]
        return x.transpose([*shared, *free, *summed]).reshape(math.prod(batch), math.prod(dims), terms), dims

    left, left_dims = as_rows(left, left_batch, left_summed)
    right, right_dims = as_rows(right, right_batch, right_summed)
    return left, right.swapaxes(1, 2), [*batch, *left_dims, *right_dims]


def dot(left: Array, right: Array, dimension_numbers: Any) -> Array:
    left, right, shape = as_matrices(left, right, dimension_numbers)
    return np.asarray((left @ right).reshape(shape))


def _dot(left: Array, right: Array, *bias: Array, dimension_numbers: Any) -> Truth:
    left, right, shape = as_matrices(left, right, dimension_numbers)
    value, scale = (left @ right).reshape(shape), (magnitudes(left) @ magnitudes(right)).reshape(shape)
    for one in bias:
        value, scale = value + one, scale + magnitudes(one)
    return Truth(value, scale=scale, terms=left.shape[2] + len(bias), rule=Rule.SUM, any_dtype=True)


def _cast(x: Array, to: DType) -> Truth:
    if to.is_integer and x.dtype.kind == "f":
        return Truth(
            np.trunc(np.nan_to_num(x)), undefined=~((x > to.lowest - 1) & (x < to.largest + 1)), dtype=to.name
        )
    return Truth(x != 0 if to.name == "bool" else x if to.is_complex else x.real, dtype=to.name)


def expectation_of(
    primitive: str, params: Params, operands: Sequence[Array], result: DType
) -> Expectation | None:
    """Its truth and rule, or None if only a rerun can judge it. `params` lacks those that are None."""
    dtype = dtype_of(operands[0]) if operands else result
    kind, _, fold = (
        primitive.partition("_") if primitive.startswith("reduce_") else (primitive[:3], "", primitive[3:])
    )
    if primitive in MOVES:
        return Expectation(result, Rule.EXACT, lambda *arrays: moved(primitive, params, arrays))
    if primitive == "dot_general":
        return Expectation(result, Rule.SUM, partial(_dot, dimension_numbers=params["dimension_numbers"]))
    if primitive == "convert_element_type":
        return Expectation(
            result, Rule.ROUNDED, partial(_cast, to=DTYPES[params["new_dtype"]]), pointwise=True
        )
    if primitive == "integer_pow":
        return Expectation(result, Rule.ELEMENTWISE, lambda x: np.power(x, params["y"]), pointwise=True)
    if kind in ("reduce", "cum") and fold in _FOLDS and all(one.size for one in operands):
        pattern = (
            along(tuple(params["axes"])) if kind == "reduce" else running(params["axis"], params["reverse"])
        )
        return Expectation(result, Rule.SUM, partial(_FOLDS[fold], pattern))
    op = BUILT_IN.get(_OTHER_NAMES.get(primitive, primitive))
    if op and op.pointwise and op.truth and not (params or op.variants[0].params) and dtype.name in op.dtypes:
        return op.expectation(Case(op.name, op.variants[0].name, dtype.name, op.shapes.quick[0], "normal"))
    return None


def axes_of(primitive: str, params: Params, operands: Sequence[Array]) -> list[Axes]:
    """How each operand lies along the output, for an equation that has an expectation and is no move."""
    if primitive == "dot_general":
        numbers = params["dimension_numbers"]
        free = count(len(numbers[1][0]))
        factors = [
            [
                None if axis in summed else batch.index(axis) if axis in batch else next(free)
                for axis in range(operand.ndim)
            ]
            for operand, summed, batch in zip(operands[:2], *numbers, strict=True)
        ]
        rank = next(free)
        return [*factors, *(_broadcast_axes(one, rank) for one in operands[2:])]
    if "axes" in params:
        kept = count()
        return [[None if axis in params["axes"] else next(kept) for axis in range(operands[0].ndim)]]
    # Elementwise, or running along `axis`.
    return [_broadcast_axes(one, max(one.ndim for one in operands), params.get("axis")) for one in operands]


def _broadcast_axes(operand: Array, rank: int, whole: int | None = None) -> Axes:
    lengths = enumerate(operand.shape, rank - operand.ndim)
    return [None if length == 1 or axis == whole else axis for axis, length in lengths]


def has_unique_result(primitive: str) -> bool:
    """Whether it has a single right output, as factorisations and solves do not."""
    op = BUILT_IN.get(primitive)
    return not (op and (op.observe or op.rule is Rule.RESIDUAL)) and primitive not in (
        "geqrf",
        "custom_linear_solve",
    )


def rerun_truth(primitive: str, reference: Array, dtype: DType, terms: int) -> Callable[[Box], Truth]:
    """The truth of any part of an output. Its sums are unknown, so its largest element is the scale."""
    if not dtype.is_inexact or (primitive in BUILT_IN and BUILT_IN[primitive].rule is Rule.EXACT):
        return lambda box: Truth(widen(np.asarray(reference[box])), rule=Rule.EXACT, dtype=dtype.name)
    sizes = (magnitudes(widen(piece)) for (piece,) in in_pieces(reference))
    peaks, sums = zip(*((one.max(initial=0), one.sum()) for one in sizes), strict=True)
    largest, mean = max(peaks), sum(sums) / max(reference.size, 1)

    def bounded(box: Box) -> Truth:
        value = widen(np.asarray(reference[box]))
        return Truth(
            value,
            magnitudes(value) + largest,
            terms=max(terms, _FEWEST_TERMS),
            rule=Rule.COMPOSITE,
            norm_scale=magnitudes(value) + mean,
            dtype=dtype.name,
        )

    return bounded
