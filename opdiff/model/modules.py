"""The path of the module that an equation runs in, where its library names no scopes.

Such a module is a call of some `__call__`, and its path is that of the weights which the call uses.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opdiff.model.place import Place

_CALL = re.compile(r"(.*):(\d+) \((.*__call__)\)")


@dataclass
class _Call:
    key: tuple[str, ...]
    """Its function and the frames that led to it."""
    line: int
    path: str = ""


class Modules:
    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` has the path of each argument, by the id of its array."""
        self._names = names
        self._open: list[_Call] = []
        self._calls: dict[int, _Call] = {}

    def add(self, number: int, place: Place, operands: Sequence[Any]) -> None:
        """For each equation, in the order of the run."""
        depth = 0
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
            self._calls[number] = self._open[-1]
        for name in filter(None, (self._names.get(id(one)) for one in operands)):
            for call in reversed(self._open):
                name = name.rpartition(".")[0]
                call.path = call.path or name

    def path_of(self, number: int, place: Place) -> str:
        # Equinox names a scope for the layer's class, which says less than a path.
        if place.scope and "eqx." not in place.scope:
            return place.scope
        return (self._calls[number].path if number in self._calls else "") or place.scope
