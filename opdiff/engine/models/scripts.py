"""Scripts that fail for as long as a model has a fault. They need no opdiff, and each is tried first."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import jax

from opdiff.checks.result import Symptom, Where
from opdiff.graph import Graph
from opdiff.graph.jax.traced import Traced, as_function
from opdiff.graph.jax.transcript import Transcript, parameters
from opdiff.graph.source import ModelSource
from opdiff.judge import Fault
from opdiff.report import words
from opdiff.report.schema import Row
from opdiff.report.script import exit_unless, fits_a_script, script
from opdiff.runners.literals import number

_ANY_OP = [
    "try:",
    "    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):",
    "        f(arrays)",
    "except FloatingPointError as error:",
    '    raise SystemExit(f"nan: {error}") from error',
]


@dataclass(frozen=True)
class Showing:
    """How a script can show the fault of one case."""

    case_id: str
    fault: Fault
    line: str
    symptoms: Sequence[Symptom]
    part: tuple[Graph, Symptom] | None = None
    """A few ops that show it without the model."""


def scripts_of(showings: Sequence[Showing], traced: Traced, seen_with: str) -> list[Row]:
    """The rounds of a loop and the layers of a model repeat a line's fault, and share its script."""
    written: dict[tuple[object, ...], tuple[str, bool]] = {}
    rows = []
    for one in showings:
        key = one.line, one.fault.cause, one.fault.diagnosis, repr(one.symptoms)
        if key not in written:
            texts = list(_texts(one, traced, seen_with))
            failing = next(filter(_fails, texts), "")
            written[key] = failing or next(iter(texts), ""), bool(failing)
        text, reproduces = written[key]
        rows.append(
            {
                "case_id": one.case_id,
                "verdict": str(one.fault.diagnosis),
                "script": text,
                "reproduces": reproduces,
            }
        )
    return rows


def _texts(showing: Showing, traced: Traced, seen_with: str) -> Iterator[str]:
    claim = f"{showing.line or 'The model'}: {showing.fault.diagnosis}, {words.detail(showing.fault)}."
    options = {"jax_enable_x64": True} if jax.config.values["jax_enable_x64"] else {}
    if showing.part and fits_a_script(operands := showing.part[0].given()):
        part, symptom = showing.part
        with suppress(NotImplementedError):
            function = Transcript(through_lax=True).of(
                lambda *arrays: as_function(part)(*arrays)[0], operands
            )
            call = f"got = jax.jit(f)({parameters(len(operands))})[{symptom.index}].item()"
            yield script(
                claim, seen_with, options, operands, ["", "", *function, "", "", call, *_test(symptom)]
            )
    for lines in (lines for symptom in showing.symptoms for lines in _endings(symptom, traced)):
        yield script(claim, seen_with, options, [], [*_loading(traced.source), *lines])


def _loading(source: ModelSource) -> list[str]:
    """These lines define `arrays`, and `f` as the model's flat outputs for them."""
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
        "arrays = {at: jnp.asarray(x) for at, x in enumerate(leaves) if isinstance(x, traced)}",
        "",
        "",
        "def f(arrays):",
        "    return jax.tree.leaves(fn(*tree.unflatten([arrays.get(at, x) for at, x in enumerate(leaves)])))",
        "",
        "",
    ]


def _endings(symptom: Symptom, traced: Traced) -> list[list[str]]:
    """The ways in which a script that has loaded the model may show the symptom, the best first."""
    if symptom.where is Where.ANY_OP:
        return [_ANY_OP]
    if symptom.where is Where.GRADIENT:
        leaf = traced.places[symptom.number - len(traced.jaxpr.consts)]
        return [[*_gradient(leaf, symptom.index), *_test(symptom)]]
    if not traced.is_compiled and symptom.number >= len(jax.tree.leaves(traced.staged.out_info[0])):
        return []  # The function does not return what it took out of JAX.
    # Fusion may hide what goes wrong op by op.
    calls = ("jax.jit(f)", "f") if symptom.where is Where.OUTPUT else ("jax.jit(f)",)
    output = traced.kept[symptom.number]
    return [
        [f"got = np.asarray({call}(arrays)[{output}])[{symptom.index}].item()", *_test(symptom)]
        for call in (calls if traced.is_compiled else ("f",))
    ]


def _gradient(leaf: int, index: tuple[int, ...]) -> list[str]:
    """These lines define `got`. `leaf` counts all leaves of the arguments."""
    return [
        "def weighted_sum(x):",
        f"    outputs = list(map(jnp.asarray, f({{**arrays, {leaf}: x}})))",
        "    outputs += [part for y in outputs if jnp.iscomplexobj(y) for part in (y.real, y.imag)]",
        "    floats = [(at, y) for at, y in enumerate(outputs) if jnp.issubdtype(y.dtype, jnp.floating)]",
        "    return sum((y.ravel() * np.cos(np.arange(y.size) + at, dtype='f')).sum() for at, y in floats)",
        "",
        "",
        f"got = jax.jit(jax.grad(weighted_sum))(arrays[{leaf}])[{index}].item()",
    ]


def _test(symptom: Symptom) -> list[str]:
    if symptom.right is None:
        return exit_unless("np.isfinite(got)", "not finite: {got}")
    test = exit_unless(f"abs(got - right) <= {float(symptom.slack)!r}", "{got}, should be {right}")
    return [f"right = {number(symptom.right)}  # In float64.", *test]


def _fails(text: str) -> bool:
    """Run it in this process, which holds the device."""
    try:
        exec(compile(text, "repro.py", "exec"), {})
    except SystemExit:
        return True
    except Exception:  # It runs the user's code. The finding then says that its script does not reproduce it.
        return False
    return False
