"""Sums, means, variances, quantiles and extremes of jax.numpy, along the last axis."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from opdiff.cases import Array, Factors, Items, Terms
from opdiff.cases.values import POSITIVE
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

_ROWS = ("5x7", "3x1031")
_LAYOUTS = ("transposed", "strided")
_LARGE = str(2**24)
_SQUARED = (Terms(degree=2),)


def _rows(f: Function, *operands: Any) -> Any:
    return f(*operands, axis=-1)


def _sum(name: str, torch: str | None, call: Call | Function = _rows, **fields: Any) -> Op:
    return function(
        name,
        torch,
        call,
        **{"shapes": _ROWS, "layouts": _LAYOUTS if torch else (), "large": _LARGE, **fields},
    )


def _product(name: str, torch: str | None, call: Call | Function = _rows, numpy: str = "") -> Op:
    """Under the rule of products, whose findings name a short accumulator."""

    def truth(x: Array, axis: int) -> Truth:
        return Truth(getattr(np, numpy or name)(x, axis=axis), terms=x.shape[axis], rule=Rule.PRODUCT)

    return _sum(f"jnp.{name}", torch, call, truth=truth, operands=(Factors(),), large="")


def _spread(name: str, torch: str) -> Op:
    bessel = Meaning(
        "JAX divides by n, and PyTorch by n - 1",
        "ddof=1",
        Call(shapes=("4",)),
        Call(lambda f, x: f(x, ddof=1)),
    )
    call = Call(_rows, lambda f, x: f(x, -1, correction=0))
    return _sum(name, torch, call, operands=_SQUARED, meanings=[bessel])


def _extreme(name: str, torch: str | None, **fields: Any) -> Op:
    """No one promises which of two equal zeros is picked."""
    truth = partial(_unsigned, getattr(np, name.removeprefix("jnp.")))
    return function(
        name, torch, _rows, truth=truth, operands=(Items(),), shapes=_ROWS, bound=Bound.EXACT, **fields
    )


def _unsigned(truth: Function, *operands: Array, **options: Any) -> Truth:
    return Truth(truth(*operands, **options), signed_zero=False)


def _between(truth: Function, x: Array, *quantile: Any, **options: Any) -> Truth:
    """It interpolates at a rounded position. NumPy makes NaN of infinite neighbours, and others may not."""
    scale = magnitudes(x).max(-1) * (x.shape[-1] if quantile else 1)
    return Truth(truth(x, *quantile, **options), scale, undefined=np.isinf(x).any(-1), rule=Rule.COMPOSITE)


def _median(name: str, quantile: str) -> Op:
    lower = Meaning(
        "of an even count, JAX takes the mean of the two middle values, and PyTorch the lower one",
        f'jnp.{quantile}(x, 0.5, method="lower")',
        Call(shapes=("6",)),
        Call(
            lambda _, x: getattr(jnp, quantile)(x, 0.5, method="lower"),
            truth=lambda _, x: np.quantile(x, 0.5, method="lower"),
        ),
    )
    truth, odd = partial(_between, getattr(np, name)), Call(_rows, lambda f, x: f(x, -1).values)
    return function(f"jnp.{name}", name, odd, truth=truth, shapes=_ROWS, meanings=[lower])


def _quantile(name: str, torch: str | None, at: float) -> Op:
    call = Call(lambda f, x: f(x, at, axis=-1), lambda f, x: f(x.float(), at, -1).to(x.dtype))
    return function(f"jnp.{name}", torch, call, truth=partial(_between, getattr(np, name)))


_ALONG = Call(_rows, lambda f, x: f(x, -1))
OPS = (
    _sum("jnp.sum", "sum"),
    _sum("jnp.nansum", "nansum"),
    _sum("jnp.mean", "mean"),
    _sum("jnp.nanmean", "nanmean"),
    _sum(
        "jnp.average",
        None,
        lambda f, x, w: f(x, -1, w),
        operands=(Terms(2), Terms(2, POSITIVE)),
        families=("uniform", "structured"),
    ),
    _spread("jnp.var", "var"),
    _spread("jnp.std", "std"),
    _sum("jnp.nanvar", None, operands=_SQUARED),
    _sum("jnp.nanstd", None, operands=_SQUARED),
    _product("prod", "prod", _ALONG),
    _product("nanprod", None),
    _sum("jnp.cumsum", "cumsum", _ALONG, large=""),
    _sum("jnp.cumulative_sum", None, large=""),
    _sum("jnp.nancumsum", None, large=""),
    _product("cumprod", "cumprod", _ALONG),
    _product("cumulative_prod", None, numpy="cumprod"),
    _product("nancumprod", None),
    _extreme("jnp.max", "amax", same=["jnp.amax", "torch.max"], layouts=_LAYOUTS),
    _extreme("jnp.min", "amin", same=["jnp.amin", "torch.min"]),
    _extreme("jnp.nanmax", None),
    _extreme("jnp.nanmin", None),
    function(
        "jnp.minmax",
        "aminmax",
        Call(_rows, lambda f, x: f(x, dim=-1)),
        truth=lambda x, axis: [_unsigned(one, x, axis=axis) for one in (np.min, np.max)],
        operands=(Items(),),
        shapes=_ROWS,
        bound=Bound.EXACT,
    ),
    function("jnp.ptp", None, _rows),
    _median("median", "quantile"),
    function("jnp.nanmedian", None, _rows, truth=partial(_between, np.nanmedian), same=["torch.nanmedian"]),
    _quantile("quantile", "quantile", 0.3),
    _quantile("nanquantile", "nanquantile", 0.3),
    _quantile("percentile", None, 30),
    _quantile("nanpercentile", None, 30),
    function("jnp.cov", "cov", operands=_SQUARED, bound=Bound.BY_NORM, layouts=_LAYOUTS),
    function(
        "jnp.corrcoef", "corrcoef", operands=_SQUARED, bound=Bound.BY_NORM, families=("uniform", "structured")
    ),
)
