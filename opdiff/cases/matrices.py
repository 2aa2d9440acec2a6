"""Matrices for factorisations and solves.

`wide` scales them until their squares leave the dtype's range, `structured` holds ill-conditioned ones and
repeated eigenvalues, `edges` singular ones, and `special` one NaN. There is no infinity, on which some
LAPACK routines never return.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opdiff.cases.dtypes import Array, DType, join_parts, map_parts
from opdiff.cases.inputs import Slot, Source
from opdiff.cases.stream import Stream
from opdiff.cases.values import REAL

Triangle = Literal["lower", "upper"]
_FAMILIES = ("normal", "uniform", "wide", "special", "edges", "structured")
_REFLECTIONS = 3


def adjoint(matrices: Array) -> Array:
    return np.swapaxes(matrices, -1, -2).conj()


def squared_norms(vectors: Array) -> Array:
    """Along the last axis, added in a fixed order."""
    squares = vectors.real * vectors.real + vectors.imag * vectors.imag
    return sum(np.moveaxis(squares, -1, 0), np.zeros(vectors.shape[:-1]))


def _product(left: Array, right: Array) -> Array:
    """A matrix product with the same bits everywhere. BLAS and complex products may fuse or reorder."""
    if np.iscomplexobj(left) or np.iscomplexobj(right):
        real = _product(left.real, right.real) - _product(left.imag, right.imag)
        return join_parts(real, _product(left.real, right.imag) + _product(left.imag, right.real))
    terms = (left[..., :, k, None] * right[..., None, k, :] for k in range(left.shape[-1]))
    return sum(terms, np.zeros((*left.shape[:-1], right.shape[-1])))


def _times(values: Array, factors: Array | float) -> Array:
    return map_parts(lambda part: part * factors, values)


def _reflected(matrices: Array, normals: Array) -> Array:
    for normal in normals:
        shadow = _product(normal[..., :, None], _product(normal[..., None, :].conj(), matrices))
        matrices = matrices - _times(shadow, 2 / squared_norms(normal)[..., None, None])
    return matrices


def _with_spectrum(values: Array, slot: Slot, stream: Stream, hermitian: bool) -> Array:
    """Dense matrices with these singular values, or with these eigenvalues if `hermitian`."""
    *batch, rows, columns = slot.dims
    diagonal = np.zeros(slot.dims)
    diagonal[..., range(len(values)), range(len(values))] = values
    left, right = (REAL.normal(slot.dtype, (_REFLECTIONS, *batch, n), stream) for n in (rows, columns))
    return adjoint(_reflected(adjoint(_reflected(diagonal, left)), left if hermitian else right))


def _falling(length: int, binades: int) -> Array:
    """Powers of two from 1 down to 2^-binades."""
    return np.asarray(np.ldexp(1.0, -(np.arange(length) * binades // max(length - 1, 1))))


def _extremes(values: Array, dtype: DType) -> list[Array]:
    top = math.frexp(dtype.largest)[1]
    exponent = min(top * 5 // 8, top - dtype.precision - 2)
    return [_times(values, 2.0**exponent), _times(values, 2.0**-exponent)]


def _without_row_and_column(matrices: Array) -> Array:
    """Singular in any arithmetic, which a matrix of low rank is not once it is rounded."""
    matrices = matrices.copy()
    middle = min(matrices.shape[-2:]) // 2
    matrices[..., middle, :] = matrices[..., :, middle] = 0
    return matrices


class _Matrices(Source):
    def families(self, slot: Slot) -> tuple[str, ...]:
        return _FAMILIES

    def draw(self, family: str, slot: Slot) -> Array:
        stream = slot.stream(family)
        sample = REAL.uniform if family == "uniform" else REAL.normal
        base = self._shaped(sample(slot.dtype, slot.dims, stream)) if slot.size else np.zeros(slot.dims)
        match family:
            case "wide":
                draws = _extremes(base, slot.dtype)
            case "special":
                # On the diagonal, which both triangles share. The rest of a batch must not be harmed.
                draws = [base.copy(), base.copy()]
                for draw, place in zip(draws, (0, min(slot.dims[-2:]) - 1), strict=True):
                    draw[(*[0] * (len(slot.dims) - 2), place, place)] = np.nan
            case "edges":
                draws = [_without_row_and_column(base), np.zeros(slot.dims)]
            case "structured":
                identity = np.broadcast_to(np.eye(slot.dims[-2], slot.dims[-1]), slot.dims)
                draws = [*self._structured(base, slot, stream), identity]
            case _:
                draws = [base]
        return self._stored(np.stack(draws))

    @abstractmethod
    def _shaped(self, samples: Array) -> Array:
        """Well-conditioned matrices of this kind, from independent samples."""

    @abstractmethod
    def _structured(self, base: Array, slot: Slot, stream: Stream) -> list[Array]: ...

    def _stored(self, matrices: Array) -> Array:
        return matrices


@dataclass(frozen=True)
class General(_Matrices):
    largest_with_nan: float = math.inf
    """The largest order that gets a NaN, for routines that then iterate to their limit."""

    def families(self, slot: Slot) -> tuple[str, ...]:
        with_nan = max(slot.dims[-2:]) <= self.largest_with_nan
        return tuple(family for family in _FAMILIES if with_nan or family != "special")

    def _shaped(self, samples: Array) -> Array:
        return samples

    def _structured(self, base: Array, slot: Slot, stream: Stream) -> list[Array]:
        rows, columns = slot.dims[-2:]
        spectra = (_falling(min(rows, columns), slot.dtype.precision // 2), np.ones(min(rows, columns)))
        hollow = np.where(np.eye(rows, columns), 0, base)
        jordan_block = np.broadcast_to(np.eye(rows, columns) + np.eye(rows, columns, -1), slot.dims)
        return [*(_with_spectrum(values, slot, stream, False) for values in spectra), hollow, jordan_block]


@dataclass(frozen=True)
class Hermitian(_Matrices):
    definite: bool = False
    only: Triangle | None = None
    """The triangle that holds the matrix. The other then holds values that must be ignored."""

    def _shaped(self, samples: Array) -> Array:
        if not self.definite:
            return samples
        order = samples.shape[-1]
        gram = _times(_product(samples, adjoint(samples)), 1 / order)
        return np.asarray(gram + np.eye(order) * (np.abs(gram.real).max() / 4))

    def _structured(self, base: Array, slot: Slot, stream: Stream) -> list[Array]:
        order = slot.dims[-1]
        signs = 1 if self.definite else stream.signs((order,))
        spectra = (_falling(order, slot.dtype.precision // 2), 1.0 + np.arange(order) % 2)
        grades = _falling(order, slot.dtype.precision // 2)
        graded = _times(base, grades[:, None] * grades)
        return [*(_with_spectrum(signs * values, slot, stream, True) for values in spectra), graded]

    def _stored(self, matrices: Array) -> Array:
        hermitian = _times(matrices + adjoint(matrices), 0.5)
        if self.only is None:
            return hermitian
        lower = np.tri(matrices.shape[-1], dtype=bool)
        return np.where(lower if self.only == "lower" else lower.T, hermitian, _times(hermitian, -3.0))


@dataclass(frozen=True)
class Triangular(_Matrices):
    triangle: Triangle = "lower"
    littered: bool = False
    """The other triangle holds values that must be ignored."""

    def _shaped(self, samples: Array) -> Array:
        # With entries of one size, the condition number would double with every row.
        order = samples.shape[-1]
        diagonal = samples - samples.real + np.abs(samples.real) + np.abs(samples.real).max() / 2
        return np.where(np.eye(order), diagonal, _times(samples, 1 / math.sqrt(order)))

    def _structured(self, base: Array, slot: Slot, stream: Stream) -> list[Array]:
        order, precision = slot.dims[-1], slot.dtype.precision
        growing = np.where(np.eye(order), 1, -min(1, precision / 4 / order))
        return [_times(base, _falling(order, precision // 2)[:, None]), np.broadcast_to(growing, slot.dims)]

    def _stored(self, matrices: Array) -> Array:
        lower = matrices if self.littered else np.tril(matrices)
        return lower if self.triangle == "lower" else np.swapaxes(lower, -1, -2)


@dataclass(frozen=True)
class Band(Source):
    """One diagonal of a tridiagonal matrix, `offset` from the main one, with a zero where it ends."""

    offset: int

    def families(self, slot: Slot) -> tuple[str, ...]:
        return _FAMILIES

    def draw(self, family: str, slot: Slot) -> Array:
        sample = REAL.uniform if family == "uniform" else REAL.normal
        base = sample(slot.dtype, slot.dims, slot.stream(family))
        draws = [base]
        match family:
            case "wide":
                draws = _extremes(base, slot.dtype)
            case "special" if not self.offset:
                base.flat[slot.dims[-1] // 2] = np.nan
            case "edges":
                base[..., slot.dims[-1] // 2] = 0
            case "structured":
                # The second difference, and a diagonal so small that elimination must pivot.
                small = 2.0 ** -(slot.dtype.precision // 2)
                draws = [
                    np.full(slot.dims, value) for value in ((-1.0, 1.0) if self.offset else (2.0, small))
                ]
        bands = np.stack(draws)
        if self.offset and slot.size:
            bands[..., 0 if self.offset < 0 else -1] = 0
        return bands


@dataclass(frozen=True)
class Plain(Source):
    """Finite values of ordinary size: right-hand sides, and vectors that define reflections."""

    def families(self, slot: Slot) -> tuple[str, ...]:
        return ("normal", "uniform")

    def draw(self, family: str, slot: Slot) -> Array:
        dims = (1, *slot.dims)
        return (REAL.uniform if family == "uniform" else REAL.normal)(slot.dtype, dims, slot.stream(family))
