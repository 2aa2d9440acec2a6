"""The real TPU compiler on a host that has no TPU. It compiles, and cannot run anything."""

import os
from functools import cache
from typing import Any

import jax
from jax import export
from jax.experimental import topologies

from opdiff.runners.jax_export import calling, replicated, serialise
from opdiff.runners.program import Program, configured
from opdiff.settings import PRETENDED_TPU, TPU_CHIPS


@cache
def pretended_devices(chip: str) -> list[Any]:
    # Every core's worker loads the library, and none of them opens a chip.
    os.environ.update(PRETENDED_TPU, ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    return list(topologies.get_topology_desc(f"{chip}:{TPU_CHIPS[chip]}", "tpu").devices)


def compile_for_tpu(program: Program, chip: str) -> None:
    program.require_traceable()
    devices, operands = pretended_devices(chip), program.placeholders()
    with configured(program.options):
        lowered = jax.jit(program.function()).trace(*operands).lower(lowering_platforms=("tpu",))
        if "mhlo.num_partitions = 1 " in lowered.as_text():
            function = jax.jit(program.function(), out_shardings=replicated(devices[:1]))
        else:
            # A collective names this host's own devices, which an export leaves behind.
            artifact = serialise(program.function(), operands, custom_calls=True)
            function = calling(export.deserialize(bytearray(artifact)), devices)
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands]
        function.lower(*shapes).compile()
