"""Making complex numbers and taking them apart."""

from functools import partial

import numpy as np
from jax import lax

from opdiff.cases.dtypes import COMPLEX, join_parts
from opdiff.judge import Rule
from opdiff.ops import pointwise
from opdiff.ops.shapes import UNARY

unary = partial(pointwise.unary, category="complex", rule=Rule.EXACT, dtypes=COMPLEX)

OPS = (
    pointwise.binary(
        "complex",
        lax.complex,
        category="complex",
        torch="complex",
        truth=join_parts,
        rule=Rule.EXACT,
        dtypes=("float32", "float64"),
        shapes=UNARY,
    ),
    unary("conj", lax.conj, torch="conj_physical", truth=np.conj, exact=lambda z: z.conjugate()),
    unary("real", lax.real, torch="real", truth=np.real, exact=lambda z: z.real),
    unary("imag", lax.imag, torch="imag", truth=np.imag, exact=lambda z: z.imag),
)
