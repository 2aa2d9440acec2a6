"""Factorisations that take a fixed number of steps, and the products that go with them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import linalg

from opdiff.cases import Array, Case, Indices, Operand
from opdiff.cases.contractions import PAIRED_TERMS
from opdiff.cases.dtypes import WIDE_FLOATS, join_parts
from opdiff.cases.matrices import General, Hermitian, Plain, Triangular, adjoint, squared_norms
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.contraction import contract
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.residuals import (
    GRID_MATRICES,
    LAPACK_DTYPES,
    MAIN_DTYPES,
    MATRIX_DTYPES,
    RECTANGULAR,
    SMALL_SQUARE,
    Checks,
    by_residual,
    in_double,
    is_permutation,
    mismatch,
    norm,
    orthogonality,
    reflections,
    relative,
)
from opdiff.ops.shapes import Shapes

Results = Sequence[Array]


def _from_lower(a: Array) -> Array:
    return np.asarray(np.tril(a) + adjoint(np.tril(a, -1)))


def _is_cholesky_factor(lower: Array) -> bool:
    diagonal = np.diagonal(lower)
    return not (np.triu(lower, 1).any() or diagonal.imag.any() or (diagonal.real <= 0).any())


def _cholesky(results: Results, a: Array, **_: Any) -> tuple[Any, ...]:
    (lower,) = results
    return mismatch(lower @ adjoint(lower), _from_lower(a)), _is_cholesky_factor(lower)


def _not_definite(a: Array, **_: Any) -> bool:
    try:
        np.linalg.cholesky(in_double(a))
    except np.linalg.LinAlgError:
        return True
    return False


def _torch_cholesky(torch: Any, a: Any, **_: Any) -> Any:
    """`cholesky` would raise for a whole batch. JAX marks each failure with NaN, so this does too."""
    lower, failed = torch.linalg.cholesky_ex(a)
    return lower.masked_fill(failed[..., None, None] != 0, torch.nan)


def _cholesky_update(results: Results, upper: Array, vector: Array) -> tuple[Any, ...]:
    (updated,) = results
    wanted = upper.T @ upper + np.outer(vector, vector)
    return mismatch(updated.T @ updated, wanted), _is_cholesky_factor(updated.T)


def _permutation(pivots: Array, length: int) -> Array:
    rows = np.arange(length)
    for row, pivot in enumerate(pivots):
        rows[[row, pivot]] = rows[[pivot, row]]
    return rows


def _lu(results: Results, a: Array) -> tuple[Any, ...]:
    packed, pivots, rows = results
    if not (np.isin(pivots, range(len(a))).all() and np.array_equal(rows, _permutation(pivots, len(a)))):
        return 0, 0, False
    rank = min(a.shape)
    lower, upper = np.tril(packed, -1)[:, :rank] + np.eye(len(a), rank), np.triu(packed)[:rank]
    # Complex pivots are chosen by |re| + |im|, which lets a multiplier reach sqrt(2).
    limit = np.sqrt(2) if np.iscomplexobj(a) else 1
    return mismatch(lower @ upper, a[rows]), max(np.abs(lower).max(initial=0) - limit, 0), True


def _torch_rows(torch: Any, pivots: Any, length: int) -> Any:
    """The permutation of pivots that count from 1."""
    blank = torch.zeros((*pivots.shape[:-1], length, pivots.shape[-1]), device=pivots.device)
    matrix = torch.lu_unpack(blank, pivots, unpack_data=False)[0]
    return (matrix.mT * torch.arange(length, device=pivots.device)).sum(-1).int()


def _torch_lu(torch: Any, a: Any) -> tuple[Any, ...]:
    packed, pivots, _ = torch.linalg.lu_factor_ex(a)
    return packed, pivots - 1, _torch_rows(torch, pivots, a.shape[-2])


def _qr(results: Results, a: Array, pivoting: bool = False, full_matrices: bool = True) -> tuple[Any, ...]:
    q, r, *columns = results
    if q.shape[1] != (len(a) if full_matrices else min(a.shape)) or not all(map(is_permutation, columns)):
        return 0, 0, 0, False
    # LAPACK downdates the norms by which it pivots, and lets them lose half their digits.
    rises = np.diff(np.abs(np.diagonal(r))).clip(0) if pivoting else np.zeros(0)
    residual = mismatch(q @ r, a[:, columns[0]] if pivoting else a)
    return residual, orthogonality(q), relative(rises[None], norm(a)) ** 2, not np.tril(r, -1).any()


def _torch_qr(torch: Any, a: Any, pivoting: bool = False, full_matrices: bool = True) -> Any:
    if pivoting:
        raise NotImplementedError("PyTorch has no QR with pivoting")
    return torch.linalg.qr(a, "complete" if full_matrices else "reduced")


def _similarity(packed: Array, taus: Array, reduced: Array, a: Array) -> tuple[Any, Any]:
    """The residuals of A = Q R Q^H, where Q's reflections are packed below the subdiagonal."""
    q = np.eye(len(a), dtype=packed.dtype)
    q[1:, 1:] = reflections(packed[1:], taus)
    return mismatch(q @ reduced @ adjoint(q), a), orthogonality(q)


