"""The gamma, error, Bessel, integral and hypergeometric functions of jax.scipy.special."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import special

from opdiff.cases import POSITIVE, Array, Case, Domain, Operand, Values
from opdiff.judge import Truth
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, elementwise, function
from opdiff.ops.record import DEFAULT, Function, Op, Variant
from opdiff.ops.shapes import Shapes

_MODULE = "jax.scipy.special."
_FLOAT32 = ("float32",)
_ANY, _ABOVE_ZERO, _FRACTION = Values(), Values(POSITIVE), Values(Domain(0.0, 1.0), (0.5,))
_WITH_POLES = Values(edges=(-2.0, -3.0, 2.0))
_LEAST_ARGUMENT, _LARGEST_PARAMETER, _HIGH_VALUE = 2.0**-8, 16.0, 2.0**24
_BESSEL_REACH, _HANKEL_FROM = 15.0, 2.0**30
_ORDERS = {DEFAULT: 1, "order_0": 0, "order_5": 5}
_ROOT_WITHIN, _NEGLIGIBLE = 2.0**-28, 2.0**-200
"""Relative and absolute. Both are far below a step of float32."""


def _special(
    name: str,
    torch: str | None = None,
    *operands: Values,
    truth: Function | None = None,
    undefined: Function = lambda *_: False,
    **fields: Any,
) -> Op:
    """`undefined` takes the arguments of the function. None of these documents the sign of a zero."""
    values = truth or getattr(special, name)

    def unsigned(*arguments: Any) -> Truth:
        return Truth(values(*arguments), undefined=undefined(*arguments), signed_zero=False)

    return elementwise(_MODULE + name, torch, *operands, truth=unsigned, **fields)


def _formula(name: str, torch: str | None = None, *operands: Values, **fields: Any) -> Op:
    return _special(name, torch, *operands, bound=Bound.BY_ELEMENT, **fields)


def _also_complex(op: Op) -> Op:
    """Of moderate size: loggamma takes a step for each unit that the real part is below zero."""
    variant = Variant("complex", dtypes=("complex64",), quick=True, families=("uniform",))
    return replace(op, variants=(*op.variants, variant))


def _pair(name: str, edges: tuple[float, ...], undefined: Function) -> Op:
    """Its sine integral and its cosine integral, as a variant each."""

    def part(at: int) -> Call:
        return Call(
            lambda f, x: f(x)[at],
            truth=lambda f, x: Truth(f(x)[at], undefined=undefined(x, at), signed_zero=False),
        )

    return elementwise(_MODULE + name, None, Values(edges=edges), call=part(0), calls={"cosine": part(1)})


def _infinite(*operands: Array) -> Array:
    """With several operands, few documents say which limit is taken."""
    return np.asarray(np.isinf(np.broadcast_arrays(*operands)).any(0))


def _at_poles(*arguments: Array) -> Array:
    """Where a formula has the gamma function of these, and one of them has no value."""
    return np.asarray(np.any([np.isinf(x) | ((x <= 0) & (x == np.floor(x))) for x in arguments], 0))


def _is_a_far_step(x: Array) -> Array:
    """Far out, the differences that give a true slope would step over whole periods."""
    return np.asarray((np.abs(x) > 2.0**10) & (x != x.astype(np.float32)))


def _is_open_for_sici(x: Array, part: int) -> Array:
    """The documented cosine integral has log(x)."""
    return np.asarray(_is_a_far_step(x) | ((x < 0) & (part == 1)))


def _beta_poles(a: Array, b: Array) -> Array:
    return _at_poles(a, b, a + b)


def _betaln(a: Array, b: Array) -> Array:
    """SciPy overflows where a + b is near -170."""
    value = special.betaln(a, b)
    return np.where(
        np.isfinite(value), value, special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)
    )


def _beta(a: Array, b: Array) -> Array:
    return np.asarray(
        special.gammasgn(a) * special.gammasgn(b) * special.gammasgn(a + b) * np.exp(_betaln(a, b))
    )


def _owens_t(h: Array, a: Array) -> Array:
    """SciPy loses digits where a is tiny. The integral's series then needs two terms."""
    series = a / math.tau * np.exp(-h * h / 2) * (1 - a * a * (1 + h * h / 2) / 3)
    return np.where(np.abs(a) * (1 + np.abs(h)) < 2.0**-9, series, special.owens_t(h, a))


