"""Matrix products and general contractions."""

import math
from functools import partial
from typing import Any

from jax import lax

from opdiff.cases import Array, Case, Dims, Operand
from opdiff.cases.contractions import PAIRED_TERMS, WithinRange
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

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_ALGORITHM_DTYPES = {
    "DEFAULT": ("float32",),
    "ANY_F8_ANY_F8_F32": _FLOAT8,
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": _FLOAT8,
    "ANY_F8_ANY_F8_ANY": _FLOAT8,
    "ANY_F8_ANY_F8_ANY_FAST_ACCUM": _FLOAT8,
    "F16_F16_F16": ("float16",),
    "F16_F16_F32": ("float32", "float16"),
    "BF16_BF16_BF16": ("bfloat16",),
    "BF16_BF16_F32": ("float32", "bfloat16"),
    "BF16_BF16_F32_X3": ("float32",),
    "BF16_BF16_F32_X6": ("float32",),
    "BF16_BF16_F32_X9": ("float32",),
    "F8E4M3FN_F8E4M3FN_F32_X3": ("float32",),
    "F8E4M3FN_F8E4M3FN_F32_X4": ("float32",),
    "TF32_TF32_F32": ("float32",),
    "TF32_TF32_F32_X3": ("float32",),
    "F32_F32_F32": ("float32", "bfloat16"),
    "F64_F64_F64": ("float64",),
}
# Algorithms that give up range as well as precision.
_ALGORITHM_RANGE = {
    "F16_F16_F32": "float16",
    "F8E4M3FN_F8E4M3FN_F32_X3": "float8_e4m3fn",
    "F8E4M3FN_F8E4M3FN_F32_X4": "float8_e4m3fn",
}


def _operands(case: Case, precision: str = "", **_: Any) -> list[Operand]:
    source = WithinRange(_ALGORITHM_RANGE[precision]) if precision in _ALGORITHM_RANGE else PAIRED_TERMS
    return [Operand(dims, case.dtype, source) for dims in case.dims]


def _einsum_truth(lhs: Array, rhs: Array, subscripts: str, **options: Any) -> Truth:
    operands, result = subscripts.split("->")
    lengths = zip(operands.split(",")[0], lhs.shape, strict=True)
    terms = math.prod(length for axis, length in lengths if axis not in result)
    return sum_of_products(partial(contract, subscripts), lhs, rhs, terms, **options)


def _matmul_truth(lhs: Array, rhs: Array, **options: Any) -> Truth:
    batch = "abcdefghij"[: max(lhs.ndim - 2, 0)]
    rows, columns = "m" if lhs.ndim > 1 else "", "n" if rhs.ndim > 1 else ""
    return _einsum_truth(lhs, rhs, f"{batch}{rows}k,{batch}k{columns}->{batch}{rows}{columns}", **options)


def _torch_matmul(torch: Any, lhs: Any, rhs: Any, **options: Any) -> Any:
    refuse_widening(options)
    return torch.matmul(lhs, rhs)


def _torch_einsum(torch: Any, lhs: Any, rhs: Any, subscripts: str, **options: Any) -> Any:
    refuse_widening(options)
    return torch.einsum(subscripts, lhs, rhs)


def _dot_general(lhs: Any, rhs: Any, subscripts: str, precision: str | None = None, **options: Any) -> Any:
    """The result in `subscripts` must be in dot_general's order: batch, left and then right axes."""
    if precision and precision.isupper() and precision not in lax.DotAlgorithmPreset.__members__:
        raise NotImplementedError(f"this JAX has no dot algorithm {precision}")
    operands, result = subscripts.split("->")
    left, right = operands.split(",")
    summed = [axis for axis in left if axis not in result]
    batch = [axis for axis in result if axis in left and axis in right]
    numbers: Any = tuple(
        tuple(tuple(map(side.index, axes)) for side in (left, right)) for axes in (summed, batch)
    )
    chosen = lax.DotAlgorithmPreset[precision] if precision and precision.isupper() else precision
    return lax.dot_general(lhs, rhs, numbers, precision=chosen, **options)


def _vectors_or_matrices(dims: tuple[Dims, ...]) -> bool:
    return len(dims) == 2 and all(len(one) in (1, 2) for one in dims) and dims[0][-1] == dims[1][0]


