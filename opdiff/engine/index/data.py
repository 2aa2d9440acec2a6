"""What the index holds. `kinds/indexing.py` makes it from the catalogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Names:
    """All that a filter can name."""

    categories: Mapping[str, str]
    """The category of each op."""
    in_library: frozenset[str]
    aliases: Sequence[tuple[str, str]]
    """Full names in JAX and PyTorch, each with the op that it means."""
    left_out: Mapping[str, str]
    """Functions of the library that have no op, each with its reason."""
    variants: Sequence[str]
    dtypes: Sequence[str]
    dtype_aliases: Mapping[str, str]
    inputs: Sequence[str]
    transforms: Sequence[str]


@dataclass(frozen=True)
class Description:
    """What `mode=list` shows of an op."""

    has_truth: bool
    has_twin: bool
    dtypes: frozenset[str]
    takes: str
    """Its dtypes in words, and what else it covers."""
    rule: str
    variants: Sequence[str]
    """A line for each, with its parameters and shapes."""


@dataclass(frozen=True)
class Index:
    names: Names
    descriptions: Mapping[str, Description]
    excluded: Sequence[tuple[str, str]]
    """Functions of `jax.lax` and of the library that have no op, each with its reason."""
