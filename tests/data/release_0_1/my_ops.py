# my_ops.py
import gmpy2
import jax.numpy as jnp
import numpy as np

from opdiff.cases.values import POSITIVE
from opdiff.ops.pointwise import unary

OPS = (
    unary(
        "log10",
        jnp.log10,
        category="mine",
        torch="log10",
        truth=np.log10,
        exact=gmpy2.log10,
        domain=POSITIVE,
        edges=(10.0,),
    ),
)
