"""Solves, inverses, determinants and functions of a matrix, in jax.numpy.linalg and jax.scipy.linalg."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from opdiff.cases import Array
from opdiff.cases.matrices import General, Plain, Triangular
from opdiff.judge import Truth
from opdiff.ops.library.families.matrix_factors import ANY_RANK, DEFINITE, of_matrices, times
from opdiff.ops.library.table import Call, Meaning
from opdiff.ops.record import Function

_EPS = float(np.finfo(np.float32).eps)
_PIVOTS = np.array([2, 1, 3, 3], np.int32)
_NEARLY_SINGULAR = np.diag([1, 1, 1e-6])


def _pinv(a: Array, rtol: float | None = None) -> Array:
    """With the cutoff that JAX has for float32."""
    return np.linalg.pinv(a, rtol=rtol or 10 * max(a.shape) * _EPS)


def _rank(a: Array, rtol: float | None = None) -> Truth:
    """A singular value within rounding of the cutoff may fall on either side."""
    values = np.linalg.svdvals(a)
    cutoff = values[0] * (rtol or max(a.shape) * _EPS)
    is_close = (np.abs(values - cutoff) < values[0] * _EPS).any()
    return Truth(np.sum(values > cutoff), undefined=is_close)


def _may_not_fit(truth: Function, *operands: Any) -> Truth:
    """On the way to a result that overflows, infinities may cancel to NaN."""
    value = truth(*operands)
    return Truth(value, may_overflow=np.abs(value).max() > np.finfo(np.float32).max)


def _torch_slogdet(f: Function, a: Any) -> tuple[Any, Any]:
    """PyTorch's gradient raises on a singular matrix, where there is none, so it is shown another."""
    sign, log = f(a.detach())
    regular = a.where(sign != 0, a.new_tensor(np.eye(len(a))))
    return sign, f(regular)[1].where(sign != 0, log)


def _tilted(a: Any) -> Any:
    """A definite matrix plus a skew one: it is not normal, and its eigenvalues lie right of 0."""
    return times(a, 2 * np.tri(len(a)) - np.eye(len(a)))


def _shrunk(a: Array, *others: Array, **_: Any) -> tuple[Array, ...]:
    """So that the exponential fits."""
    return np.where(np.abs(a).max((-2, -1), keepdims=True) > 8, a / 16, a), *others


def _cho_solve(f: Function, factor: Any, b: Any) -> Any:
    return f((factor, True), b)


def _lu_solve(f: Function, packed: Any, b: Any) -> Any:
    # A copy, since SciPy counts from 1 in place.
    return f((packed, _PIVOTS.copy()), b)


def _packed(a: Array, b: Array, **_: Any) -> tuple[Array, Array]:
    """Factors as pivoting makes them: U in the upper triangle, and multipliers of at most 1 below it."""
    multipliers = np.swapaxes(np.triu(a, 1), -1, -2) / np.abs(a).max((-2, -1), keepdims=True)
    return a + multipliers, b


_CUTOFF = Meaning(
    "JAX drops singular values that are up to ten times as large as those that PyTorch drops",
    "rtol=max(a.shape[-2:]) * jnp.finfo(a.dtype).eps",
    Call(lambda f, a: f(times(a[0, 0], _NEARLY_SINGULAR))),
    Call(lambda f, a: f(times(a[0, 0], _NEARLY_SINGULAR), rtol=len(_NEARLY_SINGULAR) * _EPS)),
)
_det = partial(_may_not_fit, np.linalg.det)
_system = partial(of_matrices, operands=(General(), Plain()), shapes=("4x4__4x2",))
_any_rank = partial(of_matrices, families=ANY_RANK)
# At the sizes of `wide` no exponential fits.
_exponential = partial(of_matrices, families=("uniform", "edges", "structured"), prepare=_shrunk)

