"""The norms of jax.numpy.linalg. Their operands have any size at which the norm itself fits."""

from typing import Any

import numpy as np

from opdiff.cases import Case, Operand, Terms
from opdiff.cases.matrices import General
from opdiff.ops.library.table import function
from opdiff.ops.record import Function, Op

_BY_SVD = ("spectral", "nuclear")


def _operands(case: Case, **_: Any) -> list[Operand]:
    """An SVD may never return from a matrix that is not finite."""
    source = General(largest_with_nan=0) if case.variant in _BY_SVD else Terms()
    return [Operand(case.dims[0], case.dtype, source)]


def _of_order(order: float | str, **options: Any) -> Function:
    return lambda f, x: f(x, ord=order, **options)


def _norm(name: str, large: str, **calls: Function) -> Op:
    return function(
        f"jnp.linalg.{name}",
        f"linalg.{name}",
        operands=_operands,
        shapes=("5x7",),
        calls=calls,
        layouts=("transposed", "strided"),
        large=large,
    )


OPS = (
    _norm("norm", str(2**24), rows=_of_order(2, axis=-1)),
    _norm("vector_norm", str(2**24), one=_of_order(1), three=_of_order(3), largest=_of_order(np.inf)),
    _norm("matrix_norm", "4096x4096", one=_of_order(1), spectral=_of_order(2), nuclear=_of_order("nuc")),
)
