"""Linear systems. A solution is judged by its backward error, which no conditioning can inflate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import linalg

from opdiff.cases import Array, Case, Dims, Operand
from opdiff.cases.dtypes import map_parts
from opdiff.cases.matrices import Band, Plain, Triangular
from opdiff.ops.record import Variant
from opdiff.ops.residuals import LAPACK_DTYPES, Checks, by_residual, in_double, norm, relative
from opdiff.ops.shapes import Shapes

_LOWER_FROM_LEFT = {"left_side": True, "lower": True}


def _backward_error(a: Array, x: Array, b: Array) -> tuple[Any]:
    """Of the worst right-hand side, so that a large solution hides no other."""
    residuals, size = a @ x - b, norm(a)
    errors = (
        relative(residuals[:, [at]], size * norm(x[:, [at]]) + norm(b[:, [at]])) for at in range(b.shape[1])
    )
    return (max(errors, default=0),)


def _triangular_operands(case: Case, lower: bool, littered: bool = False, **_: Any) -> list[Operand]:
    sources = Triangular("lower" if lower else "upper", littered), Plain()
    return [Operand(dims, case.dtype, source) for dims, source in zip(case.dims, sources, strict=True)]


def _fit_for_unit_diagonal(a: Array, b: Array, unit_diagonal: bool = False, **_: Any) -> tuple[Array, Array]:
    """Beside a diagonal of ones, large entries would make the solution overflow."""
    if not unit_diagonal:
        return a, b
    largest = np.fmax.reduce(np.abs(a.real), axis=(-1, -2), keepdims=True, initial=1)
    return map_parts(lambda part: part / largest, a), b


def _triangular(results: Sequence[Array], a: Array, b: Array, **options: Any) -> tuple[Any]:
    a = np.tril(a) if options["lower"] else np.triu(a)
    a = np.where(np.eye(len(a)), 1, a) if options.get("unit_diagonal") else a
    a = a.T if options.get("transpose_a") else a
    a = a.conj() if options.get("conjugate_a") else a
    (x,) = results
    return _backward_error(a, x, b) if options["left_side"] else _backward_error(a.T, x.T, b.T)


def _zero_on_diagonal(a: Array, b: Array, unit_diagonal: bool = False, **_: Any) -> bool:
    return not (unit_diagonal or np.diagonal(a).all())


def _torch_triangular(torch: Any, a: Any, b: Any, left_side: bool, lower: bool, **options: Any) -> Any:
    transposed, unit = options.get("transpose_a", False), options.get("unit_diagonal", False)
    a = a.mT if transposed else a
    a = a.conj() if options.get("conjugate_a") else a
    return torch.linalg.solve_triangular(a, b, upper=lower == transposed, left=left_side, unitriangular=unit)


def _triangular_variant(name: str, quick: bool = False, **changes: bool) -> Variant:
    params = {**_LOWER_FROM_LEFT, "littered": True, **changes}
    shape = "3x7x7__3x7x4" if params["left_side"] else "3x7x7__3x4x7"
    return Variant(name, params, LAPACK_DTYPES, Shapes((shape,)), quick)


def _systems(dims: tuple[Dims, ...]) -> bool:
    return len(dims) == 2 and len(dims[1]) >= 2 and dims[0] == (*dims[1][:-1], dims[1][-2])


def _band_operands(case: Case, **_: Any) -> list[Operand]:
    band, right = case.dims
    return [*(Operand(band, case.dtype, Band(at)) for at in (-1, 0, 1)), Operand(right, case.dtype, Plain())]


def _dense(below: Array, main: Array, above: Array) -> Array:
    return np.asarray(np.diag(below[1:], -1) + np.diag(main) + np.diag(above[:-1], 1))


def _singular_bands(below: Array, main: Array, above: Array, b: Array, **_: Any) -> bool:
    return bool(np.linalg.slogdet(in_double(_dense(below, main, above))).sign == 0)


def _torch_tridiagonal(torch: Any, below: Any, main: Any, above: Any, b: Any, **options: Any) -> Any:
    if options.get("perturb_singular"):
        raise NotImplementedError("PyTorch perturbs no singular matrix")
    dense = below[..., 1:].diag_embed(-1) + main.diag_embed() + above[..., :-1].diag_embed(1)
    x, failed = torch.linalg.solve_ex(dense, b)
    return x.masked_fill(failed[..., None, None] != 0, torch.nan)


_GRID_SYSTEMS = ("4x4__4x1", "8x8__8x4", "32x32__32x8", "64x64__64x16", "256x256__256x64")
_BANDS = Shapes(("3x7__3x7x4",), ("1__1x1", "2__2x3", "131__131x1"))

OPS = (
    by_residual(
        "triangular_solve",
        lambda a, b, littered=False, **options: linalg.triangular_solve(a, b, **options),
        _torch_triangular,
        Checks(("A X = B",), "", _triangular, _zero_on_diagonal),
        operands=_triangular_operands,
        prepare=_fit_for_unit_diagonal,
        shapes=Shapes(
            ("3x7x7__3x7x4",),
            ("1x1__1x1", "0x0__0x3", "33x33__33x1", "131x131__131x5"),
            _GRID_SYSTEMS,
            _systems,
        ),
        variants=(
            Variant(params=_LOWER_FROM_LEFT),
            _triangular_variant("upper", lower=False),
            _triangular_variant("right", left_side=False),
            _triangular_variant("transposed", transpose_a=True),
            _triangular_variant("conjugated", conjugate_a=True),
            _triangular_variant("unit_diagonal", unit_diagonal=True),
            _triangular_variant(
                "right_upper_adjoint",
                quick=True,
                left_side=False,
                lower=False,
                transpose_a=True,
                conjugate_a=True,
            ),
        ),
    ),
    by_residual(
        "tridiagonal_solve",
        linalg.tridiagonal_solve,
        _torch_tridiagonal,
        Checks(
            ("A X = B",),
            "",
            lambda results, *system, **_: _backward_error(_dense(*system[:3]), results[0], system[3]),
            _singular_bands,
        ),
        category="unmapped",
        operands=_band_operands,
        dtypes=LAPACK_DTYPES,
        shapes=_BANDS,
        variants=(Variant(), Variant("perturbed", {"perturb_singular": True}, shapes=Shapes(_BANDS.quick))),
    ),
)
