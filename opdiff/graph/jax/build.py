"""A jaxpr as a graph. Plain calls are inlined, and any other equation that holds a program gets a body."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import DTYPES
from opdiff.graph import UNWRITTEN, Branch, Call, Control, Given, Graph, Op, Output, Place, Role, Scan, While
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.constants import Constants
from opdiff.graph.jax.inside import program_inside
from opdiff.graph.jax.op import EquationOp, JaxprOp, key_of
from opdiff.graph.jax.places import is_jax_s_own_stop, place_of
from opdiff.graph.jax.references import without_references
from opdiff.graph.jax.wide import Widening
from opdiff.graph.source import ModelSource


class Builder:
    """The graphs that one builder makes share their ops, and so what is compiled for those."""

    def __init__(self, source: ModelSource, constants: Constants) -> None:
        self._source, self._constants, self._widening = source, constants, Widening(constants.exact)
        self.ops: dict[Any, EquationOp] = {}

    def graph(self, program: Any, arguments: Sequence[Any], names: Sequence[str] = ()) -> Graph:
        """The graph of a whole program on these arguments. Its constants are parameters too."""
        graph, (jaxpr, constants) = Graph(), jaxprs.opened(program)
        graph.held, graph.whole = len(constants), JaxprOp(program, self._widening, takes_constants=True)
        graph.parameters = [
            self._leaf(graph, one, name.aval) for one, name in zip(constants, jaxpr.constvars, strict=True)
        ]
        for at, (one, name) in enumerate(zip(arguments, jaxpr.invars, strict=True)):
            exact = np.asarray(one) if isinstance(one, float) else None
            op = Given("argument", Role.ARGUMENT, value=jaxprs.on_host(one, name.aval), exact=exact)
            graph.parameters += graph.add(op, (), [_dtype_of(name.aval)], Place())
            graph.nodes[-1].name = names[at] if names else ""
        held = [_Placed(at) for at in graph.parameters[: graph.held]]
        if (plain := without_references(program)) is not None:
            ends = self._inline(graph, Place(), plain, graph.parameters)
        else:
            ends = self._inline(graph, Place(), jaxprs.Opened(jaxpr, held), graph.parameters[graph.held :])
        graph.outputs = [
            Output(at) for at, name in zip(ends, jaxpr.outvars, strict=True) if jaxprs.is_storable(name.aval)
        ]
        graph.mark_live()
        return graph

    def _body(
        self, place: Place, program: Any, names: Sequence[Any] = (), taken: Sequence[int] = ()
    ) -> Graph:
        """With `names`, its parameters are those variables, of which the program gets the `taken` ones."""
        graph = Graph()
        for name in names or jaxprs.opened(program).jaxpr.invars:
            graph.parameters += graph.add(Op("parameter", Role.ARGUMENT), (), [_dtype_of(name.aval)], place)
        graph.outputs = list(map(Output, self._inline(graph, place, program, taken or graph.parameters)))
        return graph

    def _loop_body(self, place: Place, program: Any) -> Graph:
        return replace(self._body(place, program), whole=JaxprOp(program, self._widening))

    def _inline(self, graph: Graph, outer: Place, program: Any, arguments: Sequence[int]) -> list[int]:
        return jaxprs.evaluate(
            program, arguments, partial(self._step, graph, outer), partial(self._leaf, graph)
        )

    def _leaf(self, graph: Graph, value: Any, aval: Any) -> int:
        if isinstance(value, _Placed):
            return int(value)
        (at,) = graph.add(self._constants.given(value, aval), (), [_dtype_of(aval)], Place())
        graph.nodes[at].name = self._constants.name_of(value)
        return at

    def _step(self, graph: Graph, outer: Place, equation: Any, operands: list[int]) -> list[int]:
        place = place_of(equation, outer, self._source)
        for node in (graph.nodes[at] for at in operands):
            if node.role is Role.LITERAL and not node.place.stack:
                node.place = place
        if (inner := jaxprs.called(equation)) is not None and not jaxprs.has_custom_rule(equation):
            return self._inline(graph, place, inner, operands)
        dtypes = [_dtype_of(one.aval) for one in equation.outvars]
        if equation.primitive.name == "reduce_precision":
            dtypes = [_format_of(dtypes[0], **equation.params)]
        if place.module.endswith(UNWRITTEN):
            (value,) = self._op(equation).real([graph.nodes[at].op.real([])[0] for at in operands])
            return graph.add(Given(UNWRITTEN, Role.LITERAL, value=value), (), dtypes, place)
        control = self._control(equation, place)
        if control:
            control.has_effects = jaxprs.has_effects(equation)
        return graph.add(control or self._op(equation), operands, dtypes, place)

    def _op(self, equation: Any) -> EquationOp:
        stops = equation.primitive.name == "stop_gradient" and not is_jax_s_own_stop(equation)
        if (key := (key_of(equation), stops)) not in self.ops:
            self.ops[key] = EquationOp(equation, self._widening)
            self.ops[key].stops_gradient = stops
        return self.ops[key]

    def _control(self, equation: Any, place: Place) -> Control | None:
        name, params = equation.primitive.name, equation.params
        body: Callable[..., Graph] = partial(self._body, place)
        if name == "cond":
            return Branch(name, bodies=list(map(body, params["branches"])))
        if name == "scan" and params["length"]:
            (fixed, carried), bodies = jaxprs.scan_counts(equation), [self._loop_body(place, params["jaxpr"])]
            return Scan(
                name,
                bodies=bodies,
                fixed=fixed,
                carried=carried,
                length=params["length"],
                reverse=params["reverse"],
            )
        if name == "while":
            bodies = [self._loop_body(place, params[key]) for key in ("body_jaxpr", "cond_jaxpr")]
            fixed, tested = params["body_nconsts"], params["cond_nconsts"]
            return While(name, bodies=bodies, fixed=fixed, carried=len(equation.outvars), tested=tested)
        if name == "custom_linear_solve":
            solver, taken = jaxprs.solver(equation, range(len(equation.invars)))
            return Call(
                name, bodies=[body(solver, equation.invars, taken)], whole=self._op(equation), has_rule=True
            )
        if (inner := jaxprs.called(equation)) is not None:
            name = str(jaxprs.opened(inner).jaxpr.debug_info.func_name)
            return Call(name, bodies=[body(inner)], whole=self._op(equation), has_rule=True)
        if (inner := program_inside(equation)) is not None:
            return Call(name, bodies=[body(inner)], whole=self._op(equation), is_kernel=True)
        return None


class _Placed(int):
    """A constant that has its node already."""


def _dtype_of(aval: Any) -> str:
    return "uint32" if jaxprs.is_key(aval) else aval.dtype.name if jaxprs.is_storable(aval) else ""


def _format_of(dtype: str, mantissa_bits: int, **_: Any) -> str:
    """The widest dtype that keeps no more bits than a `reduce_precision` does."""
    names = dtype, "float32", "float16", "bfloat16", "float8_e4m3fn"
    return next((one for one in names if DTYPES[one].precision <= mantissa_bits + 1), "float8_e5m2")
