"""Reductions along axes."""

from jax import lax

from opdiff.cases.aggregates import Terms
from opdiff.cases.dtypes import COMPLEX, INTEGERS, SIGNED_FLOATS, Array
from opdiff.judge.truth import Rule, Truth, magnitudes
from opdiff.ops.record import Op
from opdiff.ops.shapes import LAST_AXIS


def _sum(x: Array) -> Truth:
    return Truth(x.sum(-1), scale=magnitudes(x).sum(-1), terms=x.shape[-1])


OPS = (
    Op(
        name="reduce_sum",
        category="normalization",
        jax=lambda x: lax.reduce_sum(x, [x.ndim - 1]),
        torch=lambda torch, x: torch.sum(x, -1, dtype=x.dtype),
        truth=_sum,
        rule=Rule.SUM,
        operands=(Terms(),),
        dtypes=SIGNED_FLOATS + COMPLEX + INTEGERS,
        shapes=LAST_AXIS,
    ),
)
