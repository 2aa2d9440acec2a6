"""Compiled programs on disk.

JAX's own cache is keyed by the lowered program, and lowering takes ten times as long as loading.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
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
        """`name` stands for the program, if one fixes it. Otherwise its lowered text does."""
        if self.folder is None:
            return lower().compile()
        lowered = lower() if name is None else None
        key = repr((name or lowered.as_text(), jax.config.values))  # type: ignore[union-attr]
        path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}-cache"
        with suppress(Exception):  # One that is missing or damaged is compiled again.
            return _load(path.read_bytes())
        compiled = (lowered or lower()).compile()
        with suppress(Exception):  # Nor may a full disk, or a program with callbacks, fail the case.
            _store(path, compiled)
        return compiled


def _load(stored: bytes) -> Any:
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(data).digest() != digest:
        raise ValueError("it does not match its checksum")
    count, program, inputs, outputs = pickle.loads(data)
    devices = jax.local_devices()[:count]
    return serialize_executable.deserialize_and_load(program, inputs, outputs, execution_devices=devices)


def _store(path: Path, compiled: Any) -> None:
    devices = len(compiled.runtime_executable().local_devices())
    data = pickle.dumps((devices, *serialize_executable.serialize(compiled)))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}-cache")
    draft.write_bytes(hashlib.sha256(data).digest() + data)
    draft.replace(path)
