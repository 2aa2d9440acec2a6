"""JAX's options that a model has set. Its export must run without them, as it will in a replay."""

from collections.abc import Mapping
from typing import Any

import jax

Options = Mapping[str, Any]
_IN_THE_EXPORT = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
"""These decide what is traced and lowered. Any other may decide how it is compiled."""


def changed_since(before: Options) -> Options:
    """The earlier values of the options that differ now, and that an export does not carry."""
    now = jax.config.values
    return {
        name: value
        for name, value in before.items()
        if now[name] != value and name not in _IN_THE_EXPORT and "_cache" not in name
    }
