"""Gamma, zeta, Bessel and incomplete gamma and beta functions."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import gmpy2
import numpy as np
from jax import lax
from scipy import special

from opdiff.cases import POSITIVE, Array, Case, Domain, DType, Operand, Values
from opdiff.cases.dtypes import SIGNED_FLOATS, WIDE_FLOATS
from opdiff.cases.stream import portable_log
from opdiff.judge import Truth
from opdiff.ops import special_math
from opdiff.ops.pointwise import BROADCASTS, pointwise, unary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import GRID_ARRAYS, UNARY, Shapes

_POLES = (-2.0, -3.0, -20.0)
_LGAMMA_ROOTS = (1.0, 2.0, -2.4570247382208006, -2.7476826467274127, -3.14358088834998, -3.955294284858598)
_DIGAMMA_ROOTS = (1.4616321449683622, -0.5040830082644554, -1.5734984731623904, -2.6107208684441447)
_REFLECTION = 0.5
_BESSEL_SWITCH = 8.0
_DEEPEST_SHIFT = 128.0
_FLOAT64_DEPTH = 320
_PROBABILITY = (0.0, 1.0)

# These kernels take up to a second to compile, so only float32 runs in every shape.
_ONE_SHAPE = Shapes(UNARY.quick, grid=UNARY.grid, accepts=UNARY.accepts)
_OTHER_SHAPES = Variant(
    "other_shapes", dtypes=("float32",), shapes=Shapes(("7", "scalar", "0", "2x1x3x2x5x3"))
)
# XLA's CPU backend needs over ten seconds to compile a loop in float8, so only the common two are tried.
_LOOP_DTYPES = (*WIDE_FLOATS, "float8_e4m3fn", "float8_e5m2")
_BROADCASTS = tuple(replace(one, dtypes=("float32",), quick=False) for one in BROADCASTS)


def _is_pole(x: Array) -> Array:
    return np.asarray((x <= 0) & (x == np.floor(x)))


def _lgamma_edges(dtype: DType) -> Iterable[float]:
    overflow = dtype.largest
    for _ in range(16):
        overflow = dtype.largest / max(float(portable_log(overflow)) - 1, 1)
    return *_LGAMMA_ROOTS, *_POLES, _REFLECTION, overflow


def _digamma(x: Array) -> Truth:
    """A zero's sign tells the side of its pole. The other poles have no side, so no value."""
    return Truth(special.digamma(x), undefined=_is_pole(x) & (x != 0))


def _zeta(s: Array, q: Array) -> Truth:
    """The sum of (q + n)^-s. Where it diverges to no one value, or is not real, nothing is specified."""
    fractional = (q < 0) & ~_is_pole(q)
    sign = 1 - 2 * np.fmod(s, 2)
    # SciPy would add the negative terms one by one.
    mirrored = _series(s, q - np.floor(q), fractional) + sign * _series(s, np.ceil(q) - q, fractional)
    mirrored = mirrored - sign * _series(s, 1 - q, fractional)
    value = np.select(
        [np.isnan(s) | np.isnan(q), _is_pole(q) | (s == 1), fractional],
        [np.nan, np.inf, mirrored],
        _series(s, q, q > 0),
    )
    undefined = (s < 1) | ((s == 1) & ~(np.isfinite(q) & (q > 0))) | np.isneginf(q)
    undefined |= (np.signbit(q) & (q <= 0)) & ((s != np.floor(s)) | np.isinf(s) | (_is_pole(q) & (sign != 1)))
    return Truth(value, undefined=undefined & ~np.isnan(s), signed_zero=False)


def _series(s: Array, q: Array, wanted: Array) -> Array:
    """SciPy gives NaN where the first term overflows or underflows, and that term is then the answer."""
    first = np.where(wanted, q, 1.0) ** -s
    alone = (first == 0) | np.isinf(first) | (s > 2.0**53)
    return np.where(alone, first, special.zeta(s, np.where(wanted, q, 1.0)))


