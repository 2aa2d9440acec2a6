"""The public function of JAX that an equation comes from."""

import inspect
import os
from itertools import takewhile
from typing import Any

import jax
import jax.scipy.special

_FOLDER = os.path.dirname(jax.__file__) + os.sep
_MODULES = (jax.nn, jax.image, jax.numpy, jax.numpy.linalg, jax.scipy.special, jax.random, jax.lax)


def library_function(equation: Any) -> str:
    """Such as `jax.nn.gelu`. Empty for an operator, and for what JAX has inlined without a name."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    inside = takewhile(lambda frame: frame.file_name.startswith(_FOLDER), frames)
    called = [(frame.function_name, frame.file_name) for frame in inside][::-1]
    called.append((str(equation.params.get("name", "")).lstrip("_"), ""))
    for name, file in called:
        for module in (one for one in _MODULES if name in vars(one) and not name.startswith("_")):
            # Several modules have a function of one name, and the frame's file tells them apart.
            code = getattr(inspect.unwrap(vars(module)[name]), "__code__", None)
            if code and file in ("", code.co_filename):
                return f"{module.__name__}.{name}"
    return ""
