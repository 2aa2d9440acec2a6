"""Equations with no single right output, such as factorisations, which the catalogue's rules judge."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.graph.primitives.truths import Params, has_unique_result
from opdiff.judge.expectation import Expectation
from opdiff.ops.catalogue import BUILT_IN

_NEAR = 0.01


def _taken(*keys: str) -> Callable[[Params], Mapping[str, Any]]:
    return lambda params: {key: params[key] for key in keys if key in params}


_OPTIONS: dict[str, Callable[[Params], Mapping[str, Any]]] = {
    **dict.fromkeys(
        (
            "cholesky",
            "cholesky_update",
            "lu",
            "hessenberg",
            "householder_product",
            "tridiagonal_solve",
            "schur",
        ),
        _taken(),
    ),
    "qr": _taken("pivoting", "full_matrices"),
    "svd": _taken("full_matrices"),
    "top_k": _taken("k", "axis"),
    "tridiagonal": _taken("lower"),
    "ormqr": _taken("left", "transpose"),
    "triangular_solve": dict,
    "eigh": lambda params: {**params, "triangle": "lower" if params["lower"] else "upper"},
    "eig": lambda params: {side: params[f"compute_{side}_eigenvectors"] for side in ("left", "right")},
}
"""By primitive: from its parameters, those of the catalogue's op of the same name."""


def expectation_of(primitive: str, params: Params, operands: Sequence[Array]) -> Expectation | None:
    if primitive not in _OPTIONS:
        return None
    op, options = BUILT_IN[primitive], _OPTIONS[primitive](params)
    assert op.truth is not None
    observe = op.observe and partial(op.observe, **options)
    if primitive == "svd" and params["compute_uv"]:
        observe = partial(_with_values_second, observe)
    if primitive == "cholesky":
        observe = partial(_of_lower_triangle, observe)
    return Expectation(dtype_of(operands[0]), op.rule, partial(op.truth, **options), observe=observe)


def _with_values_second(observe: Any, outputs: Sequence[Array], *operands: Array) -> Any:
    values, left, right = outputs
    return observe([left, values, right], *operands)


def _of_lower_triangle(observe: Any, outputs: Sequence[Array], *operands: Array) -> Any:
    """The primitive leaves anything above the diagonal, which `lax.linalg.cholesky` then clears."""
    return observe([np.tril(outputs[0])], *operands)


def is_users_choice(primitive: str) -> bool:
    """Whether other integers among its results mean another answer. A factorisation's pivots do not."""
    return primitive == "top_k" or (has_unique_result(primitive) and primitive != "bitcast_convert_type")


def with_real_choices(
    primitive: str,
    params: Params,
    operands: Sequence[Array],
    reals: Sequence[Array],
    shadows: Sequence[Array],
) -> list[Array | None]:
    """The results in float64 in the order of the real ones, with None for each that has other signs."""
    if primitive == "lu":
        return [_lu_in_order(operands[0], reals[2]), *reals[1:]]
    if primitive == "top_k":
        return [np.take_along_axis(operands[0], reals[1], params.get("axis", -1)), reals[1]]
    if has_unique_result(primitive) or primitive in ("cholesky", "triangular_solve", "tridiagonal_solve"):
        return list(shadows)
    pairs = list(zip(reals, shadows, strict=True))
    same_order = all(np.array_equal(*pair) for pair in pairs if not dtype_of(pair[0]).is_inexact)
    return [shadow if same_order and _is_near(real, shadow) else None for real, shadow in pairs]


def _lu_in_order(matrix: Array, rows: Array) -> Array:
    """The factors for the real run's pivots. In an ill-conditioned matrix, float64 may pick others."""
    packed = np.take_along_axis(widen(matrix), rows[..., None], -2)
    with np.errstate(all="ignore"):
        for at in range(min(packed.shape[-2:])):
            pivot = packed[..., at : at + 1, at]
            packed[..., at + 1 :, at] /= np.where(pivot == 0, 1, pivot)
            packed[..., at + 1 :, at + 1 :] -= (
                packed[..., at + 1 :, at, None] * packed[..., None, at, at + 1 :]
            )
    return packed


def _is_near(real: Array, shadow: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.abs(widen(real) - shadow).max(initial=0) <= _NEAR * np.abs(shadow).max(initial=0))