def _exact_zeta(s: Any, q: Any) -> Any:
    if gmpy2.is_finite(s) and gmpy2.is_finite(q) and s > 1 and (q > 0 or not gmpy2.is_integer(q)):
        value = special_math.hurwitz_zeta(s, q)
        return None if gmpy2.is_nan(value) else value
    return _at_limit(_zeta, s, q)


def _at_limit(truth: Function, *scalars: Any) -> float:
    """On the rim of the domain and outside it, the float64 truth is exact."""
    return float(truth(*(np.array([float(one)]) for one in scalars)).value[0])


def _shallow(q: Array) -> Array:
    """PyTorch's zeta takes a step for each negative term, which would never end. A trap shows that."""
    return np.where(_is_pole(q) | ~(q < 0), q, np.fmod(q, _DEEPEST_SHIFT))


def _shift(s: Any, q: Any, shifted: bool, rounded: Function = lambda value: value) -> tuple[Any, Any]:
    return (rounded(abs(s) + 2), rounded(abs(q) + 1)) if shifted else (s, q)


def _exact_shifted_zeta(s: Any, q: Any, shifted: bool, case: Case) -> Any:
    s, q = _shift(float(s), float(q), shifted, case.dtype.round)
    return _exact_zeta(gmpy2.mpfr(float(s)), gmpy2.mpfr(float(q)))


