"""A program that reads and writes mutable references as one that passes ordinary arrays along."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.retrace import Ref, Retrace, traced


def without_references(program: Any) -> Any:
    """The program without the references that it makes, if it does. It takes its constants as arguments."""
    if not any(one.primitive.name == "new_ref" for one in jaxprs.nested(program)):
        return None
    jaxpr = jaxprs.opened(program).jaxpr
    names = [*jaxpr.constvars, *jaxpr.invars]
    if not all(jaxprs.is_storable(one.aval) for one in (*names, *jaxpr.outvars)):
        return None
    try:
        return traced(
            lambda *operands: WithoutReferences().run(*jaxprs.with_constants(program, operands)), names
        )
    except NotImplementedError:  # The ops on its references are then reported as unchecked.
        return None


class WithoutReferences(Retrace):
    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in ("new_ref", "freeze"):
            return [Ref(operands[0]) if name == "new_ref" else operands[0].content]
        if name not in ("get", "swap", "addupdate"):
            return super().equation(equation, operands)
        ref, indices = operands[0], operands[1 if name == "get" else 2 :]
        places = _places(ref.content.shape, jax.tree.unflatten(equation.params["tree"], indices))
        old = ref.content if places is None else jnp.ravel(ref.content)[places]
        if name != "get":
            new = operands[1] if name == "swap" else old + operands[1]
            whole = new if places is None else jnp.ravel(ref.content).at[places].set(new)
            ref.content = jnp.reshape(whole, ref.content.shape)
        return [] if name == "addupdate" else [old]


def _places(shape: tuple[int, ...], indexers: Sequence[Any]) -> Any:
    """The flat positions that a reference's indices pick, or None for all of it as it is."""
    every = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    places: Any = every
    for indexer in indexers:
        if not hasattr(indexer, "indices"):
            raise NotImplementedError("it views a reference as another type")
        is_static = isinstance(places, np.ndarray) and not any(
            isinstance(one, jax.Array) for one in jax.tree.leaves(indexer)
        )
        places = places if is_static else jnp.asarray(places)
        for axis, index in enumerate(indexer.indices):
            if hasattr(index, "stride"):
                places = places.take(index.start + index.stride * np.arange(index.size, dtype=np.int32), axis)
        places = places[tuple(slice(None) if hasattr(one, "stride") else one for one in indexer.indices)]
    return None if isinstance(places, np.ndarray) and np.array_equal(places, every) else places
