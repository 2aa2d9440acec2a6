"""The lines of a script that run one side of a case and leave its output in a variable."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from opdiff.cases.case import NO_TRANSFORM, Case
from opdiff.cases.dtypes import Array, dtype_of
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import Transformed, rows_per_call
from opdiff.repro.jax_code import exported_call, parameters, public_call, traced_calls
from opdiff.runners.jax_program import program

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


def _plain(op: Op, case: Case) -> tuple[Op, Case] | None:
    """The op before its transform, if a script can spell that transform out."""
    if not isinstance(op, Transformed):
        return op, case
    plain = Case(case.op, case.variant, case.dtype_name, case.shape, case.inputs, NO_TRANSFORM)
    return (op.plain, plain) if op.pointwise or not op.derivative else None


def _transform(op: Op, case: Case, framework: str, output: int) -> tuple[list[str], str, int]:
    """More lines, the expression for the function to call, and which of its outputs to look at."""
    function = "jax.vmap(f)" if rows_per_call(op) and framework == "jax" else "f"
    if not (isinstance(op, Transformed) and op.derivative):
        return [], function, output
    names, moving = parameters(len(op.operands_of(case))), f"x{op.moving(case)[output]}"
    inner = f"lambda {moving}: {function}({names})" if "," in names else function
    for _ in range(op.derivative.order):
        inner = f"slope({inner})"
    lines = ["def slope(g):", f"    return lambda x: {_SLOPES[framework, op.derivative.reverse]}"]
    return lines, f"(lambda {names}: {inner}({moving}))", 0


def jax_calls(
    op: Op, case: Case, path: str, operands: Sequence[Array], output: int, name: str
) -> Iterator[list[str]]:
    """Each is a way to write it, and any may fail to show the fault."""
    arguments = parameters(len(operands))

    def call(function: str, at: int, staged: str = _PATHS[path]) -> str:
        return f"{name} = np.asarray(jax.tree.leaves({staged.format(f=function, arguments=arguments)})[{at}])"

    if op.stages_itself:
        return
    if plain := _plain(op, case):
        row = [one[0, ...] for one in operands] if rows_per_call(op) else operands
        lines, function, at = _transform(op, case, "jax", output)
        for definition in chain(public_call(*plain, len(operands)), traced_calls(program(*plain), row)):
            yield [*definition, *lines, call(function, at)]
    whole = program(op, case)
    for definition in chain([] if plain else traced_calls(whole, operands), exported_call(whole, operands)):
        yield [*definition, call("f", output)]


def torch_calls(
    runner: Any, op: Op, case: Case, path: str, operands: Sequence[Array], output: int, name: str
) -> Iterator[list[str]]:
    from opdiff.runners.torch_code import recorded_calls

    plain = _plain(op, case)
    tensors = list(map(runner.to_tensor, operands))
    definition, many = recorded_calls(runner.twin(*plain) if plain else runner.program(op, case), tensors)
    lines, function, at = _transform(op, case, "torch", output) if plain else ([], "f", output)
    device = ', device="cuda"' * tensors[0].is_cuda if tensors else ""
    given = [
        f"torch.tensor(x{at}.tolist(), dtype=torch.{dtype_of(one).name}{device})"
        + f".reshape(x{at}.shape)" * (not one.size)
        for at, one in enumerate(operands)
    ]
    function = f"torch.compile({function})" if path == "compile" else function
    yield [
        *definition,
        *lines,
        f"{name} = {function}({', '.join(given)})",
        *[f"{name} = {name}[{at}]"] * (at > 0 or (many and bool(plain) and not lines)),
    ]
