"""A user's PyTorch function. Each call of it, taped or plain, starts from the state in which it was found."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from opdiff.cases import Array, dtype_of, identical, widen
from opdiff.graph import Given, Graph, Node, Op, Output, Point, Program, Role, Slopes, is_float
from opdiff.graph.op import Export
from opdiff.graph.program import CHANGED, TAKEN_OUT, TRAINED, recorded_for
from opdiff.graph.reach import reachable
from opdiff.graph.source import ModelSource, named_values
from opdiff.graph.torch.attention import unfused_attention
from opdiff.graph.torch.geometry import to_numpy
from opdiff.graph.torch.leaves import leaves_of, outputs_of
from opdiff.graph.torch.memory import Originals
from opdiff.graph.torch.op import default_dtype
from opdiff.graph.torch.slopes import GradientTape, TorchSlopes, call_of
from opdiff.graph.torch.state import finish_lazy_modules, left_as_found
from opdiff.graph.torch.steered import SteeredTape
from opdiff.graph.torch.stored import exported_graph
from opdiff.graph.torch.tape import Tape
from opdiff.graph.torch.transcript import function_of, tensor_of

_OPTIONS = ({"emulate_precision_casts": True}, {"pattern_matcher": False})
_PADDED = "its TransformerEncoder ran without nested tensors, which opdiff cannot follow"
_DRAWS = "the compiled program drew eager's random numbers, and not the compiler's own"


class Effect(NamedTuple):
    """An array that a call leaves behind in one of the user's objects."""

    name: str
    code: str
    """The expression that gives its tensor, from `fn` and `args`."""
    tensor: Any
    is_gradient: bool

    def now(self) -> Any:
        return self.tensor.grad if self.is_gradient else self.tensor


