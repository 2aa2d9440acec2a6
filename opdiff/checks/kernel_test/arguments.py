"""A call's example arguments, split into the float arrays that vary and the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from opdiff.cases.dtypes import DTYPES, WIDE_FLOATS, DType, dtype_pattern, widen
from opdiff.names import suggestion


class Arguments:
    """`names`, `examples` (in float64) and `dtypes` have one entry for each float array."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        with_paths, self._tree = jax.tree.flatten_with_path(args)
        self._leaves = [leaf for _, leaf in with_paths]
        self._places = [at for at, leaf in enumerate(self._leaves) if _varies(leaf)]
        if not self._places:
            raise ValueError(
                "no argument is a float array, so there is nothing to vary. "
                f"Pass an example array of one of {', '.join(WIDE_FLOATS)}."
            )
        floats = [np.asarray(self._leaves[at]) for at in self._places]
        self.names = [f"args{jax.tree_util.keystr(with_paths[at][0])}" for at in self._places]
        self.examples = [widen(one) for one in floats]
        # Without x64, JAX would hand a float64 example on as float32.
        self.dtypes = [DTYPES[jax.dtypes.canonicalize_dtype(one.dtype).name] for one in floats]

    def with_floats(self, floats: Sequence[Any], convert: Callable[[Any], Any]) -> tuple[Any, ...]:
        """The arguments with these float arrays, and with `convert` applied to each other array."""
        leaves = [convert(leaf) if _is_array(leaf) and not _varies(leaf) else leaf for leaf in self._leaves]
        for at, value in zip(self._places, floats, strict=True):
            leaves[at] = value
        return tuple(jax.tree.unflatten(self._tree, leaves))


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
