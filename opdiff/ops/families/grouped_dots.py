"""Matrix products whose operands come in ragged groups, or in scaled or sparse blocks."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, Case, Indices, Operand
from opdiff.cases.contractions import PAIRED_TERMS, BlockScales, GroupSizes
from opdiff.cases.dtypes import BOOL
from opdiff.judge import Rule, Truth
from opdiff.ops.contraction import (
    KERNEL_DTYPES,
    SUMMABLE,
    contract,
    precision,
    refuse_widening,
    sum_of_products,
    widening,
)
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes

_GROUPS = 4
_BLOCK = 32
_SPARSE_GROUP = 4
_MATMUL = (((1,), (0,)), ((), ()))
_matmul = partial(contract, "...mk,...kn->...mn")
# For each kind of ragged axis: the dot's dimension numbers, that axis, and the right operand's group axes.
_RAGGED: dict[str, Any] = {
    "rows": ((((1,), (1,)), ((), ())), [0], [0]),
    "contraction": (_MATMUL, [1], []),
    "batch": ((((2,), (1,)), ((0,), (0,))), [0], []),
}


def _ragged_operands(case: Case, ragged: str = "rows", **_: Any) -> list[Operand]:
    sizes = GroupSizes(case.dims[0][_RAGGED[ragged][1][0]])
    matrices = [Operand(dims, case.dtype, PAIRED_TERMS) for dims in case.dims]
    return [*matrices, Operand((_GROUPS,), DTYPES["int32"], sizes)]


def _groups(lhs: Any, rhs: Any, sizes: Any, ragged: str) -> Iterator[tuple[Any, Any]]:
    for group, (start, stop) in enumerate(pairwise(np.cumsum([0, *sizes.tolist()]))):
        if ragged == "contraction":
            yield lhs[None, :, start:stop], rhs[None, start:stop]
        else:
            yield lhs[start:stop], rhs[group] if ragged == "rows" else rhs[start:stop]


def _ragged_truth(lhs: Array, rhs: Array, sizes: Array, ragged: str = "rows", **options: Any) -> Truth:
    def product(left: Array, right: Array) -> Array:
        return np.concatenate([_matmul(*pair) for pair in _groups(left, right, sizes, ragged)])

    terms = np.maximum(sizes, 1)[:, None, None] if ragged == "contraction" else lhs.shape[-1]
    return sum_of_products(product, lhs, rhs, terms, **options)


def _torch_ragged(torch: Any, lhs: Any, rhs: Any, sizes: Any, ragged: str = "rows", **options: Any) -> Any:
    refuse_widening(options)
    return torch.cat([left @ right for left, right in _groups(lhs, rhs, sizes, ragged)])


def _ragged_dot_general(lhs: Any, rhs: Any, sizes: Any, ragged: str, **options: Any) -> Any:
    return lax.ragged_dot_general(lhs, rhs, sizes, lax.RaggedDotDimensionNumbers(*_RAGGED[ragged]), **options)


def _ragged(name: str, jax: Function, shapes: Shapes, *variants: Variant) -> Op:
    return Op(
        name=name,
        category="unmapped",
        jax=jax,
        torch=_torch_ragged,
        truth=_ragged_truth,
        rule=Rule.SUM,
        operands=_ragged_operands,
        dtypes=tuple(name for name in SUMMABLE if name not in BOOL),
        shapes=shapes,
        variants=variants,
    )


def _block_operands(case: Case, sparse: bool = False, **_: Any) -> list[Operand]:
    """The matrices, then the slots of a sparse left one, or else the scales of both."""
    left, right = case.dims
    matrices = [Operand(dims, case.dtype, PAIRED_TERMS) for dims in case.dims]
    if sparse:
        return [*matrices, Operand(left, DTYPES["int32"], Indices(_SPARSE_GROUP, may_stray=False))]
    blocks = left[-1] // _BLOCK
    scales = ((*left[:-1], blocks), (*right[:-2], blocks, right[-1]))
    return [*matrices, *(Operand(dims, DTYPES["float8_e8m0fnu"], BlockScales()) for dims in scales)]


def _block_truth(lhs: Array, rhs: Array, *extras: Array, sparse: bool = False, **options: Any) -> Truth:
    terms = lhs.shape[-1]
    if sparse:
        kept = extras[0][..., None] == np.arange(_SPARSE_GROUP)
        lhs = np.where(kept, lhs[..., None], 0).reshape(len(lhs), -1)
    else:
        lhs, rhs = lhs * extras[0].repeat(_BLOCK, -1), rhs * extras[1].repeat(_BLOCK, -2)
    return sum_of_products(_matmul, lhs, rhs, terms, **options)


def _torch_scaled(torch: Any, lhs: Any, rhs: Any, left: Any, right: Any, **options: Any) -> Any:
    if lhs.dtype != getattr(torch, options["preferred_element_type"]):
        refuse_widening(options)
    left, right = left.to(lhs.dtype), right.to(lhs.dtype)
    return (lhs * left.repeat_interleave(_BLOCK, -1)) @ (rhs * right.repeat_interleave(_BLOCK, -2))


def _scaled_dot(lhs: Any, rhs: Any, lhs_scale: Any, rhs_scale: Any, **options: Any) -> Any:
    return lax.scaled_dot(lhs, rhs, lhs_scale=lhs_scale, rhs_scale=rhs_scale, **options)


def _dot_general_ext(lhs: Any, rhs: Any, *extras: Any, sparse: bool = False, **options: Any) -> Any:
    newer: Any = lax
    if sparse:
        sparsity = newer.StructuredSparsity(extras[0], n=1, m=_SPARSE_GROUP, stride=1, dimension=1)
        options["lhs_sparsity"] = sparsity
    else:
        options["lhs_block_scaling"], options["rhs_block_scaling"] = map(newer.BlockScaling, extras)
    return newer.dot_general_ext(lhs, rhs, _MATMUL, **options)


def _blocked(name: str, jax: Function | None, torch: Function | None, *variants: Variant) -> Op:
    return Op(
        name=name,
        category="unmapped",
        jax=jax,
        torch=torch,
        truth=_block_truth,
        rule=Rule.SUM,
        operands=_block_operands,
        dtypes=("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "bfloat16", "float16", "float32"),
        main_dtypes=("float8_e4m3fn", "bfloat16", "float32"),
        shapes=_BLOCKS,
        variants=variants,
    )


_ROWS = Shapes((f"33x7__{_GROUPS}x7x19",))
_MORE_ROWS = Shapes((f"64x256__{_GROUPS}x256x16",), (f"1x3__{_GROUPS}x3x1",))
_CONTRACTION = Shapes(("9x33__33x5",))
_BLOCKS = Shapes(("9x64__64x5",), ("128x256__256x128",))
_INTO_FLOAT32 = {"preferred_element_type": "float32"}

OPS = (
    _ragged(
        "ragged_dot",
        lax.ragged_dot,
        _ROWS,
        Variant(),
        Variant("sizes", dtypes=KERNEL_DTYPES, shapes=_MORE_ROWS),
        precision("highest", _ROWS),
        *widening(_ROWS)[:1],
    ),
    _ragged(
        "ragged_dot_general",
        _ragged_dot_general,
        _CONTRACTION,
        Variant(params={"ragged": "contraction"}),
        Variant("rows", {"ragged": "rows"}, KERNEL_DTYPES, _ROWS),
        Variant("batch", {"ragged": "batch"}, KERNEL_DTYPES, Shapes(("9x5x7__9x7x3",))),
        precision("highest", _CONTRACTION, ragged="contraction"),
    ),
    _blocked(
        "scaled_dot",
        _scaled_dot,
        _torch_scaled,
        Variant(params={"preferred_element_type": "bfloat16"}),
        Variant("into_float32", _INTO_FLOAT32, quick=True),
        Variant("batched", _INTO_FLOAT32, ("float8_e4m3fn",), Shapes(("3x9x64__3x64x5",))),
    ),
    _blocked(
        "dot_general_ext",
        _dot_general_ext if hasattr(lax, "dot_general_ext") else None,
        None,
        Variant(params=_INTO_FLOAT32),
        Variant("sparse", {"sparse": True, **_INTO_FLOAT32}, shapes=Shapes(("9x16__64x5",)), quick=True),
        Variant("precision_highest", {"precision": "highest", **_INTO_FLOAT32}, ("float32",), quick=True),
    ),
)
