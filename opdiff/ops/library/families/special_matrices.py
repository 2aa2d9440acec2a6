"""The matrices that jax.scipy.linalg builds from a few vectors, or from their order alone."""

from typing import Any

import numpy as np
import scipy.linalg

from opdiff.cases import Items
from opdiff.cases.matrices import Plain
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, function
from opdiff.ops.record import Op

_FLOAT32 = ("float32",)
_ORDER = 16


def _built(name: str, shape: str, torch: str | None = None, **fields: Any) -> Op:
    defaults = {"operands": (Items(),) * len(shape.split("__")), "bound": Bound.EXACT}
    return function(
        f"jax.scipy.linalg.{name}", torch, shapes=(shape,), dtypes=_FLOAT32, **{**defaults, **fields}
    )


def _constant(name: str, dtype: str = "float32", wide: type = np.float64) -> Op:
    return function(
        f"jax.scipy.linalg.{name}",
        None,
        Call(lambda f: f(_ORDER)),
        truth=lambda order: getattr(scipy.linalg, name)(order).astype(wide),
        operands=(),
        shapes=(f"{_ORDER}x{_ORDER}",),
        dtypes=(dtype,),
    )


OPS = (
    _built("block_diag", "2x3__3x2", "block_diag"),
    _built("circulant", "9"),
    _built("convolution_matrix", "9", call=lambda f, a: f(a, 4)),
    _built("hankel", "5__7"),
    _built("toeplitz", "5__7"),
    _built("leslie", "5__4"),
    _built("fiedler", "9", bound=Bound.BY_ELEMENT),
    # The leading coefficient must not be 0.
    _built("companion", "9", operands=(Plain(),), bound=Bound.BY_ELEMENT),
    _built("fiedler_companion", "9", operands=(Plain(),), bound=Bound.BY_ELEMENT),
    _constant("dft", "complex64", np.complex128),
    _constant("hadamard", "int32", np.int64),
    _constant("helmert"),
    _constant("hilbert"),
    _constant("invhilbert"),
    _constant("pascal"),
    _constant("invpascal"),
)
