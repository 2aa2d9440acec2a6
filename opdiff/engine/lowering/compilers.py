"""The real compilers of TPUs and GPUs on a host that has neither. They compile, and cannot run anything."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import jax
from jax.experimental import topologies

from opdiff.engine.lowering.cards import CARDS
from opdiff.engine.lowering.ptx import inexact_steps
from opdiff.runners.jax_export import load, replicated, serialise
from opdiff.runners.program import Runnable, configured
from opdiff.scratch import scratch_folder
from opdiff.settings import PRETENDED_TPU, TPU_CHIPS, Lowering


@dataclass(frozen=True)
class Compiler(ABC):
    chip: str
    name: ClassVar[str]
    target: ClassVar[str]

    @abstractmethod
    def devices(self) -> list[Any]: ...

    @abstractmethod
    def _remarks(self, lowered: Any) -> str: ...

    def compile(self, program: Runnable) -> str:
        """What deserves a remark in the result, if anything does."""
        program.require_traceable()
        devices, operands = self.devices(), program.placeholders()
        with configured(program.options):
            lowered = jax.jit(program.function()).trace(*operands).lower(lowering_platforms=(self.target,))
            if "mhlo.num_partitions = 1 " in lowered.as_text():
                function = jax.jit(
                    program.function(), out_shardings=replicated(devices[:1]), keep_unused=True
                )
            else:
                # A collective names this host's own devices, which an export leaves behind.
                function = load(serialise(program.function(), operands, custom_calls=True), devices)
            shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands]
            return self._remarks(function.lower(*shapes))


class TpuCompiler(Compiler):
    name, target = "the TPU compiler", "tpu"

    def devices(self) -> list[Any]:
        # Every core's worker loads the library, and none of them opens a chip.
        os.environ.update(PRETENDED_TPU, ALLOW_MULTIPLE_LIBTPU_LOAD="1")
        return _devices(f"{self.chip}:{TPU_CHIPS[self.chip]}", "tpu")

    def _remarks(self, lowered: Any) -> str:
        lowered.compile()
        return ""


class GpuCompiler(Compiler):
    name, target = "the GPU compiler", "cuda"

    def devices(self) -> list[Any]:
        topology = f"1x1x{jax.local_device_count()}"
        return _devices(self.chip, "cuda", target_config=CARDS[self.chip].target_config(), topology=topology)

    def _remarks(self, lowered: Any) -> str:
        with scratch_folder() as folder:
            # Autotuning would run kernels.
            compiled = lowered.compile({"xla_gpu_autotune_level": 0, "xla_dump_to": str(folder)})
            return inexact_steps(
                "\n".join(path.read_text() for path in folder.glob("*.ptx")), compiled.as_text()
            )


@cache
def _devices(name: str, platform: str, **description: str) -> list[Any]:
    return list(topologies.get_topology_desc(name, platform, **description).devices)


def compilers_of(lowering: Lowering) -> tuple[Compiler, ...]:
    asked = ((TpuCompiler, lowering.tpu), (GpuCompiler, lowering.gpu))
    return tuple(compiler(chip) for compiler, chip in asked if chip)
