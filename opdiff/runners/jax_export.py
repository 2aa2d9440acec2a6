"""Programs as serialised `jax.export` artifacts."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import export
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from opdiff.errors import first_line
from opdiff.ops.record import Function
from opdiff.settings import TARGETS


def own_target() -> str:
    """This process's platform, with a GPU's maker told apart."""
    return str(export.default_export_platform())


def serialise(function: Function, operands: Sequence[Any]) -> bytes:
    """Lowered once for all the platforms that support the function."""
    jitted = jax.jit(function)

    def lowered_for(targets: Sequence[str]) -> export.Exported:
        return export.export(jitted, platforms=targets)(*operands)

    def supports(target: str) -> bool:
        try:
            lowered_for([target])
        except Exception:
            return False
        return True

    try:
        return bytes(lowered_for(TARGETS).serialize())
    except Exception:
        targets = [target for target in TARGETS if target == own_target() or supports(target)]
    try:
        return bytes(lowered_for(targets).serialize())
    except Exception as error:
        jitted.trace(*operands).lower()  # If this fails too, the fault is the op's and not the export's.
        raise NotImplementedError(f"it cannot be exported: {first_line(error)}") from error


def load(artifact: bytes) -> Any:
    """A jitted function that runs the artifact on this process's devices."""
    exported = export.deserialize(bytearray(artifact))
    return calling(exported, jax.local_devices())


def calling(exported: export.Exported, devices: Sequence[Any]) -> Any:
    if exported.nr_devices == 1:
        return jax.jit(exported.call)
    return jax.jit(exported.call, in_shardings=replicated(devices[: exported.nr_devices]))


def replicated(devices: Sequence[Any]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("devices",)), PartitionSpec())
