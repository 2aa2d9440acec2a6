"""Compiled programs on disk.

JAX's own cache is keyed by the lowered program, and lowering takes ten times as long as loading.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Executables:
    folder: Path | None
    """For one CPU, device, version and set of flags."""

    def compiled(self, lower: Callable[[], Any], name: object = None) -> Any:
        """The cache is keyed by `name`, or by the lowered text if there is none."""
        if self.folder is None:
            return lower().compile()
        lower = cache(lower)
        key = repr((name or lower().as_text(), jax.config.values))
        path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}-cache"
        with suppress(Exception):  # One that is missing or damaged is compiled again.
            return _load(read_checked(path), lower)
        compiled = lower().compile()
        with suppress(Exception):  # Nor may a full disk, or a program with callbacks, fail the case.
            _store(path, compiled, "custom_call" in lower().as_text())
        return compiled


def read_checked(path: Path) -> bytes:
    stored = path.read_bytes()
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(data).digest() != digest:
        raise ValueError("it does not match its checksum")
    return data


def write_checked(path: Path, data: bytes) -> None:
    """Another process sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}-cache")
    draft.write_bytes(hashlib.sha256(data).digest() + data)
    draft.replace(path)


def _load(data: bytes, lower: Callable[[], Any]) -> Any:
    count, calls_a_library, program, inputs, outputs = pickle.loads(data)
    if calls_a_library:
        lower()  # This is what loads LAPACK and its like, without which the program would crash.
    devices = jax.local_devices()[:count]
    return serialize_executable.deserialize_and_load(program, inputs, outputs, execution_devices=devices)


def _store(path: Path, compiled: Any, calls_a_library: bool) -> None:
    devices = len(compiled.runtime_executable().local_devices())
    write_checked(path, pickle.dumps((devices, calls_a_library, *serialize_executable.serialize(compiled))))
