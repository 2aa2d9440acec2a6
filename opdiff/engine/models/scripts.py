"""Scripts that fail for as long as a model has a fault. They need no opdiff, and each is tried first."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from opdiff.checks.fusion import Fusion
from opdiff.checks.result import Symptom, Where
from opdiff.graph import Graph, Program
from opdiff.graph.jax.traced import as_function
from opdiff.graph.jax.transcript import Transcript, parameters
from opdiff.graph.source import ModelSource
from opdiff.judge import Fault
from opdiff.report import words
from opdiff.report.schema import Row
from opdiff.report.script import exit_unless, fits_a_script, script
from opdiff.runners.literals import number

_JAX_ANY_OP = """\
try:
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        f(arrays)
except FloatingPointError as error:
    raise SystemExit(f"nan: {error}") from error"""
_JAX_FLAT = """\
leaves, tree = jax.tree.flatten(tuple(args))
traced = (jax.Array, np.ndarray, np.generic, float)
arrays = {at: jnp.asarray(x) for at, x in enumerate(leaves) if isinstance(x, traced)}


def f(arrays):
    return jax.tree.leaves(fn(*tree.unflatten([arrays.get(at, x) for at, x in enumerate(leaves)])))

"""
_TORCH_ANY_OP = """\
def is_finite(values):
    leaves = torch.utils._pytree.tree_leaves(values)
    return all(torch.as_tensor(x).isfinite().all() for x in leaves if isinstance(x, torch.Tensor | float))


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        was_finite, result = is_finite([args, kwargs]), op(*args, **(kwargs or {}))
        if was_finite and not is_finite(result) and "empty" not in str(op):
            raise SystemExit(f"not finite: {op}")
        return result


with torch.compiler.set_stance("force_eager"), Watch():
    fn(*args)"""


@dataclass(frozen=True)
class Showing:
    """How a script can show the fault of one case."""

    case_id: str
    fault: Fault
    line: str
    symptoms: Sequence[Symptom]
    part: tuple[Graph, Symptom] | None = None
    """A few ops that show it without the model."""


def scripts_of(showings: Sequence[Showing], program: Program, seen_with: str) -> list[Row]:
    """The rounds of a loop and the layers of a model repeat a line's fault, and share its script."""
    written: dict[tuple[object, ...], tuple[str, bool]] = {}
    rows = []
    for one in showings:
        key = one.line, one.fault.cause, one.fault.diagnosis, repr(one.symptoms)
        if key not in written:
            texts = list(_WRITERS[program.framework](program).texts(one, seen_with))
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


def script_of_fusion(program: Program, fusion: Fusion, describe: Callable[[str], str]) -> Row:
    showing = Showing("", fusion.fault, fusion.place.line, [fusion.symptom], fusion.part)
    (row,) = scripts_of([showing], program, describe(program.framework))
    return {key: row[key] for key in ("script", "reproduces")}


