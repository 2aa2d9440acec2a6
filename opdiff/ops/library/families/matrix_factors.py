"""Factorisations and spectra of jax.numpy.linalg and jax.scipy.linalg.

Each call makes the outputs unique, so that they have a truth and derivatives. Where eigenvalues repeat or
pivots tie, the factors' conditioning leaves them free. The ops of jax.lax judge those by their residuals.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from opdiff.cases import Array
from opdiff.cases.matrices import General, Hermitian, Plain
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

# Neither has `special`: a matrix with a NaN has no answer, and LAPACK may crash on it.
REGULAR = ("uniform", "wide", "structured")
ANY_RANK = (*REGULAR, "edges")
DEFINITE, _SYMMETRIC, _TALL = (Hermitian(definite=True),), (Hermitian(),), ("5x4",)


def of_matrices(name: str, torch: str | None, *call: Call | Function, **fields: Any) -> Op:
    """In float32 alone, since LAPACK has no narrower format. By default no matrix is singular."""
    defaults = {"operands": (General(),), "shapes": ("5x5",), "families": REGULAR, "bound": Bound.BY_NORM}
    return function(name, torch, *call, dtypes=("float32",), **{**defaults, **fields})


def times(x: Any, constant: Array) -> Any:
    """For an array of any of the three libraries."""
    return x * (x.new_tensor(constant) if hasattr(x, "new_tensor") else constant)


def symmetric(a: Any) -> Any:
    """So that a derivative does not depend on which triangle is read."""
    return (a + a.T) / 2


def _lower(a: Any, diagonal: int = 0) -> Any:
    return times(a, np.tri(len(a), k=diagonal))


def _of_symmetric(f: Function, a: Any) -> Any:
    return f(symmetric(a))


def _cholesky(a: Array, lower: bool = True) -> Array:
    """A step away from a graded matrix may leave the definite ones."""
    try:
        return np.linalg.cholesky(a, upper=not lower)
    except np.linalg.LinAlgError:
        return np.full_like(a, np.nan)


def _one_triangle(call: Function) -> Meaning:
    return Meaning(
        "JAX averages the matrix with its transpose, and PyTorch reads only its lower triangle",
        "symmetrize_input=False",
        Call(lambda f, a: call(f, _lower(a)), truth=lambda f, a: call(f, symmetric(_lower(a)))),
        Call(lambda f, a: call(partial(f, symmetrize_input=False), _lower(a)), truth=call),
    )


def _signed(q: Any, r: Any) -> tuple[Any, Any]:
    """With a positive diagonal of R."""
    signs = r.diagonal() / abs(r.diagonal())
    return q * signs, r * signs[:, None]


def _eigh(f: Function, a: Any) -> tuple[Any, Any]:
    """Each vector is multiplied by its first element, which cancels its sign."""
    values, vectors = f(symmetric(a))
    return values, vectors * vectors[:1]


def _svd(f: Function, a: Any) -> tuple[Any, ...]:
    """Each vector is multiplied by its partner's first element, since the two change sign together."""
    left, values, right = f(a, full_matrices=False)
    return left * right[:, 0], values, right * left[0][:, None]


def _eig(f: Function, a: Any) -> Any:
    """V W V^H depends neither on the order nor on the phases of the unit vectors."""
    values, vectors = f(a)
    return (vectors * (values + 0j)) @ vectors.conj().T


def _sorted_parts(sort: Function, f: Function, a: Any) -> tuple[Any, Any]:
    values = f(a)
    return sort(values.real), sort(values.imag)


def _lu(f: Function, a: Any) -> tuple[Any, Any]:
    rows, lower, upper = f(a)
    return rows @ lower, upper


def _similar(factors: Any, zeros_from: int = -2) -> tuple[Any, ...]:
    """The matrix again, the identity, and the part of the form that must be zero."""
    form, basis = factors
    return basis @ form @ basis.conj().T, basis.conj().T @ basis, _lower(form, zeros_from)


