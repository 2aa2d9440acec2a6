"""A user's JAX function as `jax.jit` sees it, or as one eager call ran it."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr

from opdiff.cases import Array, identical
from opdiff.graph import Evaluation, Graph, Node, Op, Output, Point, Program, Slopes, wide_dtype
from opdiff.graph.jax import eager, jaxprs
from opdiff.graph.jax.ahead import Compiler
from opdiff.graph.jax.build import Builder
from opdiff.graph.jax.constants import Constants, address_of
from opdiff.graph.jax.op import Compiled, EquationOp, JaxprOp, is_repeatable, key_of
from opdiff.graph.jax.slopes import JaxSlopes, WithoutRules
from opdiff.graph.jax.wide import Widening
from opdiff.graph.op import Export
from opdiff.graph.program import TAKEN_OUT, recorded_for
from opdiff.graph.source import ModelSource, named_values
from opdiff.runners.jax_export import export_or_reason, load
from opdiff.runners.jit_cache import uncached
from opdiff.runners.preview import evaluated, rewritten

_MOST_CONSTANT_BYTES = 1 << 23
_LARGE_BYTES = 1 << 26
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"xla_allow_excess_precision": False},
    {"xla_disable_hlo_passes": "algsimp"},
    {"xla_disable_hlo_passes": "fusion"},
)
_NEEDS_A_VALUE = (TypeError, IndexError)
"""JAX's errors for a value that is needed while tracing are among these."""
_TRACED = jax.Array | np.ndarray | np.generic | float


