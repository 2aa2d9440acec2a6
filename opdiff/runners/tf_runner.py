"""JAX's programs in TensorFlow, through jax2tf. Import this module only when a runner needs it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf
from jax.extend import mlir
from jax.interpreters.mlir import make_ir_context

from opdiff.cases import Array
from opdiff.errors import Refusal, first_line
from opdiff.ops.record import Function
from opdiff.ops.transforms.calculus import Calculus
from opdiff.runners.base import Runner, each_draw
from opdiff.runners.missing_kernels import jax_lacks_kernel, xla_lacks_kernel
from opdiff.runners.program import Runnable, configured
from opdiff.scratch import scratch_folder
from opdiff.settings import RunnerSpec

_STATUSES = {
    tf.errors.UnimplementedError: "UNIMPLEMENTED",
    tf.errors.InvalidArgumentError: "INVALID_ARGUMENT",
    tf.errors.UnknownError: "UNKNOWN",
}
# TensorFlow and jax2tf raise these under many types.
_NO_KERNEL = re.compile(
    r"no compatibility guarantees|No (FFI handler )?registered|Could not find device for node|"
    r"not in the list of allowed values|No gradient defined|lowered for \d+ devices"
)


class _TapeCalculus(Calculus):
    def jvp(self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        raise NotImplementedError("jax2tf gives TensorFlow no forward mode")

    def vjp(self, function: Function, primals: Sequence[Any], seed: Callable[[Any], Any]) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(primals)
            outputs = function(*primals)
        return list(tape.gradient(outputs, primals, list(map(seed, outputs)), unconnected_gradients="zero"))

    def ones_like(self, like: Any) -> Any:
        return tf.ones_like(like)

    def take(self, weights: Any, index: Array, like: Any) -> Any:
        return tf.cast(tf.gather(weights, index, axis=-1), like.dtype)

    def inexact_leaves(self, outputs: Any) -> list[Any]:
        return [one for one in outputs if one.dtype.is_floating or one.dtype.is_complex]


class TfRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        self.spec, self._path, on_gpu = spec, spec.path, spec.backend.platform == "gpu"
        cards = tf.config.list_physical_devices("GPU")
        if on_gpu and not cards:
            raise Refusal(
                f"TensorFlow {tf.__version__} finds no gpu here, and opdiff never falls back. "
                "Install its GPU build, or set baseline.backend=cpu."
            )
        for card in cards if on_gpu else ():
            tf.config.experimental.set_memory_growth(card, True)
        self._device, self._target = ("GPU:0", "cuda") if on_gpu else ("CPU:0", "cpu")
        self.device = tf.config.experimental.get_device_details(cards[0])["device_name"] if on_gpu else "cpu"
        self._functions: dict[tuple[str, ...], Function] = {}

    def provenance(self) -> dict[str, str]:
        return {"tensorflow": str(tf.__version__), "jax": jax.__version__}

    def forget_programs(self) -> None:
        self._functions.clear()

    def _staged(self, program: Runnable) -> Function:
        """TensorFlow's own tape takes a gradient, so that the bridge's rule for it is what runs."""
        program.require_traceable()
        signature = _signature(program)
        if not (program.derivative and program.derivative.reverse):
            return self._on_path(_converted(program.function(), self._target, False), signature)
        if self._path == "saved_model" and program.derivative.order > 1:
            raise NotImplementedError("a SavedModel keeps first derivatives only")
        converted = _converted(program.undifferentiated(), self._target, True)
        staged = self._on_path(converted, signature[: len(program.plain.placeholders())])
        return program.differentiated(_TapeCalculus(), staged)

    def _on_path(self, converted: Function, signature: Sequence[Any]) -> Any:
        if self._path == "eager":
            return converted
        graph = tf.function(converted, signature, autograph=False, jit_compile=self._path == "compiled")
        if self._path != "saved_model":
            return graph
        module = tf.Module()
        module.function = graph
        with scratch_folder() as folder:
            tf.saved_model.save(module, str(folder))
            return tf.saved_model.load(str(folder)).function

    def _outputs(self, program: Runnable, inputs: Sequence[Array]) -> tuple[Array, ...]:
        def call(*operands: Array) -> list[Array]:
            return [
                np.asarray(one.numpy()) for one in self._functions[program.key](*map(tf.constant, operands))
            ]

        with configured(program.options), tf.device(self._device):
            if program.key not in self._functions:
                self._functions[program.key] = self._staged(program)
            return each_draw(call, inputs, program.rows_per_call)

    def _lacks_kernel(self, error: Exception) -> bool:
        if isinstance(error, tf.errors.OpError) and xla_lacks_kernel(
            _STATUSES.get(type(error), ""), error.message
        ):
            return True
        return jax_lacks_kernel(error) or _NO_KERNEL.search(str(error)) is not None

    def stablehlo(self, program: Runnable, target: str) -> str:
        """The module that the converted graph wraps, with its source locations."""
        program.require_traceable()
        with configured(program.options):
            converted = _converted(program.function(), target, False)
            graph = tf.function(converted, _signature(program), autograph=False).get_concrete_function().graph
        (call,) = (node for node in graph.get_operations() if node.type == "XlaCallModule")
        with make_ir_context():
            module = mlir.deserialize_portable_artifact(call.get_attr("module"))
            return str(module.operation.get_asm(enable_debug_info=True))


def _converted(function: Function, target: str, with_gradient: bool) -> Function:
    def flat(*operands: Any) -> list[Any]:
        return jax.tree.leaves(function(*operands))

    converted: Function = jax2tf.convert(
        flat, with_gradient=with_gradient, native_serialization_platforms=[target]
    )
    return converted


def _signature(program: Runnable) -> list[Any]:
    try:
        return [tf.TensorSpec(array.shape, tf.as_dtype(array.dtype)) for array in program.placeholders()]
    except TypeError as error:
        raise NotImplementedError(f"TensorFlow lacks the dtype: {first_line(error)}") from error
