"""Factorisations that iterate: eigenvalues, singular values, and the Schur and polar forms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import linalg

from opdiff.cases import Array, Case, Operand
from opdiff.cases.matrices import General, Hermitian, adjoint
from opdiff.ops.record import Variant
from opdiff.ops.residuals import (
    LAPACK_DTYPES,
    MAIN_DTYPES,
    RECTANGULAR,
    SMALL_SQUARE,
    SQUARE,
    Checks,
    by_residual,
    in_double,
    mismatch,
    norm,
    orthogonality,
    relative,
    singular_values,
)
from opdiff.ops.shapes import Shapes

Results = Sequence[Array]
# Each eigenvalue that comes without a vector costs an SVD to check.
_EIGENVALUES_CHECKED = 8


def _furthest(values: Array, wanted: Array, a: Array) -> Any:
    return relative((values - wanted)[None], norm(a))


def _power_sums(values: Array, a: Array) -> Any:
    """Each value may be an eigenvalue and yet one be missing. The traces of A and A^2 tell."""
    size = norm(a) or 1
    values, a = values / size, a / size
    return max(abs(values.sum() - np.trace(a)), abs((values * values).sum() - (a * a.T).sum()) / 2)


def _eig(results: Results, a: Array, left: bool = False, right: bool = False) -> tuple[Any, ...]:
    values, *vectors = results
    problems = ([(adjoint(a), values.conj())] if left else []) + ([(a, values)] if right else [])
    errors = [
        relative(matrix @ columns - columns * factors, norm(a) * norm(columns))
        for (matrix, factors), columns in zip(problems, vectors, strict=True)
    ]
    if not vectors:
        some = values[:: max(len(a) // _EIGENVALUES_CHECKED, 1)]
        gaps = [singular_values(a - value * np.eye(len(a)))[-1] for value in some]
        errors = [relative(np.array([gaps]), norm(a))]
    lengths = np.array([np.linalg.norm(columns, axis=0) for columns in vectors])
    return max(errors), _power_sums(values, a), np.abs(lengths - 1).max(initial=0)


def _jax_eig(a: Any, left: bool = False, right: bool = False) -> Any:
    return linalg.eig(a, compute_left_eigenvectors=left, compute_right_eigenvectors=right)


def _torch_eig(torch: Any, a: Any, left: bool = False, right: bool = False) -> Any:
    if left:
        raise NotImplementedError("PyTorch computes no left eigenvectors")
    if not a.isfinite().all():
        # PyTorch checks this for eig only, and LAPACK's balancing may crash or never end.
        raise NotImplementedError("PyTorch takes no matrix that is not finite")
    return torch.linalg.eig(a) if right else torch.linalg.eigvals(a)


def _eigh_operand(case: Case, triangle: Any = None, definite: bool = False, **_: Any) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, Hermitian(definite, triangle))]


def _eigh(results: Results, a: Array, triangle: str | None = None, **options: Any) -> tuple[Any, ...]:
    vectors, values = results
    lower = np.tril(adjoint(a) if triangle == "upper" else a)
    a = lower + adjoint(np.tril(lower, -1))
    wanted = np.linalg.eigvalsh(in_double(a))[slice(*options.get("subset_by_index", (None,)))]
    ordered = not options.get("sort_eigenvalues", True) or (np.diff(values) >= 0).all()
    residual = relative(a @ vectors - vectors * values, norm(a))
    return residual, orthogonality(vectors), _furthest(np.sort(values), wanted, a), ordered


def _jax_eigh(
    a: Any, triangle: str | None = None, method: str = "", definite: bool = False, **options: Any
) -> Any:
    implementation = linalg.EighImplementation[method] if method else None
    return linalg.eigh(
        a, lower=triangle != "upper", symmetrize_input=not triangle, implementation=implementation, **options
    )


def _torch_eigh(torch: Any, a: Any, triangle: str | None = None, **options: Any) -> tuple[Any, Any]:
    values, vectors = torch.linalg.eigh(a, "U" if triangle == "upper" else "L")
    subset = slice(*options.get("subset_by_index", (None,)))
    return vectors[..., subset], values[..., subset]


def _svd(results: Results, a: Array, full_matrices: bool = False, **_: Any) -> tuple[Any, ...]:
    values = results[len(results) // 2]
    ordered = (np.diff(values, append=0) <= 0).all()
    if len(results) == 1:
        return _furthest(values, singular_values(a), a), 0, ordered
    left, right, rank = results[0], adjoint(results[2]), len(values)
    widths = (left.shape[1], right.shape[1]) == (a.shape if full_matrices else (rank, rank))
    product = (left[:, :rank] * values) @ adjoint(right[:, :rank])
    return mismatch(product, a), max(orthogonality(left), orthogonality(right)), ordered and widths


def _jax_svd(a: Any, full_matrices: bool = False, compute_uv: Any = True, method: str = "") -> Any:
    algorithm = linalg.SvdAlgorithm[method] if method else None
    return linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv, algorithm=algorithm)


def _torch_svd(torch: Any, a: Any, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> Any:
    return torch.linalg.svd(a, full_matrices) if compute_uv else torch.linalg.svdvals(a)


def _schur(results: Results, a: Array, **_: Any) -> tuple[Any, ...]:
    form, *vectors = results
    # A real form keeps a 2x2 block for each pair of complex eigenvalues.
    blocks = np.diagonal(form, -1) != 0
    triangular = not (
        np.tril(form, -2).any() or (blocks if np.iscomplexobj(a) else blocks[1:] & blocks[:-1]).any()
    )
    if vectors:
        (q,) = vectors
        return mismatch(q @ form @ adjoint(q), a), orthogonality(q), triangular
    trace = relative(np.atleast_2d(np.trace(form - a)), norm(a))
    return max(_furthest(singular_values(form), singular_values(a), a), trace), 0, triangular


def _polar(results: Results, a: Array) -> tuple[Any, ...]:
    unitary, stretch, converged = results
    # Of all factors with U H = A, only the positive semidefinite one has A's singular values as eigenvalues.
    spectrum = _furthest(np.linalg.eigvalsh(in_double(stretch))[::-1], singular_values(a), a)
    definite = max(spectrum, mismatch(adjoint(stretch), stretch))
    return mismatch(unitary @ stretch, a), orthogonality(unitary), definite, converged


def _lacks_rank(a: Array) -> bool:
    return bool(np.linalg.matrix_rank(in_double(a), rtol=np.finfo(np.float64).eps * len(a)) < a.shape[1])


def _jax_polar(a: Any) -> tuple[Any, ...]:
    """Without the number of iterations, which no specification fixes."""
    unitary, stretch, _, converged = linalg.qdwh(a)
    return unitary, stretch, converged


def _torch_polar(torch: Any, a: Any) -> tuple[Any, ...]:
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    return left @ right, (right.mH * values) @ right, torch.tensor(True)


def _variant(name: str, shapes: Shapes = SMALL_SQUARE, quick: bool = False, **params: Any) -> Variant:
    return Variant(name, params, LAPACK_DTYPES, shapes, quick)


_TALL_AND_WIDE = Shapes(("19x5",), ("5x19",))
_SQUARE_OFF_GRID = Shapes(SQUARE.quick, ("1x1", "2x2", "0x0", "67x67"), accepts=SQUARE.accepts)

OPS = (
    by_residual(
        "eig",
        _jax_eig,
        _torch_eig,
        Checks(("A v = w v", "the eigenvalues give the traces of A and A^2", "|v| = 1"), "", _eig),
        operands=(General(),),
        dtypes=LAPACK_DTYPES,
        variants=(
            Variant(),
            _variant("right_vectors", _SQUARE_OFF_GRID, quick=True, right=True),
            _variant("left_vectors", left=True),
            _variant("both_vectors", left=True, right=True),
        ),
    ),
    by_residual(
        "eigh",
        _jax_eigh,
        _torch_eigh,
        Checks(("A V = V W", "V^H V = I", "W holds the eigenvalues"), "the eigenvalues ascend", _eigh),
        operands=_eigh_operand,
        variants=(
            Variant(params={"definite": True}),
            _variant("indefinite", quick=True),
            _variant("lower", triangle="lower"),
            _variant("upper", triangle="upper"),
            _variant("unsorted", sort_eigenvalues=False),
            _variant("subset", Shapes(SQUARE.quick), subset_by_index=(2, 5)),
            *(_variant(f"by_{method.lower()}", method=method) for method in ("QR", "JACOBI", "QDWH")),
        ),
    ),
    by_residual(
        "svd",
        _jax_svd,
        _torch_svd,
        Checks(("U S V^H = A", "U^H U = V^H V = I"), "the singular values descend to no less than 0", _svd),
        operands=(General(),),
        shapes=RECTANGULAR,
        variants=(
            Variant(),
            _variant("full_matrices", _TALL_AND_WIDE, full_matrices=True),
            _variant("values", _TALL_AND_WIDE, compute_uv=False),
            *(
                _variant(f"by_{method.lower()}", Shapes(("19x5",)), method=method)
                for method in ("QR", "JACOBI", "POLAR", "DIVIDE_AND_CONQUER")
            ),
        ),
    ),
    by_residual(
        "schur",
        linalg.schur,
        None,
        Checks(("Q T Q^H = A", "Q^H Q = I"), "T is upper triangular, but for real 2x2 blocks", _schur),
        category="unmapped",
        operands=(General(largest_with_nan=8),),
        dtypes=LAPACK_DTYPES,
        shapes=_SQUARE_OFF_GRID,
        variants=(Variant(), _variant("form_only", compute_schur_vectors=False)),
    ),
    by_residual(
        "qdwh",
        _jax_polar,
        _torch_polar,
        Checks(("U H = A", "U^H U = I", "H is positive semidefinite"), "it converges", _polar, _lacks_rank),
        category="unmapped",
        operands=(General(),),
        main_dtypes=MAIN_DTYPES[:1],
        shapes=Shapes(("19x5",), ("33x33",)),
    ),
)