@dataclass
class Traced(Program):
    framework, most_trials = "jax", 48
    source: ModelSource
    function: Any
    arguments: tuple[Any, ...]
    staged: Any
    """What `jax.jit` has traced. It takes `arrays`."""
    arrays: list[Any]
    """The arrays and floats among the arguments. The other leaves are passed as they are."""
    places: list[int]
    """The position of each of those among all of the leaves."""
    names: list[str]
    constants: Constants
    eager_outputs: list[Any] | None = None
    """For a function that cannot be jitted, what its one call gave."""

    def __post_init__(self) -> None:
        self.is_compiled, self.platform = self.eager_outputs is None, jax.default_backend()
        self.scalars, self.is_eager = self.constants.scalars, not self.is_compiled
        self._compiled_export: Callable[[], Any] | None = None
        self._export: Export | None = None
        self._compiled: Callable[[], Any] | None = None
        self.builder = Builder(self.source, self.constants)
        self.kept = [at for at, one in enumerate(self.jaxpr.out_avals) if jaxprs.is_storable(one)]
        """The position of each of the graph's outputs among the function's, which may not all be arrays."""

    @classmethod
    def of(
        cls,
        source: ModelSource,
        function: Any,
        arguments: tuple[Any, ...],
        scalars: Collection[float] | None = None,
    ) -> "Traced":
        """If it will be compared with another program, `scalars` are those known of that."""
        leaves, structure = jax.tree.flatten(arguments)
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, _TRACED)]

        def of_arrays(*arrays: Any) -> Any:
            given = dict(zip(places, arrays, strict=True))
            return function(
                *jax.tree.unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
            )

        arrays, call = [leaves[at] for at in places], None
        with source.blamed("cannot be traced"):
            try:
                staged = jax.jit(of_arrays).trace(*arrays)
            except _NEEDS_A_VALUE:
                call = eager.EagerCall(of_arrays, arrays)
                staged = jax.jit(partial(call.again, scalars is None)).trace(*arrays)
        named = [_leaves_by_path(*pair) for pair in named_values(function, arguments)]
        paths = [path for some in named[: len(arguments)] for path, _ in some]
        held = (
            pair for some in reversed(named) for pair in some if isinstance(pair[1], jax.Array | np.ndarray)
        )
        constants = Constants(scalars or (), {address_of(leaf): path for path, leaf in held}, call)
        if call is None:
            constants.learn(staged.jaxpr, partial(_traced_again, of_arrays, staged.jaxpr))
        outputs = jax.tree.leaves([call.result, call.taken_out]) if call else None
        return cls(
            source,
            function,
            arguments,
            staged,
            arrays,
            places,
            [paths[at] for at in places],
            constants,
            outputs,
        )

    @property
    def jaxpr(self) -> Any:
        return self.staged.jaxpr

    @property
    def path(self) -> str:
        return "jit"

    @property
    def is_repeatable(self) -> bool:
        return self.is_compiled and is_repeatable(self.jaxpr.eqns)

    def on_arguments(self, recorded: Sequence[Array]) -> tuple[Program, list[bool]] | None:
        avals = self.jaxpr.in_avals
        ours = list(map(jaxprs.on_host, self.arrays, avals))
        if (theirs := recorded_for(ours, recorded)) is None:
            return None
        changed = [not identical(*pair) for pair in zip(ours, theirs, strict=True)]
        arrays = [
            jaxprs.from_bits(theirs[at], avals[at]) if changed[at] else one
            for at, one in enumerate(self.arrays)
        ]
        return replace(self, arrays=arrays), changed

    def on(self, arguments: tuple[Any, ...]) -> Program:
        return Traced.of(self.source, self.function, arguments)

    def graph(self) -> Graph:
        with self.source.blamed("cannot be traced"):
            graph = self.builder.graph(self.jaxpr, self.arrays, self.names)
        returned, taken_out = (self.staged.out_info, []) if self.is_compiled else self.staged.out_info
        names = [*_leaves_by_path("output", returned), *_leaves_by_path(TAKEN_OUT, taken_out)]
        graph.outputs = [Output(node, names[at][0]) for node, at in zip(graph.ends, self.kept, strict=True)]
        graph.program = self
        return graph

    # Running it whole.

    def outputs(self, chip: str | None = None) -> list[Array]:
        if chip:
            return self._on_host(evaluated(rewritten(self.jaxpr, chip), self.arrays))
        return self._on_host(self.eager_outputs or jax.tree.leaves(self._executable()(*self.arrays)))

    def _on_host(self, outputs: Sequence[Any]) -> list[Array]:
        return [jaxprs.on_host(outputs[at], self.jaxpr.out_avals[at]) for at in self.kept]

    def compile_ahead(self, graph: Graph, compiler: Compiler, runs_export: bool) -> None:
        for op in dict.fromkeys(node.op for node in graph.walk()):
            if isinstance(op, EquationOp) and op.is_on_arrays and op.is_repeatable and op.result_types:
                with suppress(Exception):
                    op.compile_ahead(compiler)
        # Beside large outputs, such as a gradient's, the run needs the memory.
        outputs = (self.jaxpr.out_avals[at] for at in self.kept)
        if sum(one.size * one.dtype.itemsize for one in outputs) > _LARGE_BYTES:
            return
        with suppress(Exception):
            if self.is_compiled and not self._holds_weights:
                self._compiled = compiler.ahead(self.staged.lower())
            if runs_export and (artifact := self.exported(graph)[0]) is not None:
                call = load(artifact.tobytes())
                self._compiled_export = compiler.ahead(
                    jax.jit(lambda *arrays: call(*arrays)).lower(*graph.given())
                )

    def outputs_of_export(self, graph: Graph) -> list[Array] | None:
        return (
            list(map(np.asarray, self._compiled_export()(*graph.given()))) if self._compiled_export else None
        )

    def forget_compiled(self) -> None:
        for op in self.builder.ops.values():
            op.compile_ahead(None)

    def _executable(self) -> Any:
        if self._compiled is None:
            with uncached() if self._holds_weights else nullcontext():
                executable = self.staged.lower().compile()
            self._compiled = lambda: executable
        return self._compiled()

    @property
    def _holds_weights(self) -> bool:
        """Whether it has large constants, of which the compiler makes copies."""
        return (
            sum(getattr(one, "nbytes", 0) for one in jaxprs.opened(self.jaxpr).consts) > _MOST_CONSTANT_BYTES
        )

    def with_other_options(self) -> Iterator[tuple[str, list[Array]]]:
        for options in _OPTIONS:
            try:
                outputs = self.staged.lower().compile(options)(*self.arrays)
            except jax.errors.JaxRuntimeError:  # This backend or version does not have the option.
                continue
            yield f"jax.jit(..., compiler_options={options})", self._on_host(jax.tree.leaves(outputs))

    def compiled_together(self, part: Graph, barriers: Collection[Node] = ()) -> list[Array]:
        return list(map(np.asarray, jax.jit(as_function(part, barriers))(*part.given())))

    def barrier_after(self, op: str) -> str:
        return f"jax.lax.optimization_barrier on the result of {op}"

    def slopes(
        self, op: Op | None, point: Point, moving: Sequence[int], without: Collection[Op] = ()
    ) -> Slopes:
        if not self.is_compiled:
            raise NotImplementedError("it only runs eagerly")
        dropped = {key_of(one.equation) for one in without if isinstance(one, EquationOp)}
        whole = JaxprOp(self.jaxpr, Widening(), takes_constants=True)
        bind = (lambda operands: WithoutRules(dropped).run(*whole.split(operands))) if dropped else None
        function = partial((op if isinstance(op, EquationOp) else whole).on_bits, bind=bind)
        return JaxSlopes(function, point, moving, self.builder)

    def exported(self, graph: Graph) -> Export:
        jaxpr, constants = jaxprs.opened(self.jaxpr)
        whole = JaxprOp(jaxprs.Opened(_without_prints(jaxpr), constants), Widening(), takes_constants=True)
        self._export = self._export or export_or_reason(
            lambda *arrays: [one for at, one in enumerate(whole.on_bits(*arrays)) if at in self.kept],
            graph.given(),
        )
        return self._export


