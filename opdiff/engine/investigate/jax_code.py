"""An op as the source of a function `f`, in the forms that a reader would like best first."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import jax

from opdiff.cases import Array
from opdiff.graph.jax.transcript import MODULES, Transcript, parameters
from opdiff.ops.library.table import as_source
from opdiff.ops.record import Function
from opdiff.runners.jax_export import export_or_reason
from opdiff.runners.literals import bytes_code
from opdiff.runners.program import Runnable


def public_call(program: Runnable, count: int) -> Iterator[list[str]]:
    function, keywords = program.as_written()
    if source := as_source(function, keywords, count):
        yield [f"def f({parameters(count)}):", f"    return {source}"]
    name = getattr(function, "__name__", "")
    for path, module in MODULES.items():
        if getattr(module, name, None) is function:
            params = [f"{key}={value!r}" for key, value in keywords.items()]
            yield [
                f"def f({parameters(count)}):",
                f"    return {path}.{name}({', '.join([parameters(count), *params])})",
            ]
            return


def traced_calls(function: Function, operands: Sequence[Array]) -> Iterator[list[str]]:
    for through_lax in (True, False):
        with suppress(NotImplementedError):
            yield Transcript(through_lax).of(function, operands)


def exported_call(function: Function, operands: Sequence[Array]) -> Iterator[list[str]]:
    array, _ = export_or_reason(function, operands)
    if array is not None:
        artifact = array.tobytes()
        lines = [
            "# The op as an export. print(exported.mlir_module()) shows its StableHLO.",
            f"exported = jax.export.deserialize(bytearray({bytes_code(artifact)}))",
        ]
        if (devices := jax.export.deserialize(bytearray(artifact)).nr_devices) == 1:
            yield [*lines, "f = exported.call"]
        else:
            mesh = f'mesh = jax.sharding.Mesh(np.array(jax.devices()[:{devices}]), "devices")'
            yield [*lines, mesh, "f = jax.jit(exported.call, in_shardings=jax.NamedSharding(mesh, jax.P()))"]
