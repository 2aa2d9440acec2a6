"""JAX, on each of its paths."""

import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from opdiff.cases import Array
from opdiff.identity import programs_digest
from opdiff.runners import jax_export, options
from opdiff.runners.base import Runner, each_draw
from opdiff.runners.executables import Executables
from opdiff.runners.jax_device import open_device
from opdiff.runners.jit_cache import jit_cache
from opdiff.runners.missing_kernels import jax_lacks_kernel
from opdiff.runners.preview import previewed
from opdiff.runners.program import Runnable, configured
from opdiff.runners.variables import HOST_DEVICES, environment
from opdiff.settings import RunnerSpec


def adopt_environment(spec: RunnerSpec, runs_jax: bool = True) -> None:
    """Apply `environment` to a process that has already imported JAX, and so has read its variables."""
    os.environ.update(variables := environment(spec, runs_jax))
    jax.config.update("jax_platforms", variables["JAX_PLATFORMS"] or None)
    jax.config.update("jax_num_cpu_devices", HOST_DEVICES)


class JaxRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        self._device = open_device(spec.backend.platform)
        self.device = self._device.device_kind
        self.spec, self._path = spec, spec.path
        self._executables = Executables(None)
        self._programs: dict[tuple[Any, ...], Any] = {}
        self._no_kernel: dict[tuple[Any, ...], Exception] = {}

    def provenance(self) -> dict[str, str]:
        return {
            "jax": jax.__version__,
            "jaxlib": importlib.metadata.version("jaxlib"),
            "jax_platform": self._device.platform,
            "jax_platform_version": " ".join(self._device.client.platform_version.split()),
            "jax_device_count": str(jax.local_device_count()),
            **options.recorded(),
        }

    def keep_programs_in(self, folder: Path | None) -> None:
        # An executable that came from JAX's own cache cannot be stored again.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        self._executables = Executables(folder)

    @contextmanager
    def caching_every_jit(self, user: str) -> Iterator[None]:
        """Also the programs that it does not run itself. `user` names the code that makes them."""
        own, self._executables = self._executables, Executables(None)
        try:
            with jit_cache(own.folder, user) if own.folder else nullcontext():
                yield
        finally:
            self._executables = own

    def _call(self, program: Runnable, operands: Sequence[Array]) -> Any:
        if program.stages_itself and self._path == "jit":
            return program.function()(*operands)
        program.require_traceable()
        if self._path == "eager":
            return program.function()(*map(jnp.asarray, operands))
        return self._compiled(program, operands)(*(() if self._path == "constant" else operands))

    def _compiled(self, program: Runnable, operands: Sequence[Array]) -> Any:
        lower = partial(self._lower, program, operands)
        if self._path == "constant":
            return self._executables.compiled(lower)
        key = (self._path, program.key, *((one.shape, one.dtype.name) for one in operands))
        if key not in self._programs:
            self._programs[key] = self._executables.compiled(
                lower, (programs_digest(), key) if program.cacheable_by_key else None
            )
        return self._programs[key]

    def _lower(self, program: Runnable, operands: Sequence[Array]) -> Any:
        function = program.function()
        if self._path == "constant":
            with configured(options.for_path(self._path)):
                return jax.jit(lambda: function(*map(jnp.asarray, operands))).lower()
        if chip := self.spec.previewed_chip:
            return jax.jit(previewed(function, chip)).lower(*operands)
        if self._path == "export":
            return jax_export.load(jax_export.serialise(function, operands)).lower(*operands)
        return jax.jit(function).lower(*operands)

    def compile_ahead(self, programs: Sequence[Runnable], threads: int) -> None:
        def compile_one(program: Runnable) -> None:
            # Other options than x64 can only be set for all threads at once.
            if len(program.options) == 1 and not program.stages_itself:
                with jax.enable_x64(program.options["jax_enable_x64"]):
                    self._compiled(program, program.placeholders())

        # XLA compiles outside the interpreter's lock. Failures are dropped here and met again in `run`.
        with ThreadPoolExecutor(threads) as pool:
            for program in programs if self._path in ("jit", "export") else ():
                pool.submit(compile_one, program)

    def program_text(self, program: Runnable, inputs: Sequence[Array], optimised: bool) -> str:
        """The StableHLO or optimised HLO of the first call. For `eager`, of all its steps together."""
        program.require_traceable()
        rows = program.rows_per_call
        operands = [array[:rows] if rows else array[0, ...] for array in inputs]
        with configured(program.options):
            return str((self._compiled if optimised else self._lower)(program, operands).as_text())

    def stablehlo(self, program: Runnable, target: str) -> str:
        program.require_traceable()
        with configured(program.options):
            traced = jax.jit(program.function()).trace(*program.placeholders())
            platforms = None if target == jax_export.own_target() else (target,)
            return str(traced.lower(lowering_platforms=platforms).as_text(debug_info=True))

    def _outputs(self, program: Runnable, inputs: Sequence[Array]) -> tuple[Array, ...]:
        key = (program.key, *(array.shape[1:] for array in inputs))
        if key in self._no_kernel:
            raise self._no_kernel[key]

        def call(*operands: Array) -> list[Array]:
            return [np.asarray(output) for output in jax.tree.leaves(self._call(program, operands))]

        with configured(program.options):
            try:
                return each_draw(call, inputs, program.rows_per_call)
            except Exception as error:
                if jax_lacks_kernel(error):
                    # The program's other cases would only compile and fail again.
                    self._no_kernel[key] = error
                raise

    def _touch_device(self) -> None:
        np.asarray(jax.device_put(np.float32(1), self._device) + 1)

    def _lacks_kernel(self, error: Exception) -> bool:
        return jax_lacks_kernel(error)

    def forget_programs(self) -> None:
        self._programs.clear()
        self._no_kernel.clear()
        jax.clear_caches()
