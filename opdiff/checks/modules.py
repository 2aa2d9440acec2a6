"""The path of the module that a step runs in, where its library names no scopes.

Such a module is a call of some `__call__`, and its path is that of the weights which the call uses.
"""

import re
from dataclasses import dataclass, replace

from opdiff.checks.run import dotted
from opdiff.graph import Graph, Place, Step

_CALL = re.compile(r"(.*):(\d+) \((.*__call__)\)")


@dataclass
class _Call:
    key: tuple[str, ...]
    """Its function and the frames that led to it."""
    line: int
    path: str = ""


class Modules:
    def __init__(self, graph: Graph) -> None:
        names = (dotted(graph.nodes[at].name) for at in graph.parameters)
        self._names = dict(zip(map(id, graph.given()), names, strict=True))
        self._open: list[_Call] = []
        self._calls: dict[int, _Call] = {}

    def add(self, step: Step) -> None:
        """Take each step, in the order of the run."""
        place, depth = step.place, 0
        for at in reversed(range(len(place.stack))):
            if found := _CALL.fullmatch(place.stack[at]):
                call = _Call((found[1], found[3], *place.stack[at + 1 :]), int(found[2]))
                # The same line of a loop calls one layer after another, and each starts at the top.
                if (
                    depth >= len(self._open)
                    or (old := self._open[depth]).key != call.key
                    or old.line > call.line
                ):
                    self._open[depth:] = [call]
                self._open[depth].line, depth = call.line, depth + 1
        del self._open[depth:]
        if self._open:
            self._calls[step.number] = self._open[-1]
        for name in filter(None, (self._names.get(id(one)) for one in step.reals)):
            for call in reversed(self._open):
                name = name.rpartition(".")[0]
                call.path = call.path or name

    def placed(self, number: int, place: Place) -> Place:
        """The place of the step with this number, with its module."""
        # Equinox names a scope for the layer's class, which says less than a path.
        if number not in self._calls or (place.module and "eqx." not in place.module):
            return place
        return replace(place, module=self._calls[number].path or place.module)
