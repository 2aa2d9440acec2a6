"""Ops whose outputs are not unique, judged by how well they satisfy the equations that define them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, Dims
from opdiff.cases.dtypes import COMPLEX, WIDE_FLOATS
from opdiff.cases.matrices import adjoint
from opdiff.judge import Rule, Truth
from opdiff.ops.record import Function, Op
from opdiff.ops.shapes import Shapes

MATRIX_DTYPES = WIDE_FLOATS + COMPLEX
LAPACK_DTYPES = ("float32", "float64", *COMPLEX)
MAIN_DTYPES = ("float32", "complex64")
GRID_MATRICES = ("4x4", "8x8", "32x32", "64x64")


def _matrices(dims: tuple[Dims, ...]) -> bool:
    return len(dims) == 1 and len(dims[0]) >= 2


def _square_matrices(dims: tuple[Dims, ...]) -> bool:
    return _matrices(dims) and dims[0][-1] == dims[0][-2]


# A small order keeps the bound tight; 131 is past the block sizes of LAPACK and XLA.
SQUARE = Shapes(("3x7x7",), ("1x1", "2x2", "0x0", "33x33", "131x131"), GRID_MATRICES, _square_matrices)
RECTANGULAR = Shapes(("3x7x7",), ("1x1", "0x3", "19x5", "2x1x5x19", "131x131"), GRID_MATRICES, _matrices)
SMALL_SQUARE = Shapes(SQUARE.quick, accepts=_square_matrices)


def norm(matrix: Array) -> Any:
    """The 1-norm, in which LAPACK's own tests state their bounds. It has no squares that could overflow."""
    return np.abs(matrix).sum(0).max(initial=0)


def relative(error: Array, size: Any) -> Any:
    """Against a size of zero, any error counts in full."""
    gap = norm(error)
    return gap / size if size else np.sign(gap)


def mismatch(product: Array, matrix: Array) -> Any:
    return relative(product - matrix, norm(matrix))


def orthogonality(columns: Array) -> Any:
    return norm(adjoint(columns) @ columns - np.eye(columns.shape[1]))


def in_double(matrix: Array) -> Array:
    """For NumPy's LAPACK, which has no long double."""
    return matrix.astype(np.complex128 if np.iscomplexobj(matrix) else np.float64)


def singular_values(matrix: Array) -> Array:
    """NaN for a matrix that is not finite, which LAPACK must not be given."""
    if not np.isfinite(matrix).all():
        return np.full(min(matrix.shape), np.nan)
    return np.linalg.svd(in_double(matrix), compute_uv=False)


def is_permutation(indices: Array) -> bool:
    return bool(np.array_equal(np.sort(indices), np.arange(len(indices))))


def reflections(vectors: Array, taus: Array) -> Array:
    """The product of I - tau v v^H, where each v is 1 on the diagonal of `vectors` and its column below."""
    product = np.eye(len(vectors), dtype=vectors.dtype)
    for at, tau in enumerate(taus):
        vector = np.concatenate([[1], vectors[at + 1 :, at]])
        product[:, at:] -= tau * np.outer(product[:, at:] @ vector, vector.conj())
    return product


@dataclass(frozen=True)
class Checks:
    """What is asked of the outputs for one matrix. The functions take the variant's params too."""

    residuals: tuple[str, ...]
    structure: str
    """What must hold exactly, such as zeros below the diagonal. Empty if nothing must."""
    measure: Function
    """`measure(outputs, *operands)`: each relative residual, and then whether the structure holds."""
    singular: Function | None = None
    """`singular(*operands)`: whether finite operands have no answer."""

    def observe(self, outputs: Sequence[Array], *operands: Array, **params: Any) -> list[Array]:
        """For each matrix, its residuals and whether the structure is broken."""
        undefined = self._undefined(operands, params)
        seen = np.zeros((len(self.residuals) + bool(self.structure), *undefined.shape))
        for at in np.ndindex(undefined.shape):
            results = [output[at] for output in outputs]
            if not all(np.isfinite(result).all() for result in results):
                # One NaN says it all. Where there is no answer, it is also all that two sides can differ in.
                seen[(0, *at)] = np.nan
            elif not undefined[at]:
                found = list(self.measure(results, *(operand[at] for operand in operands), **params))
                if self.structure:
                    found[-1] = not found[-1]
                seen[(slice(None), *at)] = found
        return [*seen[: len(self.residuals)], *(seen[len(self.residuals) :] != 0)]

    def truth(self, *operands: Array, **params: Any) -> list[Truth]:
        undefined = self._undefined(operands, params)
        zeros, order = np.zeros(undefined.shape), max(1, *operands[0].shape[undefined.ndim :])
        right = partial(Truth, undefined=undefined)
        truths = [
            right(zeros, scale=1.0, terms=order, label=f"relative error in: {one}") for one in self.residuals
        ]
        if self.structure:
            truths.append(right(zeros != 0, rule=Rule.EXACT, label=f"broken: {self.structure}"))
        return truths

    def _undefined(self, operands: Sequence[Array], params: Mapping[str, Any]) -> Array:
        undefined = np.zeros(max((operand.shape for operand in operands), key=len)[:-2], bool)
        for at in np.ndindex(undefined.shape):
            problem = [operand[at] for operand in operands]
            finite = all(np.isfinite(operand).all() for operand in problem)
            undefined[at] = not finite or bool(self.singular and self.singular(*problem, **params))
        return undefined


def by_residual(name: str, jax: Function | None, torch: Function | None, checks: Checks, **fields: Any) -> Op:
    defaults = {"category": "linalg", "dtypes": MATRIX_DTYPES, "main_dtypes": MAIN_DTYPES, "shapes": SQUARE}
    judged = ", ".join(filter(None, [*checks.residuals, checks.structure]))
    return Op(
        name=name,
        jax=jax,
        torch=torch and _refusing(torch),
        truth=checks.truth,
        observe=checks.observe,
        rule=Rule.RESIDUAL,
        notes=f"Judged by: {judged}.",
        **{**defaults, **fields},
    )


def _refusing(twin: Function) -> Function:
    """Where there is no answer JAX returns NaN and PyTorch raises, as both document."""

    def call(torch: Any, *tensors: Any, **params: Any) -> Any:
        try:
            return twin(torch, *tensors, **params)
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or all(one.isfinite().all() for one in tensors):
                raise
            raise NotImplementedError("PyTorch raises on a matrix that is not finite") from error

    return call