def _hessenberg(results: Results, a: Array) -> tuple[Any, ...]:
    packed, taus = results
    return _similarity(packed, taus, np.triu(packed, -1), a)


def _tridiagonal(results: Results, a: Array, lower: bool = True) -> tuple[Any, ...]:
    # The upper form is the lower form of the matrix with its rows and columns reversed.
    packed, main, beside, taus, a = (one if lower else np.flip(one) for one in (*results, a))
    reduced = np.diag(main) + np.diag(beside, 1) + np.diag(beside, -1)
    repeated = np.array_equal(np.diagonal(packed), main) and np.array_equal(np.diagonal(packed, -1), beside)
    return *_similarity(packed, taus, reduced, _from_lower(a)), repeated


def _reflection_operands(case: Case, fewer: int = 0, **_: Any) -> list[Operand]:
    vectors, *others = case.dims
    taus = (*vectors[:-2], min(vectors[-2:]) - fewer)
    return [Operand(dims, case.dtype, Plain()) for dims in (vectors, taus, *others)]


def _unitary_taus(vectors: Array, taus: Array, *others: Array, **_: Any) -> tuple[Array, ...]:
    """A reflection is unitary where tau |v|^2 is on the unit circle around 1."""
    lengths = 1 + squared_norms(adjoint(np.tril(vectors, -1)))[..., : taus.shape[-1]]
    return (
        vectors,
        join_parts(1.6 / lengths, 0.8 / lengths) if np.iscomplexobj(taus) else 2 / lengths,
        *others,
    )


def _all_reflections(vectors: Array, taus: Array) -> Array:
    batch, rows = vectors.shape[:-2], vectors.shape[-2]
    return np.reshape([reflections(vectors[at], taus[at]) for at in np.ndindex(batch)], (*batch, rows, rows))


def _householder_truth(vectors: Array, taus: Array, **_: Any) -> Truth:
    rows, columns = vectors.shape[-2:]
    return Truth(_all_reflections(vectors, taus)[..., :columns], scale=1.0, terms=rows)


def _ormqr_truth(vectors: Array, taus: Array, c: Array, left: bool = True, transpose: bool = False) -> Truth:
    q = _all_reflections(vectors, taus)
    q = adjoint(q) if transpose else q
    lengths = np.linalg.norm(c, axis=-2 if left else -1, keepdims=True)
    return Truth(q @ c if left else c @ q, scale=lengths, terms=q.shape[-1])


def _reflecting(name: str, jax: Function | None, torch: Function, truth: Function, **fields: Any) -> Op:
    """A product of given reflections is unique, so it is compared element by element."""
    return Op(
        name=name,
        category="linalg",
        jax=jax,
        torch=torch,
        truth=truth,
        rule=Rule.RESIDUAL,
        operands=_reflection_operands,
        prepare=_unitary_taus,
        dtypes=MATRIX_DTYPES,
        main_dtypes=MAIN_DTYPES,
        **fields,
    )


def _valid_part(results: Sequence[Array], *_: Array, symmetrize_output: bool = False, **__: Any) -> Array:
    return results[0] if symmetrize_output else np.tril(results[0])


def _symmetric_truth(a: Array, c: Array, alpha: float = 1.0, beta: float = 0.0, **options: Any) -> Truth:
    gram = partial(contract, "...ik,...jk->...ij")
    sizes = magnitudes(a)
    value, scale = alpha * gram(a, a) + beta * c, abs(alpha) * gram(sizes, sizes) + abs(beta) * magnitudes(c)
    return Truth(_valid_part([value], **options), scale=scale, terms=a.shape[-1] + 2)


def _torch_symmetric(torch: Any, a: Any, c: Any, alpha: float = 1.0, beta: float = 0.0, **_: Any) -> Any:
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(c, a, a.mT, alpha=alpha, beta=beta)


def _symmetric_addend(a: Array, c: Array, **_: Any) -> tuple[Array, Array]:
    return a, np.tril(c) + np.swapaxes(np.tril(c, -1), -1, -2)


def _hermitian_operand(case: Case, lower: bool = True) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Hermitian(only="lower" if lower else "upper"))]


def _definite_operand(case: Case, symmetrize_input: bool = True) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Hermitian(True, None if symmetrize_input else "lower"))]


_TALL_AND_WIDE = Shapes(("19x5",), ("5x19",))
_REDUCIBLE = Shapes(SMALL_SQUARE.quick, ("1x1", "2x2", "131x131"), accepts=SMALL_SQUARE.accepts)
_FROM_LEFT, _FROM_RIGHT = Shapes(("3x7x5__3x7x4",)), Shapes(("3x7x5__3x4x7",))

