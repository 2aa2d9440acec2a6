"""Edits of an op itself."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Edit, Editor, Values
from opdiff.checks.port.functions import ACTIVATIONS, worded_for
from opdiff.graph import Role, is_float, widened

_OTHER_OPS: dict[str, dict[str, Any]] = {
    "add": {"-": np.subtract},
    "sub": {"+": np.add},
    "mul": {"/": np.divide},
    "div": {"*": np.multiply},
    "lt": {"<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    "le": {"<": np.less, ">=": np.greater_equal, "==": np.equal},
    "gt": {">=": np.greater_equal, "<": np.less, "<=": np.less_equal},
    "ge": {">": np.greater, "<=": np.less_equal, "==": np.equal},
    "eq": {"!=": np.not_equal},
    "ne": {"==": np.equal},
    "max": {"a minimum": np.minimum},
    "min": {"a maximum": np.maximum, "a remainder": lambda x, last: x % (last + 1)},
    **{name: {"a remainder with the divisor's sign": np.mod} for name in ("rem", "fmod")},
    **{name: {"|": np.bitwise_or} for name in ("and", "bitwise_and")},
    **{name: {"&": np.bitwise_and} for name in ("or", "bitwise_or")},
}
_MISTAKEN: tuple[dict[str, Any], ...] = (
    {"log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p},
    {"exp": np.exp, "exp2": np.exp2, "expm1": np.expm1},
    {"floor": np.floor, "ceil": np.ceil, "round": np.rint, "trunc": np.trunc},
    {"sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5},
    {"sin": np.sin, "cos": np.cos},
)
"""Functions of one operand that are taken for one another."""
_ORDERED: dict[str, Any] = {"sub": np.subtract, "div": np.divide, "concatenate": None, "select_n": None}
"""An op takes operands only of the shapes that it had, so NumPy stands in for those that broadcast."""


def other_op(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    facts = {"op": node.op.name}
    if node.op.name in _ORDERED and len(node.inputs) == 2 + (node.op.name == "select_n"):
        yield Edit("operand order", facts, partial(_swapped, editor))
    for name, function in _OTHER_OPS.get(node.op.name, {}).items() if len(node.inputs) == 2 else ():
        yield Edit("other op", {**facts, "theirs": name}, editor.of_operands(function))
    is_to_integer = node.op.is_cast and node.value.dtype.kind == "i" and is_float(editor.port.operands(at)[0])
    own = "trunc" if is_to_integer else node.op.name
    for name, function in next((one for one in _MISTAKEN if own in one), {}).items():
        if name != own:
            yield Edit("other op", {"op": own, "theirs": name}, editor.of_operands(function))


def exclusive_sum(editor: Editor, at: int) -> Iterator[Edit]:
    def rule(at: int, values: Values) -> Array:
        (terms,) = editor.operands(at, values)
        return editor.nodes[at].wide(terms) - terms

    if editor.nodes[at].op.name == "cumsum":
        yield Edit("inclusive sum", {}, rule)


def dropped(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    for which, one in (
        enumerate(node.inputs[:3]) if not (node.op.is_cast or node.op.name == "add_any") else ()
    ):
        operand = editor.nodes[one].value
        if operand.shape == node.value.shape and is_float(operand) == is_float(node.value):
            # A scale or a shift that was computed for this step is likelier to be wrong than to be spare.
            others = (editor.port.origin(other) for other in node.inputs if other != one)
            small = (
                one
                for one in others
                if editor.nodes[one].is_new and editor.nodes[one].value.size < operand.size
            )
            blames = next((one for one in small if editor.port.source(one) != node.place.line), None)
            facts = {"op": node.op.name, "reader": node.place.line}
            rule = editor.of_operands(partial(_nth, which))
            yield Edit("step too many" if blames is None else "spare factor", facts, rule, blames=blames)


def other_function(editor: Editor, at: int) -> Iterator[Edit]:
    """At the last op of a library's activation."""
    call = editor.port.call_around(at)
    name = editor.nodes[at].place.call.partition("(")[0].rpartition(".")[2]
    if (
        at == call[-1]
        and name
        and any(name in one for one in ACTIVATIONS)
        and _argument_of(editor, at) is not None
    ):
        for theirs, function in ACTIVATIONS.items():
            facts = {
                "ours": editor.nodes[at].place.call,
                "theirs": worded_for(editor.port.framework, theirs),
            }
            yield Edit("function", facts, partial(_activated, editor, function))


def _argument_of(editor: Editor, at: int) -> int | None:
    call = editor.port.call_around(at)
    outside = (one for inner in call for one in editor.nodes[inner].inputs if one not in call)
    return next(
        (one for one in outside if editor.nodes[one].value.shape == editor.nodes[at].value.shape), None
    )


def _activated(editor: Editor, function: Callable[[Array], Array], at: int, values: Values) -> Array:
    return function(widened(values(_argument_of(editor, at) or 0)))


def other_setting(editor: Editor, at: int) -> Iterator[Edit]:
    call = editor.nodes[at].place.call.partition("(")[0]
    for name, (ours, *others) in editor.nodes[at].op.settings.items():
        for theirs in (one for one in others if one != ours):
            facts = {"call": call, "name": name, "ours": ours, "theirs": theirs}
            yield Edit("setting", facts, partial(editor.with_setting, name, theirs))


def mean(editor: Editor, at: int) -> Iterator[Edit]:
    name = editor.nodes[at].op.name
    if name in ("reduce_sum", "mean") and is_float(editor.nodes[at].value):

        def rule(at: int, values: Values) -> Array:
            total = editor.nodes[at].wide(*(operands := editor.operands(at, values)))
            return total * (operands[0].size / total.size) ** (1 if name == "mean" else -1)

        yield Edit("other op", {"op": name, "theirs": "a sum" if name == "mean" else "a mean"}, rule)


def added_mask(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.op.is_cast and is_float(node.value) and editor.nodes[node.inputs[0]].value.dtype == bool:
        yield Edit("added mask", {}, editor.of_result(_hiding))
    for which, one in enumerate(node.inputs) if node.op.name == "add" else ():
        mask = editor.nodes[one].value
        if is_float(mask) and 1 < mask.size < node.value.size and np.isin(mask, (0, 1)).all():
            yield Edit("added mask", {}, editor.of_operand(which, _hiding), operand=which)


def _hiding(mask: Array, *_: object) -> Array:
    return np.where(mask, 0.0, -np.inf)


def negated(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.role is Role.COMPUTE and node.value.dtype.kind != "u":
        function = np.logical_not if node.value.dtype == bool else np.negative
        yield Edit("negated", {"op": node.op.name}, editor.of_result(function))


def normalised(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.role is Role.COMPUTE and is_float(node.value) and node.value.ndim and (node.value >= 0).all():
        yield Edit(
            "not normalised",
            {"op": node.op.name},
            editor.of_result(lambda x: x / x.sum(-1, keepdims=True)),
        )


def _nth(which: int, *operands: Array) -> Array:
    return operands[which]


def _swapped(editor: Editor, at: int, values: Values) -> Array:
    *others, first, second = editor.operands(at, values)
    return (_ORDERED[editor.nodes[at].op.name] or editor.nodes[at].wide)(*others, second, first)