def _zeta_operands(case: Case, shifted: bool) -> list[Operand]:
    sources = (Values(Domain(low=1.0), (2.0,)), Values(POSITIVE, _POLES))
    dims = case.dims * (2 // len(case.dims))
    return [
        Operand(one, case.dtype, Values() if shifted else source)
        for one, source in zip(dims, sources, strict=True)
    ]


def _zeta_factor(order: int) -> int:
    return math.factorial(order) * (1 if order % 2 else -1)


def _polygamma(x: Array, order: int) -> Truth:
    if order == 0:
        return _digamma(x)
    zeta = _zeta(np.full(x.shape, order + 1.0), x)
    return replace(zeta, value=_zeta_factor(order) * zeta.value)


def _exact_polygamma(x: Any, order: int) -> Any:
    return _zeta_factor(order) * _exact_zeta(gmpy2.mpfr(order + 1), x) if order else gmpy2.digamma(x)


def _polygamma_operands(case: Case, order: int) -> list[Operand]:
    overflow = float(gmpy2.rootn(gmpy2.mpfr(math.factorial(order) / case.dtype.largest), order + 1))
    # An even order has a root between each two poles, ever closer to the half.
    edges = (*_POLES, -0.5, -10.5, overflow, -overflow, *(() if order else _DIGAMMA_ROOTS))
    return [Operand(case.dims[0], case.dtype, Values(POSITIVE, edges))]


def _unary(name: str, **fields: Any) -> Op:
    variants = (Variant(), _OTHER_SHAPES)
    return unary(name, getattr(lax, name), category="special", shapes=_ONE_SHAPE, variants=variants, **fields)


def _bessel(order: int) -> Op:
    name = f"i{order}e"
    return _unary(
        f"bessel_{name}",
        torch=f"special.{name}",
        truth=getattr(special, name),
        exact=partial(special_math.scaled_bessel_i, order),
        edges=(_BESSEL_SWITCH, -_BESSEL_SWITCH),
    )


def _inside(a: Any, x: Any) -> Any:
    return (a > 0) & (x > 0) & (a < math.inf) & (x < math.inf)


def _tail(upper: bool, a: Array, x: Array) -> Truth:
    """Both operands at zero, or both at infinity, have no limit."""
    value = (special.gammaincc if upper else special.gammainc)(a, x)
    # SciPy gives NaN for some huge operands, between which the function is a step.
    step = np.where(a == x, 0.5, (x > a) != upper)
    value = np.where(np.isnan(value) & _inside(a, x), step, value)
    no_limit = (a == x) & ((a == 0) | np.isposinf(a))
    return Truth(value, undefined=no_limit, signed_zero=False, bounds=_PROBABILITY)


def _exact_tail(upper: bool, a: Any, x: Any) -> Any:
    if not _inside(a, x):
        return _at_limit(partial(_tail, upper), a, x)
    tails = special_math.gamma_tails(a, x)
    return tails and tails[upper]


def _sample_slope(a: Array, x: Array) -> Truth:
    """dx/da at a fixed P(a, x). No distribution has a sample outside the domain, so no value is specified."""
    value = np.where(np.isnan(a) | np.isnan(x), np.nan, 0.0)
    lower = _inside(a, x) & (x <= np.maximum(a, 1))
    upper = _inside(a, x) & ~lower
    if lower.any():
        shape, at = a[lower], x[lower]
        series, slope = special_math.lower_gamma_series(shape, at, _FLOAT64_DEPTH)
        value[lower] = -at / shape * (series * (np.log(at) - special.digamma(shape + 1)) + slope)
    if upper.any():
        shape, at = a[upper], x[upper]
        fraction, slope = special_math.upper_gamma_fraction(shape, at, _FLOAT64_DEPTH // 2)
        value[upper] = at * fraction * (np.log(at) - special.digamma(shape)) + at * slope
    undefined = (a <= 0) | (x < 0) | np.isinf(a) | np.isinf(x) | special_math.is_slow(a, x)
    return Truth(value, undefined=undefined, signed_zero=False)


def _exact_sample_slope(a: Any, x: Any) -> Any:
    return special_math.gamma_sample_slope(a, x) if _inside(a, x) else _at_limit(_sample_slope, a, x)


def _tail_slope(a: Array, x: Array) -> Truth:
    """dP/da. It is 0 where P is constant: at x = 0, and with one operand infinite."""
    log_density = (a - 1) * np.log(x) - x - special.gammaln(a)
    value = -np.exp(log_density + np.log(_sample_slope(a, x).value))
    value = np.select([~((a >= 0) & (x >= 0)), ~_inside(a, x) | np.isnan(value)], [np.nan, 0.0], value)
    undefined = (a == 0) | (np.isposinf(a) & np.isposinf(x)) | special_math.is_slow(a, x)
    return Truth(value, undefined=undefined, signed_zero=False)


def _exact_tail_slope(a: Any, x: Any) -> Any:
    if not _inside(a, x):
        return _at_limit(_tail_slope, a, x)
    slope = special_math.gamma_sample_slope(a, x)
    return slope and -slope * special_math.gamma_density(a, x)


def _apart(a: Array, x: Array) -> tuple[Array, Array]:
    """JAX's series takes sqrt(a) steps where x is near a, without a limit. A trap shows that."""
    rank = max(a.ndim, x.ndim)
    slow = special_math.is_slow(*(one.reshape(one.shape + (1,) * (rank - one.ndim)) for one in (a, x)))
    return (a, np.where(slow, x / 4, x)) if x.shape == slow.shape else (np.where(slow, a / 4, a), x)


def _of_gamma_distribution(name: str, category: str, dtypes: tuple[str, ...], **fields: Any) -> Op:
    return pointwise(
        name,
        getattr(lax, name),
        category=category,
        operands=(Values(POSITIVE), Values(POSITIVE)),
        prepare=_apart,
        dtypes=dtypes,
        shapes=_ONE_SHAPE,
        variants=(Variant(), _OTHER_SHAPES, *_BROADCASTS),
        **fields,
    )


def _betainc(a: Array, b: Array, x: Array) -> Truth:
    """With a parameter at 0 or infinity all the mass is at one end, and there it has no limit."""
    at_zero, at_one = (a == 0) | np.isposinf(b), (b == 0) | np.isposinf(a)
    outside = ~((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1))
    value = np.select([outside, at_zero, at_one], [np.nan, 1.0, 0.0], special.betainc(a, b, x))
    no_limit = (at_zero & (at_one | (x == 0))) | (at_one & (x == 1))
    return Truth(value, undefined=no_limit & ~outside, signed_zero=False, bounds=_PROBABILITY)


def _exact_betainc(a: Any, b: Any, x: Any) -> Any:
    if _inside(a, b) and 0 < x < 1:
        return special_math.incomplete_beta(a, b, x)
    return _at_limit(_betainc, a, b, x)


def _in_float64(*values: float) -> Function:
    return lambda dtype: values if dtype.name == "float64" else None


def _order(order: int, **fields: Any) -> Variant:
    return Variant(f"order_{order}", {"order": order}, **{"dtypes": WIDE_FLOATS, **fields})


OPS = (
    _unary(
        "lgamma",
        torch="lgamma",
        truth=lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
        exact=lambda x: gmpy2.lgamma(x)[0],
        domain=POSITIVE,
        edges=_lgamma_edges,
    ),
    _unary(
        "digamma",
        torch="digamma",
        truth=_digamma,
        exact="digamma",
        domain=POSITIVE,
        edges=lambda dtype: (*_DIGAMMA_ROOTS, *_POLES, _REFLECTION, 1 / dtype.largest, -1 / dtype.largest),
    ),
    pointwise(
        "polygamma",
        lambda x, order: lax.polygamma(lax.full_like(x, order), x),
        category="unmapped",
        torch=lambda torch, x, order: torch.polygamma(order, x),
        truth=_polygamma,
        exact=_exact_polygamma,
        operands=_polygamma_operands,
        prepare=lambda x, order: (_shallow(x) if order > 1 else x,),
        shapes=_ONE_SHAPE,
        variants=(
            _order(2, dtypes=None),
            _order(1, quick=True),
            _order(0),
            _order(5),
            replace(_OTHER_SHAPES, params={"order": 1}),
        ),
        traps={"far_below_zero": _in_float64(0.25 - 2**48)},
    ),
    pointwise(
        "zeta",
        # The barrier keeps XLA from passing on the shifted operands in more bits than their dtype has.
        lambda s, q, shifted: lax.zeta(*_shift(s, q, shifted, lax.optimization_barrier)),
        category="special",
        torch=lambda torch, s, q, shifted: torch.special.zeta(*_shift(s, q, shifted)),
        truth=lambda s, q, shifted, case: _zeta(*_shift(s, q, shifted, case.dtype.round)),
        exact=_exact_shifted_zeta,
        operands=_zeta_operands,
        prepare=lambda s, q, shifted: (s, q if shifted else _shallow(q)),
        dtypes=SIGNED_FLOATS,
        shapes=replace(_ONE_SHAPE, grid=GRID_ARRAYS),
        variants=(
            Variant("shifted", {"shifted": True}),
            Variant("direct", {"shifted": False}, WIDE_FLOATS, quick=True),
            *(replace(one, params={"shifted": False}) for one in (_OTHER_SHAPES, *_BROADCASTS)),
        ),
        notes="the variant shifted is zeta(|x| + 2, |y| + 1)",
    ),
    _bessel(0),
    _bessel(1),
    _of_gamma_distribution(
        "igamma",
        "special",
        _LOOP_DTYPES,
        torch="special.gammainc",
        truth=partial(_tail, False),
        exact=partial(_exact_tail, False),
        # The other three share this loop, and each trap costs a timeout.
        traps={"huge_and_equal": _in_float64(2.0**80, 2.0**80)},
    ),
    _of_gamma_distribution(
        "igammac",
        "special",
        _LOOP_DTYPES,
        torch="special.gammaincc",
        truth=partial(_tail, True),
        exact=partial(_exact_tail, True),
    ),
    _of_gamma_distribution(
        "igamma_grad_a", "unmapped", WIDE_FLOATS, torch=None, truth=_tail_slope, exact=_exact_tail_slope
    ),
    _of_gamma_distribution(
        "random_gamma_grad",
        "unmapped",
        WIDE_FLOATS,
        torch="_standard_gamma_grad",
        truth=_sample_slope,
        exact=_exact_sample_slope,
    ),
    pointwise(
        "betainc",
        lax.betainc,
        category="special",
        torch=None,
        truth=_betainc,
        exact=_exact_betainc,
        operands=(Values(POSITIVE), Values(POSITIVE), Values(Domain(0.0, 1.0))),
        dtypes=_LOOP_DTYPES,
        shapes=_ONE_SHAPE,
        variants=(
            Variant(),
            _OTHER_SHAPES,
            Variant("scalar_parameters", dtypes=("float32",), shapes=Shapes(("scalar__scalar__67",))),
        ),
    ),
)
