"""Short chains that compilers rewrite. Each is compared with running it step by step."""

from typing import Any

import gmpy2
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import DTYPES, Array, Case, DType, Operand, Terms
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.cases.subset import SomeValues
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops import thresholds
from opdiff.ops.folds import along, total
from opdiff.ops.pointwise import binary, unary
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import UNARY, Shapes

_CHAIN: dict[str, Any] = {"category": "chain", "is_chain": True, "differentiable": False}
_POINTWISE = {**_CHAIN, "dtypes": WIDE_FLOATS, "shapes": Shapes(UNARY.quick, ("7",), accepts=UNARY.accepts)}


def _leaves_range(step: Array, dtype: DType) -> Array:
    """Whether a step's result is lost or kept is the very thing that a rewrite changes."""
    return np.asarray((np.abs(step) > dtype.largest / 2) | (np.abs(step) < 2 * dtype.smallest_normal))


def _log_of_exp(x: Array, case: Case) -> Truth:
    """The exponential's relative error becomes an absolute one."""
    return Truth(x, scale=1 + magnitudes(x), undefined=np.isfinite(x) & _leaves_range(np.exp(x), case.dtype))


def _difference_of_squares(a: Array, b: Array, case: Case) -> Truth:
    """Equal squares round alike, so step by step they cancel exactly."""
    squares = magnitudes(a * a) + magnitudes(b * b)
    lost = [np.isfinite(one) & (one != 0) & _leaves_range(one * one, case.dtype) for one in (a, b)]
    return Truth((a - b) * (a + b), np.where(abs(a) == abs(b), 0, squares), 2, undefined=lost[0] | lost[1])


def _sum_of_products(a: Array, b: Array, axis: int) -> Truth:
    return total(along(axis), a * b)


def _at_high_rank(axis: int) -> Variant:
    # In one family and dtype, because a fusion that kills its process does so whatever the values.
    return Variant(f"rank_7_axis_{axis}", {"axis": axis}, ("float32",), Shapes(("3x1x2x4x5x9x17",)))


def _factors(case: Case, axis: int) -> list[Operand]:
    return [Operand(case.dims[0], case.dtype, SomeValues() if len(case.dims[0]) > 6 else Terms(degree=2))] * 2


OPS = (
    unary(
        "log_of_exp",
        lambda x: lax.log(lax.exp(x)),
        torch=lambda torch, x: torch.log(torch.exp(x)),
        truth=_log_of_exp,
        exact=gmpy2.mpfr,
        rule=Rule.COMPOSITE,
        edges=thresholds.exponential,
        **_POINTWISE,
    ),
    binary(
        "difference_of_squares",
        lambda a, b: lax.sub(lax.mul(a, a), lax.mul(b, b)),
        torch=lambda torch, a, b: a * a - b * b,
        truth=_difference_of_squares,
        rule=Rule.SUM,
        variants=(Variant(),),
        **_POINTWISE,
    ),
    unary(
        "cast_there_and_back",
        lambda x, via: lax.convert_element_type(lax.convert_element_type(x, via), x.dtype),
        torch=lambda torch, x, via: x.to(getattr(torch, via)).to(x.dtype),
        truth=lambda x, via: DTYPES[via].round(x),
        rule=Rule.EXACT,
        variants=tuple(
            Variant(f"via_{name}", {"via": name}, quick=name == "float16")
            for name in ("bfloat16", "float16", "float8_e5m2")
        ),
        **{**_POINTWISE, "dtypes": ("float32",)},
    ),
    Op(
        name="sum_of_products",
        jax=lambda a, b, axis: jnp.sum(a * b, axis),
        torch=lambda torch, a, b, axis: torch.sum(a * b, axis),
        truth=_sum_of_products,
        rule=Rule.SUM,
        operands=_factors,
        dtypes=WIDE_FLOATS,
        shapes=Shapes(("33x7",), ("4099", "2x1x3x2x5x19")),
        variants=(Variant(params={"axis": -1}), *map(_at_high_rank, range(7))),
        **_CHAIN,
    ),
)