def _multigammaln(a: Array, d: int) -> Array:
    """SciPy raises if any element is NaN or at the pole."""
    return np.asarray(
        sum(special.gammaln(a - step / 2) for step in range(d)) + d * (d - 1) / 4 * math.log(math.pi)
    )


def _modified_bessel(order: int) -> Op:
    """SciPy makes NaN of an infinity, where the function is infinite too."""
    name = f"i{order}"
    return _special(
        name,
        f"special.{name}",
        Values(edges=(8.0, 88.7, 91.9)),
        truth=lambda x: np.where(np.isinf(x), x if order else np.inf, getattr(special, name)(x)),
    )


def _hankel(order: int, x: Array) -> Array:
    """J + iY for a large x, where SciPy loses the phase (DLMF 10.17.5)."""
    wave = np.exp(1j * x) * (1 - 1j) * (-1j) ** order * (1 + 1j * (4 * order**2 - 1) / (8 * x))
    return np.where(np.isinf(x), 0, wave / np.sqrt(math.pi * x))


def _jn(order: int, x: Array) -> Array:
    far = np.sign(x) ** order * _hankel(order, np.abs(x)).real
    return np.where(np.abs(x) > _HANKEL_FROM, far, special.jv(order, x))


def _yn(order: int, x: Array) -> Array:
    return np.where(x.real > _HANKEL_FROM, _hankel(order, x).imag, special.yv(order, x))


def _iv(order: int, x: Array) -> Array:
    """SciPy makes NaN of an infinity, where the function is infinite too."""
    return np.where(np.isinf(x), np.sign(x) ** order * np.inf, special.iv(order, x))


def _bessel(name: str, torch: str, source: Values, truth: Function, **fields: Any) -> Op:
    """PyTorch has a function for order 0 and one for order 1, whose names start with `torch`."""

    def twin(module: Any, x: Any, call: str = DEFAULT) -> Any:
        if _ORDERS[call] > 1:
            raise NotImplementedError("PyTorch has no higher order")
        # Its result is cut off from the graph, which would pass for a slope of 0.
        if x.requires_grad or module.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError("PyTorch has no derivative of it")
        return getattr(module.special, f"{torch}{_ORDERS[call]}")(x)

    calls = {key: lambda f, x, order=order: f(order, x) for key, order in _ORDERS.items()}
    same = [f"torch.special.{torch}{order}" for order in (0, 1)]
    op = _special(name, None, source, truth=truth, calls=calls, same=same, **fields)
    return _also_complex(replace(op, torch=twin))


def _quantile(name: str, ends: tuple[float, float], *operands: Values, **fields: Any) -> Op:
    """`ends` are its values at 0 and 1. SciPy's search can go astray, so only a root counts as a truth."""
    inverse, forward = getattr(special, name), getattr(special, name.removesuffix("inv"))

    def truth(*arguments: Array) -> Truth:
        *given, y = np.broadcast_arrays(*arguments)
        inside = (np.array(given) >= 0).all(0) & (y >= 0) & (y <= 1)
        x = np.select([~inside, y == 0, y == 1], [np.nan, *ends], inverse(*given, y))
        beside = (np.clip(x * (1 + way * _ROOT_WITHIN) + way * _NEGLIGIBLE, 0, max(ends)) for way in (-1, 1))
        below, above = (np.sign(forward(*given, one) - y) for one in beside)
        is_root = (below * above <= 0) & ~_infinite(*given) & np.all(given, 0)
        # SciPy stops at the least normal float64 where the root is smaller still.
        return Truth(np.where(x <= 2.0**-1022, 0, x), undefined=inside & ~is_root, signed_zero=False)

    return elementwise(_MODULE + name, None, *operands, truth=truth, bound=Bound.BY_ELEMENT, **fields)


def _beta_quantile() -> Op:
    """JAX has no derivative along the parameters, so a variant keeps them fixed."""
    fixed = {"fixed_parameters": lambda f, y: f(2.5, 0.75, y)}

    def operands(case: Case, call: str = DEFAULT) -> list[Operand]:
        sources = (_FRACTION,) if call in fixed else (_ABOVE_ZERO, _ABOVE_ZERO, _FRACTION)
        return [Operand(case.dims[0], case.dtype, one) for one in sources]

    return replace(_quantile("betaincinv", (0.0, 1.0), calls=fixed), operands=operands)


