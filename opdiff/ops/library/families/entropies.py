"""The entropies, logits and power transforms of jax.scipy.special."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from scipy import special

from opdiff.cases import POSITIVE, Array, Domain, Terms, Values
from opdiff.judge import Truth
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, elementwise, function
from opdiff.ops.record import Function, Op

_MODULE = "jax.scipy.special."
_ANY, _ABOVE_ZERO, _ABOVE_MINUS_ONE = Values(), Values(POSITIVE), Values(Domain(low=-1.0))


def _formula(name: str, torch: str | None, *operands: Values, **fields: Any) -> Op:
    return elementwise(_MODULE + name, torch, *operands, bound=Bound.BY_ELEMENT, **fields)


def _divergence(truth: Function, p: Array, q: Array) -> Truth:
    """The documented cases make an infinity of NaN, where SciPy keeps it, and give no limits."""
    return Truth(truth(p, q), undefined=~np.isfinite(p + q))


def _kl_div(p: Array, q: Array) -> Array:
    """SciPy's terms cancel where q is near p."""
    excess = (q - p) / p
    return np.where((p > 0) & (np.abs(excess) < 0.5), p * (excess - np.log1p(excess)), special.kl_div(p, q))


def _box_cox(name: str, source: Values) -> Op:
    """Its documentation leaves out the end of the domain, and limits."""

    def truth(x: Array, power: Array) -> Truth:
        is_open = (x == source.domain.low) | np.isinf(x) | ~np.isfinite(power)
        return Truth(getattr(special, name)(x, power), undefined=is_open)

    return _formula(name, None, source, _ANY, truth=truth)


def _no_twin(*_: Any) -> Any:
    raise NotImplementedError("PyTorch's function of this name is another one")


def _over_all(name: str, truth: Function) -> Op:
    """Unlike those of jax.nn, these take all axes together by default."""
    call = Call(torch=lambda f, x: f(x.flatten(), 0).reshape(x.shape))
    return function(_MODULE + name, f"special.{name}", call, truth=truth)


def _log_softmax(x: Array) -> Truth:
    """It is x minus a logarithm of a sum that is at least 1, so it rounds on the scale of 1."""
    shifted = x - x.max()
    value = shifted - np.log(np.exp(shifted).sum())
    return Truth(value, 1 + np.abs(np.nan_to_num(value, posinf=0, neginf=0)), x.size)


def _softmax(x: Array) -> Array:
    return np.asarray(np.exp(_log_softmax(x).value))


_OF_LOGARITHMS = Meaning(
    "JAX takes probabilities p and q, and adds q - p; PyTorch takes log(q) and then p, and adds nothing",
    "rel_entr(target, jnp.exp(input)), and then PyTorch's reduction",
    # These two are held to the size of their terms, since the default variant already tests accuracy.
    Call(
        torch=lambda f, x, y: f(x, y, reduction="none"),
        truth=lambda _, p, q: Truth(special.kl_div(p, q), q + p * (1 + np.abs(np.log([p, q])).sum(0))),
    ),
    Call(
        lambda _, x, y: jax.scipy.special.rel_entr(y, jnp.exp(x)),
        truth=lambda _, x, y: Truth(special.rel_entr(y, np.exp(x)), y * (1 + x + np.abs(np.log(y)))),
    ),
)
OPS = (
    elementwise(_MODULE + "logit", "special.logit", Values(Domain(0.0, 1.0), (0.5,))),
    _formula("entr", "special.entr", _ABOVE_ZERO),
    _formula("xlogy", "special.xlogy", _ANY, _ABOVE_ZERO),
    _formula("xlog1py", "special.xlog1py", _ANY, _ABOVE_MINUS_ONE),
    _formula("rel_entr", None, _ABOVE_ZERO, _ABOVE_ZERO, truth=partial(_divergence, special.rel_entr)),
    _formula(
        "kl_div",
        "nn.functional.kl_div",
        _ABOVE_ZERO,
        _ABOVE_ZERO,
        call=Call(torch=_no_twin),
        truth=partial(_divergence, _kl_div),
        meanings=[_OF_LOGARITHMS],
    ),
    _box_cox("boxcox", _ABOVE_ZERO),
    _box_cox("boxcox1p", _ABOVE_MINUS_ONE),
    _over_all("softmax", _softmax),
    _over_all("log_softmax", _log_softmax),
    # Without weights it is jax.nn.logsumexp.
    function(
        _MODULE + "logsumexp",
        None,
        lambda f, x, weights: f(x, -1, weights),
        operands=(Terms(), Terms(domain=POSITIVE)),
        shapes=("3x7",),
    ),
)