@dataclass
class _Writer(ABC):
    """Its lines define `got`, or exit by themselves."""

    program: Any

    def texts(self, showing: Showing, seen_with: str) -> Iterator[str]:
        claim = f"{showing.line or 'The model'}: {showing.fault.diagnosis}, {words.detail(showing.fault)}."
        if showing.part and fits_a_script(operands := showing.part[0].given()):
            part, symptom = showing.part
            with suppress(NotImplementedError):
                lines = ["", "", *self.compiled(part, symptom.index), *_test(symptom)]
                yield script(claim, seen_with, self.options, operands, lines)
        for symptom in showing.symptoms:
            for lines in self.endings(symptom):
                test = [] if symptom.where is Where.ANY_OP else _test(symptom)
                yield script(
                    claim, seen_with, self.options, [], [*_loading(self.program.source), *lines, *test]
                )

    @property
    def options(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def compiled(self, part: Graph, index: tuple[int, ...]) -> list[str]:
        """For a few ops, whose operands are the NumPy arrays `x0`, `x1` and so on."""

    @abstractmethod
    def endings(self, symptom: Symptom) -> list[list[str]]:
        """The ways in which a script that has `fn` and `args` may show the symptom, the best first."""


class _JaxWriter(_Writer):
    @property
    def options(self) -> dict[str, Any]:
        return {"jax_enable_x64": True} if jax.config.values["jax_enable_x64"] else {}

    def compiled(self, part: Graph, index: tuple[int, ...]) -> list[str]:
        operands = part.given()
        function = Transcript(through_lax=True).of(lambda *arrays: as_function(part)(*arrays)[0], operands)
        return [*function, "", "", f"got = jax.jit(f)({parameters(len(operands))})[{index}].item()"]

    def endings(self, symptom: Symptom) -> list[list[str]]:
        return [[_JAX_FLAT, *lines] for lines in self._calls(symptom)]

    def _calls(self, symptom: Symptom) -> list[list[str]]:
        traced = self.program
        if symptom.where is Where.ANY_OP:
            return [[_JAX_ANY_OP]]
        if symptom.where is Where.GRADIENT:
            return [self._gradient(traced.places[symptom.number - len(traced.jaxpr.consts)], symptom.index)]
        if not traced.is_compiled and symptom.number >= len(jax.tree.leaves(traced.staged.out_info[0])):
            return []  # The function does not return what it took out of JAX.
        # Fusion may hide what goes wrong op by op.
        calls = ("jax.jit(f)", "f") if symptom.where is Where.OUTPUT else ("jax.jit(f)",)
        return [
            [f"got = np.asarray({call}(arrays)[{traced.kept[symptom.number]}])[{symptom.index}].item()"]
            for call in (calls if traced.is_compiled else ("f",))
        ]

    def _gradient(self, leaf: int, index: tuple[int, ...]) -> list[str]:
        """`leaf` counts all leaves of the arguments."""
        return [
            "def weighted_sum(x):",
            f"    outputs = list(map(jnp.asarray, f({{**arrays, {leaf}: x}})))",
            "    outputs += [part for y in outputs if jnp.iscomplexobj(y) for part in (y.real, y.imag)]",
            "    floats = [(at, y) for at, y in enumerate(outputs) if jnp.issubdtype(y.dtype, jnp.floating)]",
            "    terms = (y.ravel() * np.cos(np.arange(y.size) + at, dtype='f') for at, y in floats)",
            "    return sum(one.sum() for one in terms)",
            "",
            "",
            f"got = jax.jit(jax.grad(weighted_sum))(arrays[{leaf}])[{index}].item()",
        ]


class _TorchWriter(_Writer):
    def compiled(self, part: Graph, index: tuple[int, ...]) -> list[str]:
        from opdiff.graph.torch.transcript import source_of

        given = enumerate(part.given())
        tensors = [f"torch.tensor(x{at}.tolist(), dtype=torch.{one.dtype.name})" for at, one in given]
        return [*source_of(part), "", "", f"got = torch.compile(f)({', '.join(tensors)})[0][{index}].item()"]

    def endings(self, symptom: Symptom) -> list[list[str]]:
        taped = self.program
        if symptom.where is Where.ANY_OP:
            return [["", "", _TORCH_ANY_OP]]
        if symptom.where is Where.GRADIENT:
            return [self._gradient(taped.code_of_moving(symptom.number), symptom.index)]
        if not (output := taped.code_of_output(symptom.number)):
            return []
        call = f"output = {'torch.compile(fn)' if taped.compiles else 'fn'}(*args)"
        read = f"got = torch.as_tensor({output})[{symptom.index}].item()"
        eager = ['with torch.compiler.set_stance("force_eager"):', f"    {call}", read]
        return [[call, read], *([eager] if taped.is_compiled and symptom.where is Where.OUTPUT else [])]

    def _gradient(self, leaf: str, index: tuple[int, ...]) -> list[str]:
        return [
            f"x = {leaf}.requires_grad_()",
            "outputs = [y for y in torch.utils._pytree.tree_leaves(fn(*args)) if torch.is_tensor(y)]",
            "outputs += [part for y in outputs if y.is_complex() for part in (y.real, y.imag)]",
            "floats = [(at, y.flatten()) for at, y in enumerate(outputs) if y.is_floating_point()]",
            "total = sum((y * (torch.arange(len(y), device=y.device) + at).cos()).sum() for at, y in floats)",
            f"got = torch.autograd.grad(total, x)[0][{index}].item()",
        ]


_WRITERS: dict[str, type[_Writer]] = {"jax": _JaxWriter, "torch": _TorchWriter}


def _loading(source: ModelSource) -> list[str]:
    """These lines define `fn` and `args`."""
    if source.code is None:
        folder, maker = source.folder, f"importlib.import_module({source.place!a}).{source.function}"
    else:
        folder, maker = (
            os.path.dirname(source.place),
            f"runpy.run_path({source.place!a})[{source.function!a}]",
        )
    return [f"sys.path.insert(0, {folder!a})", f"fn, args = {maker}()"]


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
