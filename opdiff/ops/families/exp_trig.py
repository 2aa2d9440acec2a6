"""Exponentials, logarithms, roots and trigonometry."""

import numpy as np
from jax import lax

from opdiff.cases.dtypes import INEXACT
from opdiff.cases.values import POSITIVE
from opdiff.ops.pointwise import unary

OPS = (
    unary(
        "log",
        lax.log,
        category="exp_trig",
        torch="log",
        truth=np.log,
        exact="log",
        domain=POSITIVE,
        dtypes=INEXACT,
    ),
    unary("exp2", lax.exp2, category="exp_trig", torch="exp2", truth=np.exp2, exact="exp2"),
)