def _away_from_zero(x: Array, **_: Any) -> tuple[Array]:
    """JAX runs a continued fraction for every argument, which near zero takes millions of steps."""
    return (np.where((x != 0) & (np.abs(x) < _LEAST_ARGUMENT), np.copysign(_LEAST_ARGUMENT, x), x),)


def _exponential_integral(name: str, source: Values, **fields: Any) -> Op:
    op = _special(name, None, source, prepare=_away_from_zero, dtypes=_FLOAT32, **fields)
    return replace(op, shapes=Shapes(("67",)))


def _moderate(*operands: Array) -> tuple[Array, ...]:
    """JAX documents positive operands only. Its hyp2f1 takes a step for each unit of a parameter."""
    return tuple(np.fmod(np.abs(one), _LARGEST_PARAMETER) for one in operands)


def _hypergeometric(name: str, parameters: int, argument: Values, least: float = 0.0) -> Op:
    """JAX documents that high values may be wrong. The series need not converge at the domain's end."""

    def truth(*operands: Array) -> Truth:
        *given, x = operands
        inside = (np.array(given) > least).all(0) & (x > 0) & (x < argument.domain.high)
        value = getattr(special, name)(*(np.where(inside, one, 0.5) for one in operands))
        return Truth(value, undefined=~inside | (value > _HIGH_VALUE))

    operands = (*[Values(Domain(0.0, _LARGEST_PARAMETER))] * parameters, argument)
    op = elementwise(
        _MODULE + name,
        None,
        *operands,
        truth=truth,
        bound=Bound.BY_ELEMENT,
        prepare=_moderate,
        dtypes=_FLOAT32,
    )
    return replace(op, shapes=Shapes(("67",)))


def _harmonic(degree: int, order: int, part: str) -> Call:
    def ours(f: Function, theta: Any, phi: Any) -> Any:
        n, m = jnp.full(theta.shape, degree), jnp.full(theta.shape, order)
        return getattr(f(n, m, theta, phi, n_max=degree), part)

    def truth(f: Function, theta: Array, phi: Array) -> Truth:
        inside = (theta >= 0) & (theta <= math.pi) & (phi >= 0) & (phi <= math.tau)
        return Truth(getattr(f(degree, order, theta, phi), part), undefined=~inside)

    return Call(ours, truth=truth)