OPS = (
    _system("jnp.linalg.solve", "linalg.solve"),
    _system("jax.scipy.linalg.solve", "linalg.solve", truth=np.linalg.solve),
    _system(
        "jax.scipy.linalg.solve_triangular",
        "linalg.solve_triangular",
        Call(torch=lambda f, a, b: f(a, b, upper=True)),
        operands=(Triangular("upper", littered=True), Plain()),
    ),
    _system(
        "jax.scipy.linalg.cho_solve",
        "cholesky_solve",
        Call(_cho_solve, lambda f, factor, b: f(b, factor.tril())),
        truth=partial(_may_not_fit, scipy.linalg.cho_solve),
        operands=(Triangular(), Plain()),
    ),
    _system(
        "jax.scipy.linalg.lu_solve",
        "linalg.lu_solve",
        Call(_lu_solve, lambda f, packed, b: f(packed, b.new_tensor(_PIVOTS + 1).int(), b)),
        operands=(Triangular("upper"), Plain()),
        prepare=_packed,
    ),
    _system(
        "jnp.linalg.lstsq",
        "linalg.lstsq",
        Call(lambda f, a, b: f(a, b)[0], truth=lambda f, a, b: f(a, b, max(a.shape) * _EPS)[0]),
        shapes=("5x3__5x2",),
        families=ANY_RANK,
    ),
    _system(
        "jnp.linalg.tensorsolve",
        "linalg.tensorsolve",
        lambda f, a, b: f(a.reshape(2, 2, 4), b),
        shapes=("4x4__2x2",),
    ),
    of_matrices(
        "jax.scipy.linalg.solve_sylvester",
        None,
        lambda f, a, b, c: f(_tilted(a), _tilted(b), c),
        operands=(*DEFINITE, *DEFINITE, Plain()),
        shapes=("4x4__3x3__4x3",),
        # It returns NaN where eigenvalues add up to less than `tol`, as the tiny ones of `wide` do.
        families=("uniform", "structured"),
        differentiable=False,
    ),
    of_matrices("jnp.linalg.inv", "linalg.inv"),
    of_matrices("jax.scipy.linalg.inv", "linalg.inv", truth=np.linalg.inv),
    of_matrices(
        "jnp.linalg.tensorinv", "linalg.tensorinv", lambda f, a: f(a.reshape(2, 2, 4)), shapes=("4x4",)
    ),
    _any_rank("jnp.linalg.pinv", "linalg.pinv", truth=_pinv, shapes=("5x4",), meanings=[_CUTOFF]),
    # JAX has a closed formula for order 3.
    _any_rank("jnp.linalg.det", "linalg.det", truth=_det, calls={"small": Call(shapes=("3x3",))}),
    _any_rank("jax.scipy.linalg.det", "linalg.det", truth=_det),
    _any_rank("jnp.linalg.slogdet", "linalg.slogdet", Call(torch=_torch_slogdet)),
    of_matrices("jnp.linalg.cond", "linalg.cond"),
    _any_rank(
        "jnp.linalg.matrix_rank",
        "linalg.matrix_rank",
        Call(torch=lambda f, a: f(a).int()),
        truth=_rank,
        calls={"rtol": Call(lambda f, a: f(a, rtol=0.1), lambda f, a: f(a, rtol=0.1).int())},
        differentiable=False,
    ),
    _exponential("jax.scipy.linalg.expm", "linalg.matrix_exp"),
    _exponential("jax.scipy.linalg.expm_frechet", None, operands=(General(), Plain()), shapes=("3x3",)),
    # These two and solve_sylvester go through the Schur form, for whose derivative JAX has no rule.
    of_matrices(
        "jax.scipy.linalg.sqrtm",
        None,
        lambda f, a: f(_tilted(a)) + 0j,
        operands=DEFINITE,
        differentiable=False,
    ),
    of_matrices(
        "jax.scipy.linalg.funm",
        None,
        Call(lambda f, a: f(a, jnp.exp), truth=lambda _, a: scipy.linalg.expm(a) + 0j),
        # It sees only the function's values at the eigenvalues, which do not fix that of a Jordan block.
        families=("uniform",),
        prepare=_shrunk,
        differentiable=False,
    ),
)