class Taped(Program):
    framework, most_trials = "torch", 8

    def __init__(
        self,
        source: ModelSource,
        function: Any,
        arguments: tuple[Any, ...],
        others: Collection[float] | None,
        compiles: bool,
    ) -> None:
        """If it will be compared with another program, `others` are the scalars known of that."""
        self.source, self._function, self.arguments = source, function, arguments
        self._others, self.compiles, self._originals = others, compiles, Originals()
        self._default_dtype, self._has_gradients = torch.get_default_dtype(), torch.is_grad_enabled()
        self._plain = torch.compile(function) if compiles else function
        self._reached = list(reachable(function, arguments))
        with source.blamed("cannot be run"):
            if finish_lazy_modules(self._objects, self._call):
                self._reached = list(reachable(function, arguments))
        self.effects: list[Effect] | None = None
        """They are known after the first tape."""
        self._tensors: dict[Graph, list[Any]] = {}
        """For each graph, the tensors behind its parameters."""
        self._items: Sequence[Array] = ()
        """The floats that it takes out of tensors and computes with in Python."""
        self._draws = False
        self.notes = [_PADDED] if self._encoders else []

    @property
    def path(self) -> str:
        return "compile" if self.is_compiled else "eager"

    @property
    def is_repeatable(self) -> bool:
        return True

    @property
    def _objects(self) -> list[Any]:
        return [value for _, value in self._reached]

    @property
    def _encoders(self) -> list[Any]:
        encoders = (one for one in self._objects if isinstance(one, torch.nn.TransformerEncoder))
        return [one for one in encoders if getattr(one, "use_nested_tensor", False) and not one.training]

    def _call(self) -> Any:
        return self._function(*self.arguments)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        with left_as_found(self._objects), default_dtype(self._default_dtype), ExitStack() as stack:
            torch.set_grad_enabled(self._has_gradients)
            stack.callback(self._originals.restore)
            for encoder in self._encoders:
                encoder.use_nested_tensor = False
            yield

    # Taping it.

    def graph(self) -> Graph:
        return self._graph

    @cached_property
    def _graph(self) -> Graph:
        return self._taped(Tape(self.source, self._originals))

    def unfused(self) -> Graph:
        with unfused_attention():
            return self._taped(Tape(self.source, self._originals))

    def steered(self, exact: Callable[[Array], Array | None]) -> Graph:
        with unfused_attention():
            return self._taped(SteeredTape(self.source, self._originals, exact))

    def _taped(self, tape: Tape, moving: Sequence[Any] = ()) -> Graph:
        for name, value in named_values(self._function, self.arguments):
            tape.name(name, value)
        for module in self._outermost_modules():
            tape.places.name(module)
            tape.name("", module)
        with self.source.blamed("cannot be run"), self._undone():
            for tensor in moving:
                torch.set_grad_enabled(True)
                tensor.requires_grad_()
            gradients = {id(one): one.grad for _, one in self._leaves()}
            result = tape.run(self._call)
            returned = list(outputs_of("output", result, set()))
            if self.effects is None:
                self.effects = list(self._effects(tape, gradients, [one for _, one in returned]))
            for name, value in (*returned, *((one.name, one.now()) for one in self.effects)):
                tape.add_output(name, value)
        return self._finished(tape, moving)

    def _finished(self, tape: Tape, moving: Sequence[Any]) -> Graph:
        graph, tensors = tape.graph, tape.memory.tensors
        if tape.uses_items and self._others is None:
            self._items = [value for _, value in tape.items.values()]
            graph.outputs += [
                Output(node, f"{TAKEN_OUT}[{at}]") for at, (node, _) in enumerate(tape.items.values())
            ]
        # The arguments come last and by name, so that another version of PyTorch has them in the same order.
        moves = {at: any(tensors[at] is one for one in moving) for at in graph.parameters}
        graph.parameters.sort(key=lambda at: (moves[at], graph.nodes[at].name))
        graph.held = sum(not (moves[at] if moving else graph.nodes[at].name) for at in graph.parameters)
        self._tensors[graph] = [tensors[at] for at in graph.parameters]
        self.scalars = tape.scalars | _written_numbers(graph, tensors, self._others or ())
        self.is_compiled = self.compiles or tape.places.has_compiled
        self.platform = "gpu" if any(one.is_cuda for one in tensors.values()) else "cpu"
        self._draws = any(one.op.is_random for one in graph.nodes)
        self.notes = list(
            dict.fromkeys([*self.notes, *([_DRAWS] if self._draws and self.is_compiled else [])])
        )
        graph.program = self
        graph.mark_live()
        return graph

    def _outermost_modules(self) -> list[Any]:
        modules = [one for one in self._objects if isinstance(one, torch.nn.Module)]
        inner = {id(child) for one in modules for child in one.children()}
        return [one for one in modules if id(one) not in inner]

    def _leaves(self) -> list[tuple[str, Any]]:
        tensors = ((code, one) for code, one in self._reached if isinstance(one, torch.Tensor))
        return [(code, one) for code, one in tensors if one.is_leaf and one.layout is torch.strided]

    def _effects(self, tape: Tape, gradients: dict[int, Any], returned: Sequence[Any]) -> Iterator[Effect]:
        """The arguments and weights that it has written to, and their gradients, unless it returns them."""
        arrays = [to_numpy(one) for one in returned if isinstance(one, torch.Tensor)]
        for code, tensor in self._leaves():
            if not (name := tape.names.get(tensor.data_ptr())):
                continue
            found = []
            if is_written := tensor in self._originals:
                kind = TRAINED if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad else CHANGED
                found.append(Effect(f"{kind}.{name}", code, tensor, False))
            grad = tensor.grad if tensor.grad is not None and tensor.grad.layout is torch.strided else None
            # The update of a weight stands for its gradient.
            if (
                grad is not None
                and not is_written
                and (grad is not gradients[id(tensor)] or grad in self._originals)
            ):
                found.append(Effect(f"{CHANGED}.{name}.grad", code, tensor, True))
            yield from (
                one for one in found if not any(identical(to_numpy(one.now()), its) for its in arrays)
            )

    # Running it whole.

    def outputs(self, chip: str | None = None) -> list[Array]:
        if chip:
            raise self.source.refusal("is a PyTorch program, and a chip's preview takes one in JAX.")
        return self._outputs_of(self._plain)

    def _outputs_of(self, function: Callable[..., Any]) -> list[Array]:
        if self.effects is None:  # Only a tape can tell which tensors have to be put back.
            self.graph()
        with self._undone(), ExitStack() as stack:
            if self._draws and self.is_compiled:
                stack.enter_context(torch._inductor.config.patch(fallback_random=True))
            returned = [one for _, one in outputs_of("output", function(*self.arguments), set())]
            values = (*returned, *(one.now() for one in self.effects or ()))
            return [
                *(np.array(to_numpy(one) if isinstance(one, torch.Tensor) else one) for one in values),
                *self._items,
            ]

    def on_arguments(self, recorded: Sequence[Array]) -> tuple[Program, list[bool]] | None:
        """It writes the recorded numbers into the model's own tensors, which only a worker holds."""
        graph = self.graph()
        ours, tensors = graph.given()[graph.held :], self._tensors[graph][graph.held :]
        if (theirs := recorded_for(ours, recorded)) is None:
            return None
        if not any(changed := [not identical(*pair) for pair in zip(ours, theirs, strict=True)]):
            return self, changed
        for at in np.flatnonzero(changed).tolist():
            tensors[at].detach().copy_(tensor_of(theirs[at]))
        return self.on(self.arguments), changed

    def on(self, arguments: tuple[Any, ...]) -> Program:
        return Taped(self.source, self._function, arguments, self._others, self.compiles)

    def exported(self, graph: Graph) -> Export:
        return exported_graph(graph, self.is_compiled)

    # Derivatives.

    @cached_property
    def _moving(self) -> list[Any]:
        """The float tensors among the arguments, and the weights that are trained."""
        given = [one for _, one in leaves_of("", self.arguments) if isinstance(one, torch.Tensor)]
        modules = [one for one in self._objects if isinstance(one, torch.nn.Module)]
        buffers = {id(one) for module in modules for one in module.buffers(recurse=False)}
        tensors = [*given, *(one for _, one in self._leaves() if one.requires_grad)]
        return [one for one in tensors if one.is_floating_point() and id(one) not in buffers]

    def differentiable(self, graph: Graph) -> Graph:
        tape = GradientTape(self.source, self._originals, has_calls=True)
        self._differentiable = self._taped(tape, self._moving)
        return self._differentiable

    def slopes(
        self, op: Op | None, point: Point, moving: Sequence[int], without: Collection[Op] = ()
    ) -> Slopes:
        if without:
            raise NotImplementedError("an autograd.Function cannot do without its rule")
        tape = GradientTape(self.source, self._originals, has_calls=False)
        with self._undone():
            if op is not None:
                return TorchSlopes(tape, *call_of(op, point), moving)

            def call() -> list[Any]:
                return [one for _, one in outputs_of("output", self._call(), set())]

            return TorchSlopes(tape, call, self._tensors[self._differentiable], moving)

    # Its compiler.

    def compiled_together(self, part: Graph, barriers: Collection[Node] = ()) -> list[Array]:
        # The compiler keeps only a few versions of one function, so each part has a function of its own.
        function = torch.compile(function_of(part, barriers), dynamic=False)
        return list(map(to_numpy, function(*map(tensor_of, part.given()))))

    def code_of_output(self, output: int) -> str:
        """The expression that gives it after a call whose result is `output`. Empty if there is none."""
        name = self.graph().outputs[output].name
        effects = {
            one.name: f"{one.code}.grad" if one.is_gradient else one.code for one in self.effects or ()
        }
        return effects.get(name, "" if name.startswith(TAKEN_OUT) else name)

    def code_of_moving(self, parameter: int) -> str:
        """The expression that gives the tensor behind a parameter of the differentiable graph."""
        return next(
            code for code, one in self._reached if one is self._tensors[self._differentiable][parameter]
        )

    def barrier_after(self, op: str) -> str:
        return f"torch._dynamo.graph_break() after {op}"

    def with_other_options(self) -> Iterator[tuple[str, list[Array]]]:
        for options in _OPTIONS if self.is_compiled else ():
            torch.compiler.reset()
            try:
                with torch._inductor.config.patch(options), warnings.catch_warnings(action="ignore"):
                    outputs = self._outputs_of(self._plain)
            finally:
                torch.compiler.reset()
            yield f"torch.compile(..., options={options})", outputs


def _written_numbers(graph: Graph, leaves: Collection[int], others: Collection[float]) -> set[float]:
    """The numbers in its tensors of one element.

    `torch.tensor` rounds before any op runs, so one in 16 bits gets that of `others` which rounds to it.
    """
    found, candidates = set(), np.array([*sorted(others), *(-one for one in sorted(others))], float)
    for op in (graph.nodes[at].op for at in leaves if graph.nodes[at].role is Role.LITERAL):
        assert isinstance(op, Given)
        if not (is_float(op.value) and op.value.size) or np.iscomplexobj(op.value):
            continue
        if not np.isfinite(number := widen(op.value).item()):
            continue
        dtype = dtype_of(op.value)
        fitting = candidates[dtype.round(candidates) == number] if dtype.bits <= 16 else candidates[:0]
        is_round = np.frexp(number)[0] * 4 % 1 == 0  # Such as 0, 1 or 1.5, which were written as they are.
        if fitting.size and number not in fitting and not is_round:
            op.exact = np.full(op.value.shape, number := fitting[0].item())
        found.add(number)
    return found
