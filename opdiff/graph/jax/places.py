"""Where an equation comes from: the user's line, the library's function that it called, and its scope."""

import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise, takewhile
from typing import Any

import jax
import jax.scipy.special

from opdiff.graph import Place, users_frame
from opdiff.graph.jax import eager, jaxprs
from opdiff.graph.source import ModelSource
from opdiff.loading import is_numerical_library

_FOLDER = os.path.dirname(jax.__file__) + os.sep
_NUMERICS = tuple(os.path.join(_FOLDER, "_src", one, "") for one in ("lax", "numpy", "nn", "scipy", "ops"))
_COMMON = (
    "jax.nn",
    "jax.image",
    "jax.numpy",
    "jax.numpy.linalg",
    "jax.scipy.special",
    "jax.random",
    "jax.lax",
)
_PUBLIC = (
    *("flax.nnx", "flax.linen", "optax", "optax.losses", "optax.tree", "equinox.nn"),
    *(
        "jax.scipy.special",
        "jax.scipy.linalg",
        "jax.scipy.signal",
        "jax.scipy.sparse.linalg",
        "jax.experimental.ode",
        "jax.numpy.fft",
        *_COMMON,
    ),
)
_DISTRIBUTIONS = "jax.scipy.stats."
# These only pass a call on.
_CONTAINERS: tuple[str, ...] = (
    "Module",
    "Sequential",
    "Optimizer",
    "ufunc",
    "astype",
    "chain",
    "named_chain",
    "partition",
    "masked",
)
_CONTAINERS += ("with_extra_args_support", "inject_hyperparams", "apply_if_finite", "apply", "init")
_CONTAINERS += ("jit", "vmap", "scan", "remat", "checkpoint", "grad", "value_and_grad")
_CONTAINERS += ("while_loop", "fori_loop", "cond", "switch", "custom_linear_solve", "custom_root")


def place_of(equation: Any, outer: Place, source: ModelSource) -> Place:
    """The place of an equation that lies within the one at `outer`."""
    frames, names = _frames(equation), equation.source_info.name_stack.stack
    own = source.stack((one.file_name, one.line_num, one.function_name) for one in frames)
    if not (own or outer.stack) and equation.primitive.name in ("pallas_call", "shard_map"):
        body = jaxprs.opened(equation.params["jaxpr"]).jaxpr.debug_info  # No line of the user's calls it.
        own = source.stack(
            [(body.func_filename, body.func_lineno, body.func_name)] if body.func_filename else []
        )
    stack = (*own, *(one for one in outer.stack if one not in own))
    # A function of the user's that a library calls, such as the body of a scan, starts anew.
    function = outer.function if users_frame(stack) == users_frame(outer.stack) else ""
    call = outer.call if stack == outer.stack else ""
    in_library = takewhile(lambda frame: _is_library(frame.file_name), frames)
    in_jax = takewhile(lambda frame: frame.file_name.startswith(_FOLDER), frames)
    scopes = [one.name for one in names if type(one).__name__ == "Scope"]
    return Place(
        stack,
        function or _outermost(equation, list(in_library), _PUBLIC),
        call or _outermost(equation, list(in_jax), _COMMON),
        "/".join(filter(None, [outer.module, *scopes])),
        outer.is_backward or any(one.name == "transpose" and one.name not in scopes for one in names),
    )


def is_jax_s_own_stop(equation: Any) -> bool:
    """Whether a function of JAX's made this `stop_gradient`. Such a one leaves its derivative true."""
    callers = (
        outer for inner, outer in pairwise(_frames(equation)) if inner.function_name == "stop_gradient"
    )
    return any(one.file_name.startswith(_NUMERICS) for one in callers)


def _frames(equation: Any) -> list[Any]:
    """Its frames, innermost first. In an eager run, the tape lies between JAX's own frames."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return [one for one in frames if one.file_name != eager.__file__]


@cache
def _is_library(file: str) -> bool:
    return is_numerical_library(file) or file.startswith((_FOLDER, os.path.dirname(inspect.__file__), "<"))


def _outermost(equation: Any, frames: Sequence[Any], modules: tuple[str, ...]) -> str:
    called = [(frame.function_name.partition(".")[0], frame.file_name) for frame in reversed(frames)]
    # A jitted function has no frame of its own at its call.
    called.append((str(equation.params.get("name", "")).lstrip("_"), _file_of(equation)))
    return next(filter(None, (_public_name(name, file, modules) for name, file in called)), "")


def _file_of(equation: Any) -> str:
    if (inner := jaxprs.called(equation)) is None:
        return ""
    return str(jaxprs.opened(inner)[0].debug_info.func_filename or "")


@cache
def _public_name(name: str, file: str, modules: tuple[str, ...]) -> str:
    is_skipped = name.startswith("_") or name == "ufunc" or (name in _CONTAINERS and modules == _PUBLIC)
    for module in () if is_skipped else _loaded(modules):
        # The file tells apart functions of one name, and those that Flax only takes over from JAX.
        is_its_own = f"{os.sep}{module.__name__.partition('.')[0]}{os.sep}" in file
        if is_its_own and name in vars(module) and _defined_in(vars(module)[name]) == file:
            return f"{module.__name__}.{name}"
    return ""


def _loaded(modules: tuple[str, ...]) -> Iterator[Any]:
    distributions = [name for name in sys.modules if name.startswith(_DISTRIBUTIONS) and modules == _PUBLIC]
    return (sys.modules[name] for name in (*modules, *distributions) if name in sys.modules)


def _defined_in(thing: Any) -> str:
    if inspect.isclass(thing):
        thing = thing.__call__
    return str(getattr(getattr(inspect.unwrap(thing), "__code__", None), "co_filename", ""))
