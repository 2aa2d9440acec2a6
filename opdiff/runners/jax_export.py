"""Programs as serialised `jax.export` artifacts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import export
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from opdiff.cases import Array
from opdiff.errors import first_line
from opdiff.ops.record import Function
from opdiff.runners.program import configured
from opdiff.settings import TARGETS

_CUSTOM_CALL = re.compile(r'custom_call @"?([^("]+)')
_LOCATION = re.compile(r'^#loc.*| loc\((#loc\d*|unknown|"[^"]*")\)', re.MULTILINE)
_MODULE_NAME = re.compile(r"^module @\S+", re.MULTILINE)
_PLATFORM_INDEX = '%arg0: tensor<i32> {jax.global_constant = "_platform_index"}'


def own_target() -> str:
    """This process's platform, with a GPU's maker told apart."""
    return str(export.default_export_platform())


def serialise(function: Function, operands: Sequence[Any], custom_calls: bool = False) -> bytes:
    """Lowered once for all the platforms that support the function.

    `custom_calls` lets in kernels for which JAX promises no stable interface, such as a user's own.
    """
    jitted = jax.jit(function)
    unchecked: list[export.DisabledSafetyCheck] = []

    def exported_for(targets: Sequence[str]) -> bytes:
        return bytes(
            export.export(jitted, platforms=targets, disabled_checks=unchecked)(*operands).serialize()
        )

    with suppress(Exception):
        return exported_for(TARGETS)
    lowered = jitted.trace(
        *operands
    ).lower()  # If this fails too, the fault is the op's and not the export's.
    if custom_calls and (names := _CUSTOM_CALL.findall(lowered.as_text())):
        unchecked += map(export.DisabledSafetyCheck.custom_call, dict.fromkeys(names))
        with suppress(Exception):
            return exported_for(TARGETS)
    targets = [own_target()]
    try:
        artifact = exported_for(targets)
    except Exception as error:
        raise NotImplementedError(f"it cannot be exported: {first_line(error)}") from error
    for other in [target for target in TARGETS if target not in targets]:
        with suppress(Exception):
            artifact = exported_for([*targets, other])
            targets.append(other)
    return artifact


def export_or_reason(function: Function, operands: Sequence[Any]) -> tuple[Array | None, str]:
    """The artifact's bytes, or why there are none."""
    try:
        # A traceback would put this machine's paths into every program.
        with configured({"jax_traceback_in_locations_limit": 0}):
            return np.frombuffer(serialise(function, operands, custom_calls=True), np.uint8), ""
    except Exception as error:
        return None, first_line(error).removeprefix("NotImplementedError: ")


def is_program(artifact: bytes, text: str) -> bool:
    """Whether an artifact for several platforms holds, for all of them, the very StableHLO in `text`."""
    own = _LOCATION.sub("", export.deserialize(bytearray(artifact)).mlir_module())
    own = own.replace(_PLATFORM_INDEX, "", 1).replace("jax.uses_shape_polymorphism = true, ", "", 1)
    own = re.sub(r"%arg(\d+)", lambda found: f"%arg{int(found[1]) - 1}", own).replace("@main(, ", "@main(")
    return _MODULE_NAME.sub("", own).split() == _MODULE_NAME.sub("", text).split()


def load(artifact: bytes, devices: Sequence[Any] = ()) -> Any:
    """A jitted function that runs the artifact on these devices, or else on this process's."""
    exported, devices = export.deserialize(bytearray(artifact)), devices or jax.local_devices()
    if exported.nr_devices == 1:
        return jax.jit(exported.call)
    return jax.jit(exported.call, in_shardings=replicated(devices[: exported.nr_devices]))


def replicated(devices: Sequence[Any]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("devices",)), PartitionSpec())