def as_function(part: Graph, barriers: Collection[Node] = ()) -> Callable[..., list[Any]]:
    """A graph of equations as a function of its parameters, which JAX can trace."""
    return lambda *operands: _Staging(barriers).run(part, operands)


class _Staging(Evaluation):
    def __init__(self, barriers: Collection[Node]) -> None:
        super().__init__(False, {}, None)
        self._barriers = barriers

    def compute(self, node: Node, operands: list[Any]) -> list[Any]:
        results = node.op.on_bits(*operands) if isinstance(node.op, Compiled) else node.op.real(operands)
        return list(lax.optimization_barrier(results)) if node in self._barriers else results


def _traced_again(function: Callable[..., Any], program: Any, is_wide: bool) -> Any:
    avals = [name.aval for name in jaxprs.opened(program).jaxpr.invars]
    widen = wide_dtype if is_wide else lambda dtype: dtype
    try:
        with warnings.catch_warnings(action="ignore"), jax.enable_x64(True) if is_wide else nullcontext():
            types = [
                jax.ShapeDtypeStruct(one.shape, widen(one.dtype), weak_type=one.weak_type) for one in avals
            ]
            return (
                jax.jit(partial(function)).trace(*types).jaxpr
            )  # JAX has no trace of a new function to reuse.
    except Exception:  # It need not work in another dtype. Its constants then count as rounded.
        return None


def _leaves_by_path(name: str, tree: Any) -> list[tuple[str, Any]]:
    try:
        leaves = jax.tree.flatten_with_path(tree)[0]
    except (TypeError, ValueError):  # A global of the function's need not be a pytree.
        return []
    return [((name + jax.tree_util.keystr(keys)).lstrip("."), leaf) for keys, leaf in leaves]


def _without_prints(program: Any) -> Any:
    """A program that prints cannot be exported. This also takes any parameter of an equation."""
    if type(program) is tuple:
        return tuple(map(_without_prints, program))
    if not (isinstance(program, Jaxpr | ClosedJaxpr) and program.effects):
        return program
    jaxpr, constants = jaxprs.opened(program)
    if isinstance(program, ClosedJaxpr) and ClosedJaxpr is not Jaxpr:
        return ClosedJaxpr(_without_prints(jaxpr), constants)

    def others(effects: Any) -> Any:
        return type(effects)(one for one in effects if not jaxprs.is_print(one))

    equations = [
        one.replace(
            params={key: _without_prints(value) for key, value in one.params.items()},
            effects=others(one.effects),
        )
        for one in jaxpr.eqns
        if one.primitive.name not in jaxprs.PRINTS
    ]
    return jaxpr.replace(eqns=equations, effects=others(jaxpr.effects))