OPS = (
    _also_complex(_special("gamma", None, _WITH_POLES)),
    # It is documented for real x > 0, and SciPy and JAX differ at the pole.
    _also_complex(_special("loggamma", None, Values(POSITIVE, (2.0,)), undefined=lambda x: x == 0)),
    _special("gammasgn", None, _WITH_POLES, bound=Bound.EXACT),
    _formula("factorial", None, _ABOVE_ZERO, truth=lambda n: np.where(n < 0, 0, special.gamma(n + 1))),
    # It jumps at k = 0, to which a subnormal k is flushed.
    _formula(
        "comb",
        None,
        _ABOVE_ZERO,
        _ABOVE_ZERO,
        undefined=lambda n, k: ~np.isfinite(n + k) | ((k < 0) & (k > -(2.0**-126))),
    ),
    _formula("beta", None, _ABOVE_ZERO, _ABOVE_ZERO, truth=_beta, undefined=_beta_poles),
    _formula("betaln", None, _ABOVE_ZERO, _ABOVE_ZERO, truth=_betaln, undefined=_beta_poles),
    _formula("poch", None, _ABOVE_ZERO, _ANY, undefined=lambda z, m: _at_poles(z, z + m) | np.isnan(z)),
    _formula(
        "multigammaln",
        "special.multigammaln",
        Values(Domain(low=1.0)),
        call=lambda f, a: f(a, 3),
        truth=_multigammaln,
        # Below 1 it is not defined.
        prepare=lambda a: (np.where(a < 1, 2 - a, a),),
    ),
    # Its derivative is a series of its own. The op `zeta` tests the values, outside the domain too.
    _formula(
        "zeta", "special.zeta", Values(Domain(low=1.0)), _ABOVE_ZERO, dtypes=_FLOAT32, families=("uniform",)
    ),
    function(_MODULE + "bernoulli", None, lambda f: f(30), operands=(), dtypes=_FLOAT32, terms=30),
    _special("erfcx", "special.erfcx", Values(edges=(9.42, -9.38))),
    _special("dawsn", None, Values(edges=(3.25, 6.25))),
    _formula("wofz", dtypes=("complex64",), families=("uniform",)),
    _special("ndtr", "special.ndtr", dtypes=_FLOAT32),
    _special("log_ndtr", "special.log_ndtr", Values(edges=(-10.0, 5.0)), dtypes=_FLOAT32),
    _special("ndtri", "special.ndtri", _FRACTION, dtypes=_FLOAT32),
    _special("ndtri_exp", None, Values(Domain(high=0.0), (-math.log(2), -2.0))),
    _special("erfcinv", None, Values(Domain(0.0, 2.0), (2.0,))),
    _quantile("gammaincinv", (0.0, np.inf), _ABOVE_ZERO, _FRACTION),
    _quantile("gammainccinv", (np.inf, 0.0), _ABOVE_ZERO, _FRACTION),
    _beta_quantile(),
    # SciPy's cancels at the multiples of 2 pi.
    _special(
        "cosm1",
        None,
        Values(edges=(math.pi, math.tau)),
        truth=lambda x: -2 * np.sin(x / 2) ** 2,
        undefined=_is_a_far_step,
    ),
    _formula("owens_t", None, _ANY, _ANY, truth=_owens_t, undefined=_infinite),
    _modified_bessel(0),
    _modified_bessel(1),
    _bessel("jn", "bessel_j", _ANY, _jn, undefined=lambda _, x: _is_a_far_step(x.real)),
    _bessel("yn", "bessel_y", _ABOVE_ZERO, _yn, undefined=lambda _, x: _is_a_far_step(x.real)),
    _bessel("iv", "modified_bessel_i", Values(edges=(88.7, 91.9)), _iv),
    _bessel("kn", "modified_bessel_k", Values(POSITIVE, (2.0,)), special.kv),
    # Further out, its documentation asks for more than the default number of iterations.
    _formula(
        "bessel_jn",
        None,
        Values(Domain(-_BESSEL_REACH, _BESSEL_REACH)),
        call=Call(lambda f, z: f(z, v=2)[2], truth=lambda f, z: f(2, z)),
        truth=special.jv,
        undefined=lambda _, z: np.abs(z) > _BESSEL_REACH,
        dtypes=_FLOAT32,
    ),
    elementwise(
        _MODULE + "sph_harm_y",
        None,
        Values(Domain(0.0, math.pi), (math.pi,)),
        Values(Domain(0.0, math.tau)),
        call=_harmonic(3, -1, "imag"),
        bound=Bound.BY_ELEMENT,
        dtypes=_FLOAT32,
    ),
    _exponential_integral("exp1", _ABOVE_ZERO),
    _exponential_integral("expi", Values(edges=(0.37250741, 2.0, 88.7))),
    _exponential_integral("expn", _ABOVE_ZERO, call=lambda f, x: f(3, x)),
    _pair("sici", (4.0, 8.0), _is_open_for_sici),
    # Its accuracy is only promised up to 10.
    _pair("fresnel", (1.6,), lambda x, _: np.isfinite(x) & (np.abs(x) > 10)),
    _special("spence", None, Values(POSITIVE, (0.5, 1.5, 2.0)), undefined=np.isposinf, dtypes=_FLOAT32),
    _hypergeometric("hyp1f1", 2, Values(Domain(0.0, _LARGEST_PARAMETER))),
    # SciPy takes a tiny parameter for zero, so there is no truth there.
    _hypergeometric("hyp2f1", 3, _FRACTION, least=2.0**-20),
)

SAME_AS = {
    _MODULE + name: op
    for name, op in {
        "betainc": "betainc",
        "digamma": "digamma",
        "erf": "erf",
        "erfc": "erfc",
        "erfinv": "erf_inv",
        "expit": "logistic",
        "gammainc": "igamma",
        "gammaincc": "igammac",
        "gammaln": "lgamma",
        "i0e": "bessel_i0e",
        "i1e": "bessel_i1e",
        "polygamma": "polygamma",
    }.items()
}
