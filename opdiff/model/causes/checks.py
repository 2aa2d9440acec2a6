"""Scripts that load the user's model and fail for as long as it has a fault. They need no opdiff."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdiff.cases import widen
from opdiff.model.causes.run import Element, Run
from opdiff.model.source import ModelSource
from opdiff.scripts.literals import number
from opdiff.scripts.script import exit_unless

Lines = list[str]
_CALLS = ("jax.jit(f)", "f")
"""Fusion may hide what goes wrong op by op."""
FINITE = exit_unless("np.isfinite(got)", "not finite: {got}")
FLOATING_POINT_ERROR = [
    "try:",
    "    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):",
    "        f(arrays)",
    "except FloatingPointError as error:",
    '    raise SystemExit(f"nan: {error}") from error',
]


def loading(source: ModelSource) -> Lines:
    """These define `arrays`, and `f` as the model's flat outputs for them."""
    if source.code is None:
        folder, maker = source.folder, f"importlib.import_module({source.place!a}).{source.function}"
    else:
        folder, maker = (
            os.path.dirname(source.place),
            f"runpy.run_path({source.place!a})[{source.function!a}]",
        )
    return [
        f"sys.path.insert(0, {folder!a})",
        f"fn, args = {maker}()",
        "leaves, tree = jax.tree.flatten(tuple(args))",
        "traced = (jax.Array, np.ndarray, np.generic, float)",
        "arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, traced)}",
        "",
        "",
        "def f(arrays):",
        "    return jax.tree.leaves(fn(*tree.unflatten([arrays.get(at, x) for at, x in enumerate(leaves)])))",
        "",
        "",
    ]


def of_output(run: Run, element: Element) -> list[Lines]:
    value = run.outputs[element.output]
    real, right = (widen(one[(*element.place, ...)]) for one in (value.real, value.best))
    check = near(right, abs(real - right) / 2) if np.isfinite(real) else FINITE
    return [
        [f"got = np.asarray({call}(arrays)[{element.output}])[{element.place}].item()", *check]
        for call in _CALLS
    ]


def near(right: object, slack: Any) -> Lines:
    return [
        f"right = {number(right)}  # In float64.",
        *exit_unless(f"abs(got - right) <= {float(slack)!r}", "{got}, should be {right}"),
    ]


def of_gradient(leaf: int, index: Sequence[int]) -> Lines:
    """These define `got`. `leaf` counts all leaves of the arguments. The weights are `slopes.weights`."""
    return [
        "def weighted_sum(x):",
        f"    outputs = list(map(jnp.asarray, f({{**arrays, {leaf}: x}})))",
        "    outputs += [part for y in outputs if jnp.iscomplexobj(y) for part in (y.real, y.imag)]",
        "    floats = [(at, y) for at, y in enumerate(outputs) if jnp.issubdtype(y.dtype, jnp.floating)]",
        "    return sum((y.ravel() * np.cos(np.arange(y.size) + at, dtype='f')).sum() for at, y in floats)",
        "",
        "",
        f"got = jax.jit(jax.grad(weighted_sum))(arrays[{leaf}])[{tuple(index)}].item()",
    ]