_EIGENVALUES = Call(
    partial(_sorted_parts, jnp.sort),
    partial(_sorted_parts, lambda x: x.sort().values),
    partial(_sorted_parts, np.sort),
)
_BY_SVD = Call(lambda f, a: f(a, method="svd"), truth=lambda f, a: f(a))
_UPPER = Meaning(
    "JAX returns the upper factor, and PyTorch the lower one",
    "lower=True",
    Call(),
    Call(lambda f, a: f(a, lower=True)),
)
_FULL = Meaning(
    "of a tall matrix, JAX returns a square Q, and PyTorch one of the matrix's shape",
    'mode="economic"',
    Call(lambda f, a: abs(f(a)[0])),
    Call(lambda f, a: abs(f(a, mode="economic")[0])),
)
_PIVOTS = Meaning(
    "JAX counts the pivots from 0, and PyTorch from 1",
    "pivots + 1",
    Call(lambda f, a: f(a)[1]),
    Call(lambda f, a: f(a)[1] + 1),
)
_spectrum = partial(of_matrices, families=ANY_RANK)
# JAX has no rule for the derivative of a Schur or Hessenberg form, nor of general eigenvectors.
_form = partial(_spectrum, differentiable=False)
_upper = partial(_cholesky, lower=False)

OPS = (
    of_matrices(
        "jnp.linalg.cholesky",
        "linalg.cholesky",
        _of_symmetric,
        truth=_cholesky,
        operands=DEFINITE,
        meanings=[_one_triangle(lambda f, a: f(a))],
    ),
    of_matrices(
        "jax.scipy.linalg.cholesky",
        "linalg.cholesky",
        Call(_of_symmetric, lambda f, a: f(symmetric(a), upper=True)),
        truth=_upper,
        operands=DEFINITE,
        meanings=[_UPPER],
    ),
    of_matrices(
        "jax.scipy.linalg.cho_factor",
        None,
        Call(lambda f, a: jnp.triu(f(symmetric(a))[0]), truth=_of_symmetric),
        truth=_upper,
        operands=DEFINITE,
    ),
    of_matrices("jnp.linalg.qr", "linalg.qr", lambda f, a: _signed(*f(a)), shapes=_TALL),
    of_matrices(
        "jax.scipy.linalg.qr",
        "linalg.qr",
        Call(lambda f, a: _signed(*f(a, mode="economic")), lambda f, a: _signed(*f(a))),
        shapes=_TALL,
        meanings=[_FULL],
    ),
    of_matrices(
        "jax.scipy.linalg.qr_multiply",
        None,
        lambda f, a, c: _signed(*f(a, c)),
        operands=(General(), Plain()),
        shapes=("4x3__2x4",),
    ),
    of_matrices("jax.scipy.linalg.lu", "linalg.lu", _lu),
    of_matrices("jax.scipy.linalg.lu_factor", "linalg.lu_factor", lambda f, a: f(a)[0], meanings=[_PIVOTS]),
    _spectrum(
        "jnp.linalg.eigh",
        "linalg.eigh",
        _eigh,
        operands=_SYMMETRIC,
        meanings=[_one_triangle(lambda f, a: f(a)[0])],
    ),
    _spectrum(
        "jnp.linalg.eigvalsh",
        "linalg.eigvalsh",
        _of_symmetric,
        operands=_SYMMETRIC,
        meanings=[_one_triangle(lambda f, a: f(a))],
    ),
    _spectrum("jax.scipy.linalg.eigh", "linalg.eigh", _eigh, operands=_SYMMETRIC),
    _spectrum(
        "jax.scipy.linalg.eigh_tridiagonal",
        None,
        lambda f, a: f(a.diagonal(), a.diagonal(1), eigvals_only=True),
    ),
    # A singular value of 0 does not fix its vectors, so only svdvals gets singular matrices.
    of_matrices("jnp.linalg.svd", "linalg.svd", _svd, shapes=_TALL),
    of_matrices("jax.scipy.linalg.svd", "linalg.svd", _svd, shapes=("4x5",)),
    _spectrum("jnp.linalg.svdvals", "linalg.svdvals", shapes=_TALL),
    _spectrum("jnp.linalg.eigvals", "linalg.eigvals", _EIGENVALUES),
    _form("jnp.linalg.eig", "linalg.eig", _eig),
    _form("jax.scipy.linalg.schur", None, lambda f, a: _similar(f(a))),
    _form("jax.scipy.linalg.hessenberg", None, lambda f, a: _similar(f(a, calc_q=True))),
    _form(
        "jax.scipy.linalg.rsf2csf",
        None,
        Call(
            lambda f, a: _similar(f(*jax.scipy.linalg.schur(a)), -1),
            truth=lambda f, a: _similar(f(*scipy.linalg.schur(a)), -1),
        ),
    ),
    of_matrices("jax.scipy.linalg.polar", None, shapes=_TALL, calls={"svd": _BY_SVD}),
)