OPS = (
    by_residual(
        "cholesky",
        linalg.cholesky,
        _torch_cholesky,
        Checks(("L L^H = A",), "L is lower triangular with a positive diagonal", _cholesky, _not_definite),
        operands=_definite_operand,
        variants=(Variant(), Variant("lower", {"symmetrize_input": False}, LAPACK_DTYPES, SMALL_SQUARE)),
    ),
    by_residual(
        "cholesky_update",
        linalg.cholesky_update,
        None,
        Checks(
            ("U^T U = R^T R + w w^T",),
            "U is upper triangular with a positive diagonal",
            _cholesky_update,
            lambda upper, vector: not np.diagonal(upper).all(),
        ),
        category="unmapped",
        operands=(Triangular("upper"), Plain()),
        dtypes=("float32", "float64"),
        main_dtypes=("float32",),
        shapes=Shapes(("7x7__7",), ("1x1__1", "33x33__33")),
    ),
    by_residual(
        "lu",
        linalg.lu,
        _torch_lu,
        Checks(("L U = P A", "no multiplier is above 1"), "the pivots give the permutation", _lu),
        operands=(General(),),
        shapes=RECTANGULAR,
    ),
    Op(
        name="lu_pivots_to_permutation",
        category="linalg",
        jax=lambda pivots, spare=0: linalg.lu_pivots_to_permutation(pivots, pivots.shape[-1] + spare),
        torch=lambda torch, pivots, spare=0: _torch_rows(torch, pivots + 1, pivots.shape[-1] + spare),
        truth=lambda pivots, spare=0: np.apply_along_axis(_permutation, -1, pivots, pivots.shape[-1] + spare),
        rule=Rule.EXACT,
        operands=lambda case, spare=0: [
            Operand(case.dims[0], case.dtype, Indices(case.dims[0][-1] + spare, may_stray=False))
        ],
        dtypes=("int32",),
        shapes=Shapes(("3x7",), ("1", "131", "2x1x3x5"), GRID_MATRICES),
        variants=(Variant(), Variant("tall", {"spare": 3}, shapes=Shapes(("3x7",)))),
    ),
    by_residual(
        "qr",
        linalg.qr,
        _torch_qr,
        Checks(("Q R = A", "Q^H Q = I", "pivots do not rise"), "R is upper triangular", _qr),
        operands=(General(),),
        shapes=RECTANGULAR,
        variants=(
            Variant(),
            Variant("reduced", {"full_matrices": False}, LAPACK_DTYPES, _TALL_AND_WIDE),
            Variant("pivoting", {"pivoting": True}, LAPACK_DTYPES, _TALL_AND_WIDE),
        ),
    ),
    by_residual(
        "hessenberg",
        linalg.hessenberg,
        None,
        Checks(("Q H Q^H = A", "Q^H Q = I"), "", _hessenberg),
        category="unmapped",
        operands=(General(),),
        shapes=_REDUCIBLE,
    ),
    by_residual(
        "tridiagonal",
        linalg.tridiagonal,
        None,
        Checks(("Q T Q^H = A", "Q^H Q = I"), "the packed matrix holds the same diagonals", _tridiagonal),
        category="unmapped",
        operands=_hermitian_operand,
        shapes=_REDUCIBLE,
        variants=(Variant(), Variant("upper", {"lower": False}, LAPACK_DTYPES, SMALL_SQUARE)),
    ),
    _reflecting(
        "householder_product",
        lambda vectors, taus, fewer=0: linalg.householder_product(vectors, taus),
        lambda torch, vectors, taus, fewer=0: torch.linalg.householder_product(vectors, taus),
        _householder_truth,
        shapes=Shapes(("3x7x5",), ("1x1", "131x131"), GRID_MATRICES),
        variants=(Variant(), Variant("fewer_reflections", {"fewer": 2}, LAPACK_DTYPES, Shapes(("3x7x5",)))),
    ),
    _reflecting(
        "ormqr",
        linalg.ormqr,
        lambda torch, vectors, taus, c, **side: torch.ormqr(vectors, taus, c, **side),
        _ormqr_truth,
        shapes=Shapes(_FROM_LEFT.quick, ("1x1__1x1", "131x67__131x3")),
        variants=(
            Variant(),
            Variant("transposed", {"transpose": True}, LAPACK_DTYPES, _FROM_LEFT),
            Variant("right", {"left": False}, LAPACK_DTYPES, _FROM_RIGHT),
            Variant("right_transposed", {"left": False, "transpose": True}, LAPACK_DTYPES, _FROM_RIGHT),
        ),
    ),
    Op(
        name="symmetric_product",
        category="unmapped",
        jax=linalg.symmetric_product,
        torch=_torch_symmetric,
        truth=_symmetric_truth,
        observe=_valid_part,
        prepare=_symmetric_addend,
        rule=Rule.SUM,
        operands=(PAIRED_TERMS, PAIRED_TERMS),
        dtypes=WIDE_FLOATS,
        shapes=Shapes(("19x7__19x19",), ("3x5x67__3x5x5",)),
        variants=(Variant(), Variant("scaled", {"alpha": -0.5, "beta": 2.0, "symmetrize_output": True})),
    ),
)
