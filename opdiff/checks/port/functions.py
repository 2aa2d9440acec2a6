"""Functions that porters take for one another, by the call that computes each."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from scipy import special

from opdiff.cases import Array, Dims
from opdiff.ops.catalogue import BUILT_IN

TANH_GELU, EXACT_GELU = "jax.nn.gelu(approximate=True)", "jax.nn.gelu(approximate=False)"
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    TANH_GELU: lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    EXACT_GELU: lambda x: x * special.ndtr(x),
    "x * jax.nn.sigmoid(1.702 * x)": lambda x: x * special.expit(1.702 * x),
    "jax.nn.silu": lambda x: x * special.expit(x),
    "jax.nn.relu": lambda x: np.maximum(x, 0),
    "jax.nn.relu6": lambda x: np.clip(x, 0, 6),
    "jax.nn.leaky_relu": lambda x: np.where(x < 0, x / 100, x),
    "jax.nn.elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "jax.nn.sigmoid": special.expit,
    "jax.nn.softplus": lambda x: np.logaddexp(x, 0),
    "jax.nn.mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "jax.nn.hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "jax.nn.hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "jnp.tanh": np.tanh,
}
_IN_TORCH = {
    TANH_GELU: "F.gelu(approximate='tanh')",
    EXACT_GELU: "F.gelu(approximate='none')",
    "x * jax.nn.sigmoid(1.702 * x)": "x * torch.sigmoid(1.702 * x)",
    "jax.nn.hard_swish": "F.hardswish",
    "jax.nn.hard_sigmoid": "F.hardsigmoid",
    "jnp.tanh": "torch.tanh",
}

DEFAULT_CALLS = {
    "jax.nn.gelu": TANH_GELU,
    "jax.image.resize": "jax.image.resize(method='linear', antialias=True)",
}


def worded_for(framework: str, call: str) -> str:
    """One of the calls above as that framework's users write it."""
    return (
        call
        if framework == "jax"
        else _IN_TORCH.get(call, call.replace("jax.nn.", "F.").replace("axis=", "dim="))
    )


def meaning_of(call: str, remedy: str) -> dict[str, str] | None:
    """What the library's record of a function says of it, if `remedy` has the argument that it advises."""
    op = BUILT_IN.get(call.replace("jax.numpy.", "jnp."))
    differences = (one.difference for one in op.variants if one.difference) if op else ()
    name = call.rpartition(".")[2]
    return next(({"name": name, **vars(one)} for one in differences if one.cure in remedy), None)


def functions_of(x: Array, shape: Dims, call: str) -> Iterator[tuple[str, Array]]:
    """Each with its result on `x`, if that has this shape. `call` is the port's library function."""
    if call == "jax.image.resize" and x.ndim == len(shape):
        for method in ("linear", "cubic", "nearest"):
            for antialias in (True, False):
                with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
                    resized = np.asarray(jax.image.resize(x, shape, method, antialias))
                yield f"jax.image.resize(method={method!r}, antialias={antialias})", resized
    if x.shape == shape:
        yield from ((name, function(x)) for name, function in ACTIVATIONS.items())
        for axis in range(-x.ndim, 0):
            yield f"jax.nn.softmax(axis={axis})", special.softmax(x, axis)
            yield f"jax.nn.log_softmax(axis={axis})", special.log_softmax(x, axis)
