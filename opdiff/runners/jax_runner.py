"""JAX, on each of its paths."""

import importlib.metadata
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.errors import Refusal, first_line
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import rows_per_call
from opdiff.runners import jax_export
from opdiff.runners.base import Runner, each_draw
from opdiff.runners.jax_program import (
    configured,
    needs_x64,
    options_of,
    placeholders,
    program,
    require_traceable,
)
from opdiff.settings import RunnerSpec

HOST_DEVICES = 4
_NO_KERNEL = re.compile(
    r"failed to legalize operation|Reverse-mode differentiation does not work|"
    r"UNIMPLEMENTED|[Uu]nsupported|not (yet )?(supported|implemented)|does not (accept|support) (dtype|type)"
)
_PRECISION_OPTIONS = ("jax_default_matmul_precision", "jax_threefry_partitionable", "jax_default_prng_impl")


def environment(spec: RunnerSpec) -> dict[str, str]:
    """Variables that must be set before JAX first computes, because it fixes its backend once."""
    return {
        # `gpu` is CUDA or ROCm, whichever is installed, and JAX_PLATFORMS cannot say that.
        "JAX_PLATFORMS": "" if spec.backend.platform == "gpu" else spec.backend.platform,
        "JAX_NUM_CPU_DEVICES": str(HOST_DEVICES),
        # JAX would take 75% of the card and starve PyTorch beside it.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Where libtpu is installed but not wanted, it must not ask a cloud's metadata address for a TPU.
        **({} if spec.backend.platform == "tpu" else {"TPU_SKIP_MDS_QUERY": "1"}),
    }


def adopt_environment(spec: RunnerSpec) -> None:
    """The same for a process that has imported JAX, which has then read its variables."""
    os.environ.update(variables := environment(spec))
    jax.config.update("jax_platforms", variables["JAX_PLATFORMS"] or None)
    jax.config.update("jax_num_cpu_devices", HOST_DEVICES)


def use_cache(folder: Path | None) -> None:
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", str(folder) if folder else None)
    # JAX would only keep programs that took a second to compile, and few of these do.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def lacks_kernel(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or _NO_KERNEL.search(first_line(error)) is not None


class JaxRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        wanted = spec.backend.platform
        try:
            self._device = jax.devices()[0]
        except (RuntimeError, AssertionError) as error:
            raise Refusal(f"JAX cannot open a {wanted} here: {first_line(error)}") from error
        if self._device.platform != wanted:
            raise Refusal(
                f"JAX finds no {wanted} here, only a {self._device.platform}, and opdiff never falls back. "
                "Install the jaxlib plugin for that device, or choose another backend."
            )
        self.device = self._device.device_kind
        self._path = spec.path
        self._functions: dict[tuple[str, ...], Any] = {}
        self._no_kernel: dict[tuple[str, ...], Exception] = {}

    def provenance(self) -> dict[str, str]:
        return {
            "jax": jax.__version__,
            "jaxlib": importlib.metadata.version("jaxlib"),
            "jax_platform": self._device.platform,
            "jax_platform_version": " ".join(self._device.client.platform_version.split()),
            "jax_device_count": str(jax.local_device_count()),
            **{
                name: os.environ.get(name, "")
                for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")
            },
            **{name: str(getattr(jax.config, name)) for name in _PRECISION_OPTIONS},
        }

    def _function(self, op: Op, case: Case) -> Any:
        if case.program not in self._functions:
            self._functions[case.program] = self._staged(op, case)
        return self._functions[case.program]

    def _staged(self, op: Op, case: Case) -> Any:
        function = program(op, case)
        if self._path == "jit":
            return function if op.stages_itself else jax.jit(function)
        require_traceable(op)
        if self._path == "export":
            return jax_export.load(jax_export.serialise(function, placeholders(op, case)))
        if self._path == "constant":
            return lambda *operands: _with_constants(function, operands)()
        return lambda *operands: function(*map(jnp.asarray, operands))

    def compile_ahead(self, programs: Sequence[tuple[Op, Case]], threads: int) -> None:
        def compile_one(op: Op, case: Case) -> None:
            with jax.enable_x64(needs_x64(op, case)):
                self._function(op, case).lower(*placeholders(op, case)).compile()

        # XLA compiles outside the interpreter's lock. Failures are dropped here and met again in `run`.
        with ThreadPoolExecutor(threads) as pool:
            for op, case in programs if self._path in ("jit", "export") else ():
                # Other options than x64 can only be set for all threads at once.
                if not (op.stages_itself or op.variant(case.variant).jax_config):
                    pool.submit(compile_one, op, case)

    def lowered(self, op: Op, case: Case, inputs: Sequence[Array]) -> Any:
        """The program that the first call runs. For `eager` it is all of that call's steps in one."""
        require_traceable(op)
        rows = rows_per_call(op)
        operands = [array[:rows] if rows else array[0, ...] for array in inputs]
        with configured(options_of(op, case)):
            if self._path == "constant":
                return _with_constants(program(op, case), operands).lower()
            staged = jax.jit(program(op, case)) if self._path == "eager" else self._function(op, case)
            return staged.lower(*operands)

    def stablehlo(self, op: Op, case: Case, target: str) -> str:
        require_traceable(op)
        with configured(options_of(op, case)):
            traced = jax.jit(program(op, case)).trace(*placeholders(op, case))
            platforms = None if target == jax_export.own_target() else (target,)
            return str(traced.lower(lowering_platforms=platforms).as_text(debug_info=True))

    def _outputs(self, op: Op, case: Case, inputs: Sequence[Array]) -> tuple[Array, ...]:
        if case.program in self._no_kernel:
            raise self._no_kernel[case.program]

        def call(*operands: Array) -> list[Array]:
            return [np.asarray(output) for output in jax.tree.leaves(self._function(op, case)(*operands))]

        with configured(options_of(op, case)):
            try:
                return each_draw(call, inputs, rows_per_call(op))
            except Exception as error:
                if lacks_kernel(error):
                    # The program's other cases would only compile and fail again.
                    self._no_kernel[case.program] = error
                raise

    def _lacks_kernel(self, error: Exception) -> bool:
        return lacks_kernel(error)

    def forget_programs(self) -> None:
        self._functions.clear()
        self._no_kernel.clear()
        jax.clear_caches()


def _with_constants(function: Any, operands: Sequence[Array]) -> Any:
    """A program without arguments, which XLA's constant folder evaluates."""
    return jax.jit(lambda: function(*map(jnp.asarray, operands)))
