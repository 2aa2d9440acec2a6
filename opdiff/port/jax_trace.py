"""Running a JAX program one equation at a time in float64, in a form that can be run again with changes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.model import jaxprs
from opdiff.model.equation import is_storable, program_key, stored_form
from opdiff.model.functions import library_function, scope_of
from opdiff.model.source import ModelSource, named_values
from opdiff.model.traced import Traced
from opdiff.port import float64
from opdiff.port.literals import Literals
from opdiff.port.trace import Node, Output, Role, Trace
from opdiff.runners.cutting import cut_of
from opdiff.settings import Limits


@dataclass
class JaxTrace(Trace):
    steps: list[Callable[..., Array]] = field(default_factory=list)
    """For each node, its value from those of its inputs."""
    equations: dict[int, Any] = field(default_factory=dict)

    def give(self, arguments: dict[int, Array]) -> None:
        """Compute every node again, with other values for these arguments."""
        self.steps = [
            partial(np.asarray, arguments[at]) if at in arguments else step
            for at, step in enumerate(self.steps)
        ]
        for node, step in zip(self.nodes, self.steps, strict=True):
            node.value = step(*(self.nodes[earlier].value for earlier in node.inputs))

    def rerun(self, change: Callable[[int, list[Array]], Array]) -> list[Array]:
        """The outputs, with `change(place, operands)` giving the value of each node. No node is altered."""
        values: dict[int, Array] = {}
        kept = {output.node for output in self.outputs}
        for at, node in enumerate(self.nodes):
            values[at] = change(at, [values[earlier] for earlier in node.inputs])
            for earlier in set(node.inputs) - kept:
                if self.consumers[earlier][-1] == at:
                    del values[earlier]
        return [values[output.node] for output in self.outputs]


class _Place(NamedTuple):
    stack: tuple[str, ...] = ()
    scope: str = ""
    call: str = ""


def trace_jax(
    source: ModelSource,
    function: Any,
    arguments: tuple[Any, ...],
    scalars: Collection[float],
    limits: Limits,
    chip: str | None = None,
) -> JaxTrace:
    """`scalars` are those of the program that this one will be compared with. `chip` is one to preview."""
    traced = Traced.of(source, function, arguments)
    tracer = _Tracer(source, scalars, limits, chip or jax.default_backend())
    for name, value in named_values(function, arguments):
        tracer.name(name, value)
    with source.blamed("cannot be run"):
        # It waits for them, so that the run's memory is free before the trace takes its own.
        reals = jax.tree.flatten_with_path(jax.block_until_ready(traced.run(chip)))[0]
        names = jaxprs.opened(traced.jaxpr)[0].invars
        given = [
            tracer.leaf(one, name.aval, Role.ARGUMENT) for one, name in zip(traced.arrays, names, strict=True)
        ]
        ends = tracer.run(traced.jaxpr, given, _Place())
    for (path, real), at in zip(reals, ends, strict=True):
        tracer.trace.outputs.append(Output(f"output{jax.tree_util.keystr(path)}", at, stored_form(real)))
    return tracer.trace


def _address(value: Any) -> Any:
    """JAX wraps a NumPy array that a function holds, so its identity is lost."""
    return (
        id(value)
        if isinstance(value, jax.Array | float | np.generic)
        else (np.asarray(value).ctypes.data, value.shape)
    )


class _Tracer:
    def __init__(self, source: ModelSource, scalars: Collection[float], limits: Limits, chip: str) -> None:
        self._chip = chip
        self.trace, self._source = JaxTrace(platform=jax.default_backend(), limits=limits), source
        self._literals = Literals(scalars)
        self._names: dict[Any, str] = {}
        self._compiled: dict[Any, tuple[float64.Function, bool]] = {}
        self._places: dict[tuple[Any, _Place], _Place] = {}

    def name(self, name: str, value: Any) -> None:
        for path, leaf in jax.tree.flatten_with_path(value)[0]:
            if isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
                self._names.setdefault(_address(leaf), (name + jax.tree_util.keystr(path)).lstrip("."))

    def _add(self, node: Node, step: Callable[..., Array]) -> int:
        self.trace.steps.append(step)
        return self.trace.add(node)

    def leaf(self, given: Any, aval: Any, role: Role = Role.LITERAL) -> int:
        value = stored_form(jaxprs.as_array(given, aval))
        role, format = Role.ARGUMENT if value.size > 1 else role, value.dtype.name
        name = self._names.get(_address(given), "") if role is Role.ARGUMENT else ""
        if isinstance(given, float) and jaxprs.is_inexact(value):
            value = np.asarray(given, float64.wide_dtype(value.dtype))
        elif role is Role.LITERAL and value.size and jaxprs.is_inexact(value) and value.dtype.kind != "c":
            value = np.full(value.shape, self._literals.unrounded(float(value.flat[0]), DTYPES[format]))
            self.trace.scalars.update(value[np.isfinite(value)].tolist())
        return self._add(Node(role, role, (), value, format, name=name), lambda: value)

    def _move(self, op: str, inputs: Sequence[int], step: Callable[..., Array], place: _Place) -> int:
        operands = [self.trace.nodes[at] for at in inputs]
        value = step(*(one.value for one in operands))
        return self._add(Node(op, Role.MOVE, tuple(inputs), value, operands[0].format, place.stack), step)

    def run(self, program: Any, arguments: Sequence[int], outer: _Place) -> list[int]:
        return jaxprs.evaluate(program, arguments, partial(self._step, outer), self.leaf)

    def _place_of(self, equation: Any, outer: _Place) -> _Place:
        if (equation, outer) not in self._places:
            scope = "/".join(filter(None, [outer.scope, scope_of(equation)]))
            stack = tuple(self._source.stack_of(equation, outer.stack))
            # A function of the user's that a library calls, such as the body of a scan, starts anew.
            call = (outer.call if stack == outer.stack else "") or library_function(equation)
            self._places[equation, outer] = _Place(stack, scope, call)
        return self._places[equation, outer]

    def _step(self, outer: _Place, equation: Any, operands: list[int]) -> list[int]:
        name, params, place = equation.primitive.name, equation.params, self._place_of(equation, outer)
        values = [self.trace.nodes[at].value for at in operands]
        for literal in (self.trace.nodes[at] for at in operands):
            if literal.role is Role.LITERAL and not literal.stack:
                literal.stack, literal.call = place.stack, place.call
        if (inner := jaxprs.called(equation)) is not None:
            return self.run(inner, operands, place)
        if name == "cond":
            return self.run(params["branches"][int(values[0])], operands[1:], place)
        if name == "custom_linear_solve":
            return self.run(*jaxprs.solver(equation, operands), place)
        if name == "scan" and params["length"]:
            return self._scan(equation, operands, place)
        if name == "while" and not jaxprs.opened(params["cond_jaxpr"])[0].outvars[0].aval.ndim:
            return self._while(params, operands, place)
        if not equation.outvars:
            return []
        if not all(is_storable(one.aval) for one in (*equation.invars, *equation.outvars)):
            raise NotImplementedError(
                f"opdiff cannot follow {name} at {''.join(place.stack[:1])}, which is not on arrays"
            )
        function, results, is_rounded = self._evaluated(equation, values)
        role, ends = Role.MOVE if float64.is_move(equation) else Role.COMPUTE, []
        for number, (result, variable) in enumerate(zip(results, equation.outvars, strict=True)):
            node = Node(
                name, role, tuple(operands), result, _format_of(equation, variable.aval, self._chip), *place
            )
            node.is_random, node.is_rounded = name == "random_bits", is_rounded
            ends.append(self._add(node, partial(_result, function, number)))
            self.trace.equations[ends[-1]] = equation
        return ends

    def _evaluated(
        self, equation: Any, values: list[Array]
    ) -> tuple[float64.Function, Sequence[Array], bool]:
        """With its results, and whether it had to run in the real dtypes."""
        if function := float64.in_numpy(equation):
            return function, function(*values), False
        key = program_key(equation, [one.aval for one in equation.invars])
        if key not in self._compiled:
            try:
                results = (function := float64.in_xla(equation, wide=True))(*values)
                self._compiled[key] = function, False
                return function, results, False
            except Exception:
                self._compiled[key] = float64.in_xla(equation, wide=False), True
        function, is_rounded = self._compiled[key]
        return function, function(*values), is_rounded

    def _scan(self, equation: Any, operands: list[int], place: _Place) -> list[int]:
        fixed, carried = jaxprs.scan_counts(equation)
        order = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
        carry, rows = operands[fixed : fixed + carried], {}
        for at in order:
            sliced = [
                self._move(f"[{at}]", [one], partial(_row, at), place) for one in operands[fixed + carried :]
            ]
            results = self.run(equation.params["jaxpr"], [*operands[:fixed], *carry, *sliced], place)
            carry, rows[at] = results[:carried], results[carried:]
        columns = zip(*(rows[at] for at in sorted(rows)), strict=True)
        return [*carry, *(self._move("stack", column, _stack, place) for column in columns)]

    def _while(self, params: Any, operands: list[int], place: _Place) -> list[int]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[second:]
        while self.trace.nodes[self.run(params["cond_jaxpr"], [*operands[:first], *carry], place)[0]].value:
            carry = self.run(params["body_jaxpr"], [*operands[first:second], *carry], place)
        return carry


def _result(function: float64.Function, number: int, *operands: Array) -> Array:
    return function(*operands)[number]


def _row(at: int, array: Array) -> Array:
    return array[at, ...]


def _stack(*rows: Array) -> Array:
    return np.stack(list(map(float64.widened, rows)))


def _format_of(equation: Any, result: Any, chip: str) -> str:
    """Its result's dtype, or the narrower format to which a dot or a convolution cuts its operands."""
    name = "uint32" if jaxprs.is_key(result) else str(result.dtype.name)
    cut = cut_of(equation, chip) if name == "float32" else None
    return cut.format if cut and cut.products == 1 else name
