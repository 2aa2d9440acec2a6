"""JAX's options that a model has set. Its export must run without them, as it will in a replay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


@contextmanager
def set_to(options: Options) -> Iterator[None]:
    """Unlike `configured`, it also takes JAX's flags, which are no attributes of its config."""
    before = {name: jax.config.values[name] for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
