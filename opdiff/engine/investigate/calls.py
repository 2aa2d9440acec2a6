"""The lines of a script that run one side of a case and leave its output in a variable."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from opdiff.cases import Array, dtype_of
from opdiff.engine.investigate.jax_code import exported_call, public_call, traced_calls
from opdiff.graph.jax.transcript import parameters
from opdiff.report.script import option_lines
from opdiff.runners import options
from opdiff.runners.program import Runnable
from opdiff.settings import PREVIEWS

_SLOPES = {
    ("jax", True): "jax.vjp(g, x)[1](jnp.ones_like(g(x)))[0]",
    ("jax", False): "jax.jvp(g, (x,), (jnp.ones_like(x),))[1]",
    ("torch", True): "torch.func.vjp(g, x)[1](torch.ones_like(g(x)))[0].conj()",
    ("torch", False): "torch.func.jvp(g, (x,), (torch.ones_like(x),))[1]",
}
_PATHS = {
    "jit": "jax.jit({f})({arguments})",
    "eager": "{f}(*map(jnp.asarray, [{arguments}]))",
    "constant": "jax.jit(lambda: {f}(*map(jnp.asarray, [{arguments}])))()",
    "export": "jax.export.export(jax.jit({f}))({arguments}).call({arguments})",
}
# A script has no preview. It shows a fault that is the CPU's own, or one of the chip when it runs there.
_PATHS |= dict.fromkeys(PREVIEWS, _PATHS["jit"])


def _plain(program: Runnable) -> Runnable | None:
    """The program before its transform, if a script can spell that transform out."""
    return program.plain if program.pointwise or not program.derivative else None


def _transform(program: Runnable, framework: str, output: int) -> tuple[list[str], str, int]:
    """More lines, the expression for the function to call, and which of its outputs to look at."""
    function = f"{framework}.vmap(f)" if program.rows_per_call else "f"
    if not program.derivative:
        return [], function, output
    operands = program.placeholders()
    names = parameters(len(operands))
    moving = [f"x{at}" for at, one in enumerate(operands) if dtype_of(one).is_inexact][output]
    inner = f"lambda {moving}: {function}({names})" if "," in names else function
    for _ in range(program.derivative.order):
        inner = f"slope({inner})"
    lines = ["def slope(g):", f"    return lambda x: {_SLOPES[framework, program.derivative.reverse]}"]
    return lines, f"(lambda {names}: {inner}({moving}))", 0


def jax_calls(
    program: Runnable, path: str, operands: Sequence[Array], output: int, name: str
) -> Iterator[list[str]]:
    """Ways to write the call, the most readable first. Any of them may fail to show the fault."""
    arguments = parameters(len(operands))
    setup = option_lines(options.for_path(path))

    def call(function: str, at: int, staged: str = _PATHS[path]) -> str:
        return f"{name} = np.asarray(jax.tree.leaves({staged.format(f=function, arguments=arguments)})[{at}])"

    if program.stages_itself:
        return
    if plain := _plain(program):
        row = [one[0, ...] for one in operands] if program.rows_per_call else operands
        lines, function, at = _transform(program, "jax", output)
        for definition in chain(public_call(plain, len(operands)), traced_calls(plain.function(), row)):
            yield [*setup, *definition, *lines, call(function, at)]
    whole = program.function()
    for definition in chain([] if plain else traced_calls(whole, operands), exported_call(whole, operands)):
        yield [*setup, *definition, call("f", output)]


def torch_calls(
    runner: Any, program: Runnable, path: str, operands: Sequence[Array], output: int, name: str
) -> Iterator[list[str]]:
    from opdiff.runners.torch_code import recorded_calls

    plain = _plain(program)
    tensors = list(map(runner.to_tensor, operands))
    if program.rows_per_call and not plain:
        return  # The calls of a derivative that were recorded under `vmap` would lose their batch.
    row = [one[0] for one in tensors] if program.rows_per_call else tensors
    definition, many = recorded_calls(runner.twin(plain) if plain else runner.function(program), row)
    lines, function, at = _transform(program, "torch", output) if plain else ([], "f", output)
    device = ', device="cuda"' if tensors and tensors[0].is_cuda else ""
    given = [
        f"torch.tensor(x{at}.tolist(), dtype=torch.{dtype_of(one).name}{device})"
        + ("" if one.size else f".reshape(x{at}.shape)")
        for at, one in enumerate(operands)
    ]
    function = f"torch.compile({function})" if path == "compile" else function
    picks = [f"{name} = {name}[{at}]"] if at > 0 or (many and plain and not lines) else []
    yield [*definition, *lines, f"{name} = {function}({', '.join(given)})", *picks]
