"""Arithmetic."""

import numpy as np
from jax import lax

from opdiff.cases.dtypes import NUMBERS
from opdiff.judge.truth import Rule
from opdiff.ops.pointwise import binary

OPS = (
    binary(
        "add",
        lax.add,
        category="basic",
        torch="add",
        truth=np.add,
        exact="add",
        rule=Rule.ROUNDED,
        dtypes=NUMBERS,
    ),
)
