"""A user's function as `jax.jit` sees it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from opdiff.model import jaxprs
from opdiff.model.source import ModelSource
from opdiff.runners.preview import as_on, evaluated, rewritten


@dataclass(frozen=True)
class Traced:
    staged: Any
    """What `jax.jit` has traced. It takes `arrays`."""
    arrays: list[Any]
    """The arrays and floats among the arguments. The other leaves are passed as they are."""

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
            return cls(jax.jit(of_arrays).trace(*arrays), arrays)

    @property
    def jaxpr(self) -> Any:
        return self.staged.jaxpr

    def operands(self) -> list[Any]:
        """The constants that it holds and then its arguments, as arrays."""
        jaxpr, constants = jaxprs.opened(self.jaxpr)
        given = zip((*constants, *self.arrays), (*jaxpr.constvars, *jaxpr.invars), strict=True)
        return [jaxprs.as_array(one, name.aval) for one, name in given]

    def run(self, chip: str | None = None) -> Any:
        """The result of a plain `jax.jit(fn)(*args)`, or of its preview for a chip."""
        if chip:
            outputs = evaluated(rewritten(self.jaxpr, as_on(chip)), self.arrays)
            return jax.tree.unflatten(jax.tree.structure(self.staged.out_info), outputs)
        return self.staged.lower().compile()(*self.arrays)