def _batches_of_matrices(dims: tuple[Dims, ...]) -> bool:
    if len(dims) != 2 or not 2 <= len(dims[0]) == len(dims[1]) <= 12:
        return False
    return dims[0][:-2] == dims[1][:-2] and dims[0][-1] == dims[1][-2]


def _layout(name: str, subscripts: str, *shapes: str, quick: bool = False) -> Variant:
    return Variant(name, {"subscripts": subscripts}, KERNEL_DTYPES, Shapes(shapes[:1], shapes[1:]), quick)


def _algorithm(name: str, dtypes: tuple[str, ...]) -> Variant:
    # A float32 accumulator shows only in a float32 result.
    wide = {"preferred_element_type": "float32"} if "_F32" in name or name.startswith("ANY") else {}
    params = {"subscripts": _MATMUL, "precision": name, **wide}
    return Variant(f"algorithm_{name.lower()}", params, dtypes, _ALIGNED, quick=name == "BF16_BF16_F32")


def _dot(name: str, jax: Function, **fields: Any) -> Op:
    defaults = {"category": "linalg", "torch": _torch_matmul, "truth": _matmul_truth, "dtypes": SUMMABLE}
    return Op(name=name, jax=jax, rule=Rule.SUM, operands=_operands, **{**defaults, **fields})


_MATMUL = "mk,kn->mn"
# A short contraction keeps the bound tight; a long one reaches the blocked kernels and tensor cores.
_SHORT, _LONG = "33x7__7x19", "32x1024__1024x16"
_SHORT_AND_LONG = Shapes((_SHORT,), (_LONG,), accepts=_vectors_or_matrices)
_ALIGNED = Shapes(("32x16__16x32",), (_LONG,))
_BATCHED = "3x17x7__3x7x19"
_GENERAL = {"subscripts": "bmk,bkn->bmn"}

OPS = (
    _dot(
        "dot",
        lax.dot,
        shapes=Shapes(
            (_SHORT, _LONG),
            ("4099__4099",),
            ("4x8__8x4", "16x32__32x16", "64x128__128x64", "128x256__256x128"),
            _vectors_or_matrices,
        ),
        variants=(
            Variant(),
            Variant(
                "thin",
                dtypes=KERNEL_DTYPES,
                shapes=Shapes(
                    ("19x67__67",), ("67__67x19", "1x1__1x1", "3x0__0x5", "0x3__3x5", "4099x2__2x3")
                ),
            ),
            *(precision(level, _SHORT_AND_LONG) for level in ("highest", "high", "default")),
            *widening(_SHORT_AND_LONG),
        ),
    ),
    _dot(
        "batch_matmul",
        lax.batch_matmul,
        shapes=Shapes((_BATCHED,), (), ("2x4x8__2x8x4", "4x16x32__4x32x16"), _batches_of_matrices),
        variants=(
            Variant(),
            Variant(
                "batches",
                dtypes=KERNEL_DTYPES,
                shapes=Shapes(("2x1x3x5x67__2x1x3x67x4",), ("0x3x4__0x4x5", "4099x1x2__4099x2x1")),
            ),
            precision("highest", Shapes((_BATCHED,))),
        ),
    ),
    _dot(
        "dot_general",
        _dot_general,
        category="unmapped",
        torch=_torch_einsum,
        truth=_einsum_truth,
        shapes=Shapes(("7x3x17__19x7x3",)),
        variants=(
            Variant(params={"subscripts": "kbm,nkb->bmn"}),
            _layout("transposed_lhs", "km,kn->mn", "67x33__67x19"),
            _layout("transposed_rhs", "mk,nk->mn", "33x67__19x67"),
            _layout("two_contracted", "jmk,knj->mn", "5x17x13__13x9x5", quick=True),
            _layout("two_batched", "ambk,bkan->abmn", "2x5x3x7__3x7x2x9"),
            _layout("many_free", "akb,ckd->abcd", "3x19x5__2x19x7"),
            _layout("outer", "m,n->mn", "33__19"),
            _layout("batch_only", "b,b->b", "67__67"),
            _layout("scalars", ",->", "scalar__scalar"),
            _layout("row_by_row", "bk,bk->b", "33x7__33x7", "3x4099__3x4099"),
            *(precision(level, Shapes((_BATCHED,)), **_GENERAL) for level in ("highest", "high", "default")),
            *widening(Shapes((_BATCHED,)), **_GENERAL),
            *(_algorithm(name, dtypes) for name, dtypes in _ALGORITHM_DTYPES.items()),
        ),
    ),
)
