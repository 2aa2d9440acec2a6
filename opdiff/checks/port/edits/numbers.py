"""One number of the port, in all the places and forms in which it is used."""

import linecache
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Editor, Rule, Values
from opdiff.graph import Role, Trace, is_float, source_of
from opdiff.graph.program import is_computed

_MOST_STEPS = _MOST_OTHERS = 12
_MOST_EPSILON = 1e-2
_FORMS: list[Callable[[float], float]] = [
    lambda x: x,
    lambda x: -x,
    lambda x: 1 - x,
    lambda x: 1 / x,
    lambda x: x**0.5,
    lambda x: x**-0.5,
]
"""What Python makes of a number before any op sees it. An optimiser's corrections of its bias follow."""
_LINEAR_FORMS, _PLAIN_FORMS = 3, len(_FORMS)
_FORMS += [
    partial(lambda steps, power, x: (1 - x**steps) ** power, steps, power)
    for steps in range(1, _MOST_STEPS + 1)
    for power in (1, 0.5, -1)
]
_NAMED = re.compile(r"(\w+)\s*(?::\s*\w+\s*)?=\s*([-+.\w]+|\([^()]*\))")
_HYPERPARAMETERS = re.compile(r"\b(b1|b2|beta[12]|eps_root|eps|epsilon|weight_decay|momentum|max_norm)\b")


class Use(NamedTuple):
    node: int
    setting: str
    """The argument of the node's op that holds it, or empty if the node is a literal."""
    form: Callable[[float], float]


class Number(NamedTuple):
    value: float
    uses: Sequence[Use]

    def rules(self, editor: Editor, other: float) -> dict[int, Rule]:
        """With the other number in its place. It raises if a form has no meaning for that."""
        values = {use: float(use.form(other)) for use in self.uses}
        return {
            use.node: partial(editor.with_setting, use.setting, value)
            if use.setting
            else partial(_constant, value)
            for use, value in values.items()
        }


def _constant(value: float, at: int, values: Values) -> Array:
    return np.asarray(value)


def numbers_of(port: Trace, suspects: Collection[int]) -> Iterator[Number]:
    """Those that a suspect uses: in one op of one line, then in all of that line, and then anywhere."""
    held = list(_held(port))
    seen: set[tuple[tuple[int, str], ...]] = set()
    for at, _, value in (one for one in held if one[0] in suspects):
        bases = [one for _, _, one in held if not is_computed(one) and _form_of(one, value)]
        # Of a decay and its complement, people write the decay.
        for base in sorted(dict.fromkeys([value, *bases]), key=lambda one: not 0.5 < one < 1):
            uses = [Use(node, name, form) for node, name, one in held if (form := _form_of(base, one))]
            on_line = [one for one in uses if port.source(one.node) == port.source(at)]
            for some in (
                [one for one in on_line if port.sites[one.node][1:] == port.sites[at][1:]],
                on_line,
                uses,
                # Other forms coincide: the root of 1 - 0.99 is also 1 - 0.9.
                [one for one in uses if one.form in _FORMS[:_LINEAR_FORMS]],
            ):
                key, has_it = (base, *(one[:2] for one in some)), any(one.node == at for one in some)
                if has_it and key not in seen and (base == value or some[1:]):
                    seen.add(key)  # type: ignore[arg-type]
                    yield Number(base, some)


def others_for(value: float, theirs: Collection[float]) -> list[float]:
    """The nearest of the original's numbers, which it may use negated or taken from 1."""
    sizes = {abs(one) for one in theirs} - {0.0}
    sizes |= {round(1 - one, 12) for one in sizes if one < 1 and abs(value) < 1} - {0.0}
    nearest = sorted(
        sizes, key=lambda one: (is_computed(one), abs(math.log(one) - math.log(abs(value) or 1)))
    )
    # A mask may fill in 0 where it should hide.
    return [*(math.copysign(one, value) for one in nearest[:_MOST_OTHERS]), *([] if value else [-math.inf])]


def _held(port: Trace) -> Iterator[tuple[int, str, float]]:
    for at in port.ancestors(port.ends):
        node = port.nodes[at]
        if (
            node.role is Role.LITERAL
            and node.value.size == 1
            and is_float(node.value)
            and node.value.dtype.kind != "c"
        ):
            yield from [(at, "", float(node.value.flat[0]))] if np.isfinite(node.value).all() else []
        for name, (value, *others) in node.op.settings.items():
            yield from [(at, name, float(value))] if not others and name in node.op.params else []


def _form_of(base: float, value: float) -> Callable[[float], float] | None:
    # Whole numbers are forms of too many others, and only a decay has a bias to correct.
    forms = _FORMS[: 1 if base <= 0 or not value % 1 else None if 0.5 < base < 1 else _PLAIN_FORMS]
    return next((form for form in forms if math.isclose(form(base), value, rel_tol=1e-7)), None)


def name_of(value: float, stacks: Sequence[Sequence[str]]) -> str:
    """What the code calls a number that is used at these places, if that can be told."""
    sources = [
        source_of([frame]).rpartition(":") for stack in dict.fromkeys(stacks) for frame in reversed(stack)
    ]
    for file, _, line in sources:
        for name, text in _NAMED.findall(linecache.getline(file, int(line))):
            if _is_number(text, value):
                return str(name)
    lines = (linecache.getline(file, int(line)) for file, _, line in sources)
    names = [found[0] for found in map(_HYPERPARAMETERS.findall, lines) if len(set(found)) == 1]
    # A line with an epsilon has other numbers too.
    names = [name for name in names if abs(value) < _MOST_EPSILON or not name.startswith("eps")]
    return names[0] if len(set(names)) == 1 else ""


def _is_number(text: str, value: float) -> bool:
    try:
        return math.isclose(float(text), value, rel_tol=1e-7)
    except ValueError:
        return False
