"""Rounding to an integer, and the test for a finite value."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import Array
from opdiff.judge import Rule
from opdiff.ops import pointwise, thresholds
from opdiff.ops.record import Variant
from opdiff.ops.shapes import UNARY, Shapes

unary = partial(pointwise.unary, category="rounding", rule=Rule.EXACT, edges=thresholds.halves)
_monotonic = partial(unary, monotonic=True)
_TO_EVEN = "TO_NEAREST_EVEN"


def _away_from_zero(library: Any, x: Any) -> Any:
    """Adding 0.5 first would round the sum."""
    whole = library.trunc(x)
    return library.where(abs(x - whole) >= 0.5, whole + library.sign(x), whole)


def _round(x: Array, method: str) -> Array:
    return np.asarray(np.rint(x) if method == _TO_EVEN else _away_from_zero(np, x))


OPS = (
    _monotonic("floor", lax.floor, torch="floor", truth=np.floor, exact="floor"),
    _monotonic("ceil", lax.ceil, torch="ceil", truth=np.ceil, exact="ceil"),
    _monotonic(
        "round",
        lambda x, method: lax.round(x, lax.RoundingMethod[method]),
        torch=lambda torch, x, method: torch.round(x) if method == _TO_EVEN else _away_from_zero(torch, x),
        truth=_round,
        variants=(
            Variant(params={"method": _TO_EVEN}),
            Variant("away_from_zero", {"method": "AWAY_FROM_ZERO"}, shapes=Shapes(UNARY.quick), quick=True),
        ),
    ),
    _monotonic("is_finite", lax.is_finite, torch="isfinite", truth=np.isfinite, edges=thresholds.extremes),
)
