"""Compiled programs on disk.

JAX's own cache is keyed by the lowered program, and lowering takes ten times as long as loading.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from opdiff.cache import entry_path, read_checked, write_checked

_CONSTANT_AS_ARGUMENT = "jax.const = true"
"""JAX 0.12 keeps a large constant in the executable but not in the text, which then is no key."""


@dataclass(frozen=True)
class Executables:
    folder: Path | None
    """For one CPU, device, version and set of flags."""

    def compiled(self, lower: Callable[[], Any], name: object = None) -> Any:
        """The cache is keyed by `name`, or by the lowered text if there is none."""
        if self.folder is None:
            return lower().compile()
        lower = cache(lower)
        text = cache(lambda: lower().as_text())
        if not name and _CONSTANT_AS_ARGUMENT in text():
            return lower().compile()
        key = repr((name or text(), jax.config.values))
        path = entry_path(self.folder, key)
        with suppress(Exception):  # One that is missing or damaged is compiled again.
            return _load(read_checked(path), lower)
        compiled = lower().compile()
        with suppress(Exception):  # Nor may a full disk, or a program with callbacks, fail the case.
            _store(path, compiled, "custom_call" in text())
        return compiled


def _load(data: bytes, lower: Callable[[], Any]) -> Any:
    count, calls_a_library, program, inputs, outputs = pickle.loads(data)
    if calls_a_library:
        lower()  # This is what loads LAPACK and its like, without which the program would crash.
    devices = jax.local_devices()[:count]
    return serialize_executable.deserialize_and_load(program, inputs, outputs, execution_devices=devices)


def _store(path: Path, compiled: Any, calls_a_library: bool) -> None:
    devices = len(compiled.runtime_executable().local_devices())
    write_checked(path, pickle.dumps((devices, calls_a_library, *serialize_executable.serialize(compiled))))
