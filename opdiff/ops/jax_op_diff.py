"""The factorisations of which jax-op-diff's dumps hold only a part. They are in no suite."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from scipy import linalg

from opdiff.cases import Array
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.cases.matrices import General
from opdiff.judge import Rule, Truth
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes

VARIANT = "jax_op_diff"
UNDESCRIBED = 0
"""The revision of a case that went through a wrapper which its dump does not describe."""


def _eigenvectors(a: Array) -> tuple[Array, Any]:
    values, vectors = np.linalg.eigh((a + a.T) / 2)
    return np.abs(vectors), np.abs(values).max() / np.diff(values).min(initial=np.inf)


def _singular_values(a: Array) -> tuple[Array, Any]:
    values = np.linalg.svd(a, compute_uv=False)
    return values, values.max()


def _part(name: str, jax: Function, exact: Callable[[Array], tuple[Array, Any]], **fields: Any) -> Op:
    """`exact` gives the part, and how far a rounding of the matrix moves it."""
    return Op(
        name=name,
        category="linalg",
        jax=jax,
        torch=None,
        truth=lambda a: Truth(*exact(a), terms=len(a)),
        rule=Rule.RESIDUAL,
        operands=(General(),),
        dtypes=WIDE_FLOATS,
        shapes=Shapes(("8x8",)),
        variants=(Variant(VARIANT),),
        **fields,
    )


PARTS = {
    op.name: op
    for op in (
        _part(
            "eigh",
            lambda a: lax.linalg.eigh(a)[0],
            _eigenvectors,
            observe=lambda outputs, a: np.abs(outputs[0]),
        ),
        _part("svd", lambda a: lax.linalg.svd(a, full_matrices=False)[1], _singular_values),
        _part(
            "qr",
            lambda a: abs(lax.linalg.qr(a)[0]),
            lambda a: (np.abs(np.linalg.qr(a)[0]), np.linalg.cond(a)),
        ),
        _part(
            "lu",
            lambda a: lax.linalg.lu(a)[0],
            lambda a: (linalg.lu_factor(a)[0], np.linalg.cond(a) * np.abs(a).max()),
        ),
    )
}
