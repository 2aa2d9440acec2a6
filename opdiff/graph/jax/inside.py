"""The ordinary program that an equation stands for."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax

from opdiff.graph.jax.pallas import on_arrays
from opdiff.graph.jax.retrace import traced
from opdiff.graph.jax.sharded import on_one_device

FORMS: dict[str, Callable[..., list[Any]]] = {"shard_map": on_one_device, "pallas_call": on_arrays}


def program_inside(equation: Any) -> Any:
    """The body of a `shard_map` or a Pallas kernel. It is None if that cannot be followed."""
    return _program(equation) if equation.primitive.name in FORMS else None


@lru_cache(maxsize=64)
def _program(equation: Any) -> Any:
    has_64_bits = any(one.aval.dtype.name.endswith(("64", "128")) for one in equation.invars)
    try:
        with jax.enable_x64(has_64_bits):
            return traced(partial(FORMS[equation.primitive.name], equation), equation.invars)
    except Exception:  # Retracing binds primitives outside of the kernel or the mesh that they need.
        return None
