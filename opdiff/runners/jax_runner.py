"""JAX, through a plain `jax.jit` call."""

import importlib.metadata
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array, dtype_of
from opdiff.errors import Refusal, first_line
from opdiff.ops.record import Function, Op
from opdiff.runners.base import Runner, each_draw
from opdiff.settings import RunnerSpec

HOST_DEVICES = 4
_NO_KERNEL = re.compile(
    r"failed to legalize operation|"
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
        self._functions: dict[tuple[str, ...], Function] = {}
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

    def _function(self, op: Op, case: Case) -> Function:
        if op.jax is None:
            raise NotImplementedError(f"JAX {jax.__version__} has no {op.name}")
        if case.program not in self._functions:
            bound = op.bind(op.jax, case)
            self._functions[case.program] = bound if op.stages_itself else jax.jit(bound)
        return self._functions[case.program]

    def compile_ahead(self, programs: Sequence[tuple[Op, Case]], threads: int) -> None:
        def compile_one(op: Op, case: Case) -> None:
            operands = op.operands_of(case)
            arrays = [np.broadcast_to(np.zeros((), one.dtype.numpy), one.dims) for one in operands]
            function: Any = self._function(op, case)
            with jax.enable_x64(_needs_x64(case, arrays)):
                function.lower(*arrays).compile()

        # XLA compiles outside the interpreter's lock. Failures are dropped here and met again in `run`.
        with ThreadPoolExecutor(threads) as pool:
            for op, case in programs:
                # Other options than x64 can only be set for all threads at once.
                if not (op.stages_itself or op.variant(case.variant).jax_config):
                    pool.submit(compile_one, op, case)

    def _outputs(self, op: Op, case: Case, inputs: Sequence[Array]) -> tuple[Array, ...]:
        if case.program in self._no_kernel:
            raise self._no_kernel[case.program]
        function = self._function(op, case)

        def call(*operands: Array) -> list[Array]:
            return [np.asarray(output) for output in jax.tree.leaves(function(*operands))]

        with _options({"jax_enable_x64": _needs_x64(case, inputs), **op.variant(case.variant).jax_config}):
            try:
                return each_draw(call, inputs)
            except Exception as error:
                if self._lacks_kernel(error):
                    # The program's other cases would only compile and fail again.
                    self._no_kernel[case.program] = error
                raise

    def _lacks_kernel(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or _NO_KERNEL.search(first_line(error)) is not None

    def forget_programs(self) -> None:
        self._functions.clear()
        self._no_kernel.clear()
        jax.clear_caches()


def _needs_x64(case: Case, operands: Sequence[Array]) -> bool:
    return any(dtype.real.bits == 64 for dtype in (case.dtype, *map(dtype_of, operands)))


@contextmanager
def _options(options: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(jax.config, name) for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
