"""A call's example arguments, split into the float arrays that vary and the rest."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from opdiff.cases.dtypes import DTYPES, WIDE_FLOATS, Array, DType, dtype_of, dtype_pattern, widen
from opdiff.names import suggestion


def pytorch() -> Any:
    """The module that calls PyTorch's functions, or None if the user has not loaded PyTorch."""
    if sys.modules.get("torch") is None:
        return None
    from opdiff.graph.torch import kernel

    return kernel


class Arguments:
    """`names`, `examples` (in float64), `dtypes` and `places` have one entry for each float array.

    `given` has the leaves of `tree` as the user passed them. The `weights` of a module vary as arguments do.
    """

    def __init__(self, args: tuple[Any, ...], weights: Mapping[str, Any]) -> None:
        self.given, self.tree = jax.tree.flatten((args, weights))
        self._leaves = list(map(torch.as_array, self.given)) if (torch := pytorch()) else self.given
        self.places = [at for at, leaf in enumerate(self._leaves) if _varies(leaf)]
        if not self.places:
            raise ValueError(
                "no argument is a float array, so there is nothing to vary. "
                f"Pass an example array of one of {', '.join(WIDE_FLOATS)}."
            )
        names = [f"args{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(args)]
        names += [f"fn.{name}" for name in sorted(weights)]
        floats = [np.asarray(self._leaves[at]) for at in self.places]
        self.names = [names[at] for at in self.places]
        # Copies, because a float64 example would be the user's own memory.
        self.examples = [np.array(widen(one)) for one in floats]
        self.dtypes = list(map(dtype_of, floats))
        wanted = torch.wanting_gradients(self.given) if torch else [True] * len(self.given)
        self.differentiated = [at for at in self.places if wanted[at]]
        """The places of the arrays whose gradients are checked."""

    def leaves(self, floats: Sequence[Any]) -> list[Any]:
        replaced = dict(zip(self.places, floats, strict=True))
        return [replaced.get(at, leaf) for at, leaf in enumerate(self._leaves)]

    def with_floats(self, floats: Sequence[Any], convert: Callable[[Any], Any]) -> tuple[Any, ...]:
        """The arguments with these float arrays, and with `convert` applied to each other array."""
        leaves = [
            convert(leaf) if at not in self.places and _is_array(leaf) else leaf
            for at, leaf in enumerate(self.leaves(floats))
        ]
        return tuple(jax.tree.unflatten(self.tree, leaves)[0])

    def gradients(self, call: Any, floats: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        """The vjp of a `TorchCall` for each float array. Where autograd gives none, it is zero."""
        found = call.gradients(self.leaves(floats), self.differentiated, cotangents)
        return [found.get(at, np.zeros_like(one)) for at, one in zip(self.places, floats, strict=True)]


def named_dtypes(dtypes: Any) -> list[DType]:
    """The formats that a dtype, a name or a list of them stands for."""
    listed = list(dtypes) if isinstance(dtypes, list | tuple | set) else [dtypes]
    if not listed:
        raise ValueError(f"dtypes is empty. It takes None, or some of {', '.join(WIDE_FLOATS)}.")
    return [_named_dtype(one) for one in listed]


def _named_dtype(given: Any) -> DType:
    try:
        typed = given if isinstance(given, str) or given is None else np.dtype(given).name
    except TypeError:
        typed = given
    if (name := dtype_pattern(str(typed))) not in WIDE_FLOATS:
        hint = "" if name in DTYPES else suggestion(name, WIDE_FLOATS)
        raise ValueError(f'dtypes cannot be "{typed}".{hint} It takes {", ".join(WIDE_FLOATS)}.')
    return DTYPES[name]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.name in DTYPES


def _varies(leaf: Any) -> bool:
    return _is_array(leaf) and leaf.dtype.name in WIDE_FLOATS and leaf.size > 0
