"""Convolutions, differences, interpolation and polynomials of jax.numpy."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from opdiff.cases import Array, Terms
from opdiff.cases.matrices import Plain
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.families.moves import no_twin
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

_PRODUCTS, _SUMS, _PLAIN = (Terms(2), Terms(2)), (Terms(), Terms()), (Plain(), Plain())
_FLOAT32 = ("float32",)


def _conv1d(f: Function, x: Any, kernel: Any, padding: int = 0) -> Any:
    return f(x[None], kernel[None, None], padding=padding)[0]


def _sliding(name: str, torch: str | None, twin: Function, **fields: Any) -> Op:
    # An even kernel shows which way `same` is centred.
    calls = {"same": Call(lambda f, x, kernel: f(x, kernel, "same"), no_twin)}
    return function(
        name, torch, Call(torch=twin), operands=_PRODUCTS, shapes=("13__4",), calls=calls, **fields
    )


def _rising_knots(x: Array, knots: Array, values: Array, **_: Any) -> tuple[Array, ...]:
    return x, np.sort(knots), values


def _interp(x: Array, knots: Array, values: Array) -> Truth:
    """Errors are relative to the two neighbours. On a repeated knot, either of its values is right."""
    above = np.clip(np.searchsorted(knots, x, "right"), 1, len(knots) - 1)
    scale = magnitudes(values[above - 1]) + magnitudes(values[above])
    on_repeated = (x[:, None] == knots).sum(-1) > 1
    return Truth(np.interp(x, knots, values), scale, undefined=on_repeated, rule=Rule.COMPOSITE)


def _unwrap(x: Array) -> Truth:
    """A step within float32's rounding of half a turn may go either way, and moves all that follows."""
    steps = np.diff(x, prepend=x[..., :1])
    is_tie = np.abs(steps % (2 * np.pi) - np.pi) <= 2.0**-21 * (np.abs(steps) + np.pi)
    undefined = np.logical_or.accumulate(is_tie | np.isinf(x), -1)
    scale = magnitudes(x) + magnitudes(steps).cumsum(-1)
    return Truth(np.unwrap(x), scale, x.shape[-1], undefined, rule=Rule.COMPOSITE)


def _torch_vander(f: Function, x: Any) -> Any:
    if x.requires_grad:
        raise NotImplementedError("torch.vander works in place, so its backward pass raises")
    return f(x, 5)


def _poly(zeros: Array) -> Truth:
    """A polynomial has no infinite or NaN root."""
    scale = magnitudes(np.poly(-np.abs(zeros)))
    return Truth(np.poly(zeros), scale, len(zeros), ~np.isfinite(zeros).all(), rule=Rule.COMPOSITE)


def _polydiv(u: Array, v: Array) -> tuple[Array, Array]:
    """NumPy drops the small leading terms of a remainder."""
    quotient = np.polydiv(u, v)[0]
    return quotient, u - np.convolve(quotient, v)


def _division(f: Function, u: Any, v: Any) -> tuple[Any, Any]:
    """Without the remainder's leading terms, which are zero but for roundings."""
    quotient, remainder = f(u, v)
    return quotient, remainder[1 - v.shape[0] :]


def _sorted_parts(xp: Any, f: Function, p: Any, **options: bool) -> Any:
    """Roots come in any order."""
    roots = f(p, **options)
    return xp.stack([xp.sort(roots.real), xp.sort(roots.imag)])


_FLIPPED = Meaning(
    "JAX reverses the kernel, and PyTorch's conv1d does not",
    "jnp.correlate",
    Call(lambda f, x, kernel: f(x, kernel, "valid"), _conv1d),
    Call(lambda _, x, kernel: jnp.correlate(x, kernel), truth=lambda _, x, kernel: np.correlate(x, kernel)),
)

OPS = (
    _sliding(
        "jnp.convolve",
        "nn.functional.conv1d",
        lambda f, x, kernel: _conv1d(f, x, kernel.flip(0), 3),
        meanings=[_FLIPPED],
    ),
    _sliding("jnp.correlate", "nn.functional.conv1d", _conv1d),
    function("jnp.diff", "diff", shapes=("3x7",), calls={"third": lambda f, x: f(x, 3)}),
    function("jnp.ediff1d", None, shapes=("3x7",)),
    function("jnp.gradient", "gradient", shapes=("4x5",)),
    function(
        "jnp.trapezoid",
        "trapezoid",
        operands=_PRODUCTS,
        shapes=("2x7",),
        calls={"even": lambda f, y, _: f(y, dx=0.25)},
    ),
    function(
        "jnp.interp",
        None,
        truth=_interp,
        operands=(Terms(2),) * 3,
        shapes=("12__6__6",),
        prepare=_rising_knots,
    ),
    function("jnp.unwrap", None, truth=_unwrap, shapes=("3x7",), dtypes=_FLOAT32),
    function(
        "jnp.vander", "vander", Call(lambda f, x: f(x, 5), _torch_vander), operands=(Terms(4),), shapes=("9",)
    ),
    function("jnp.polyval", None, operands=(Terms(6), Terms(6)), shapes=("6__12",)),
    function("jnp.polyadd", None, operands=_SUMS, shapes=("5__8",)),
    function("jnp.polysub", None, operands=_SUMS, shapes=("5__8",)),
    # NumPy's polymul drops leading zeros, and JAX documents that it keeps them.
    function("jnp.polymul", None, truth=np.convolve, operands=_PRODUCTS, shapes=("8__5",)),
    function("jnp.polydiv", None, _division, truth=_polydiv, operands=_PLAIN, shapes=("6__3",)),
    function("jnp.polyder", None, lambda f, p: f(p, 2), operands=(Terms(2),), shapes=("9",)),
    function("jnp.polyint", None, lambda f, p: f(p, 2), shapes=("9",)),
    function("jnp.poly", None, truth=_poly, operands=(Terms(8),), shapes=("8",)),
    function(
        "jnp.polyfit",
        None,
        lambda f, x, y: f(x, y, 2),
        operands=_PLAIN,
        shapes=("12",),
        dtypes=_FLOAT32,
        bound=Bound.BY_NORM,
    ),
    function(
        "jnp.roots",
        None,
        Call(partial(_sorted_parts, jnp, strip_zeros=False), truth=partial(_sorted_parts, np)),
        operands=(Plain(),),
        shapes=("8",),
        dtypes=_FLOAT32,
        bound=Bound.BY_NORM,
    ),
)
