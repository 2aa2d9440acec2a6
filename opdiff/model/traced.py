"""A user's function as `jax.jit` sees it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from opdiff.model import jaxprs
from opdiff.model.source import ModelSource, named_values
from opdiff.runners.jit_cache import uncached
from opdiff.runners.preview import as_on, evaluated, rewritten

_MOST_CONSTANT_BYTES = 1 << 23


@dataclass(frozen=True)
class Traced:
    staged: Any
    """What `jax.jit` has traced. It takes `arrays`."""
    arrays: list[Any]
    """The arrays and floats among the arguments. The other leaves are passed as they are."""
    places: list[int]
    """Of those, among all of the leaves."""
    names: list[str]
    """The path of each operand."""

    @classmethod
    def of(cls, source: ModelSource, function: Any, arguments: tuple[Any, ...]) -> "Traced":
        leaves, structure = jax.tree.flatten(arguments)
        places = [
            at
            for at, leaf in enumerate(leaves)
            if isinstance(leaf, jax.Array | np.ndarray | np.generic | float)
        ]

        def of_arrays(*arrays: Any) -> Any:
            given = dict(zip(places, arrays, strict=True))
            return function(
                *jax.tree.unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
            )

        arrays = [leaves[at] for at in places]
        with source.blamed("cannot be traced"):
            staged = jax.jit(of_arrays).trace(*arrays)
        named = list(named_values(function, arguments))
        paths = [path for name, value in named[: len(arguments)] for path, _ in _leaves_by_path(name, value)]
        held = {id(leaf): path for name, value in named for path, leaf in _leaves_by_path(name, value)}
        constants = [
            held.get(id(getattr(one, "val", one)), "a constant") for one in jaxprs.opened(staged.jaxpr)[1]
        ]
        return cls(staged, arrays, places, [*constants, *(paths[at] for at in places)])

    @property
    def output_names(self) -> list[str]:
        return [path for path, _ in _leaves_by_path("output", self.staged.out_info)]

    @property
    def jaxpr(self) -> Any:
        return self.staged.jaxpr

    def operands(self) -> list[Any]:
        """The constants that it holds and then its arguments, as arrays."""
        jaxpr, constants = jaxprs.opened(self.jaxpr)
        given = zip((*constants, *self.arrays), (*jaxpr.constvars, *jaxpr.invars), strict=True)
        return [jaxprs.as_array(one, name.aval) for one, name in given]

    def on_operands(self, *operands: Any) -> list[Any]:
        """The outputs as a function of the constants too. It can be traced."""
        program, arguments = jaxprs.with_constants(self.jaxpr, operands)
        return list(jax.core.eval_jaxpr(*program, *arguments))

    def run(self, chip: str | None = None) -> Any:
        """The result of a plain `jax.jit(fn)(*args)`, or of its preview for a chip."""
        if chip:
            outputs = evaluated(rewritten(self.jaxpr, as_on(chip)), self.arrays)
            return jax.tree.unflatten(jax.tree.structure(self.staged.out_info), outputs)
        return self.compiled()(*self.arrays)

    def compiled(self) -> Any:
        with uncached() if self.holds_weights else nullcontext():
            return self.staged.lower().compile()

    @property
    def holds_weights(self) -> bool:
        """As constants, of which the compiler makes copies."""
        return sum(getattr(one, "nbytes", 0) for one in jaxprs.opened(self.jaxpr)[1]) > _MOST_CONSTANT_BYTES


def _leaves_by_path(name: str, tree: Any) -> list[tuple[str, Any]]:
    """With paths such as `params.blocks[0].kernel`."""
    try:
        return [(_path(name, keys), leaf) for keys, leaf in jax.tree.flatten_with_path(tree)[0]]
    except (TypeError, ValueError):  # A global of the function's need not be a pytree.
        return []


def _path(name: str, keys: Sequence[Any]) -> str:
    parts = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    # Flax NNX wraps each array in a variable.
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value") and parts[1:]:
        parts.pop()
    return (name + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in parts)).lstrip(".")
