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
    "min": {"a maximum": np.maximum},
    **{name: {"|": np.bitwise_or} for name in ("and", "bitwise_and")},
    **{name: {"&": np.bitwise_and} for name in ("or", "bitwise_or")},
}
_ORDERED = ("sub", "div", "concatenate", "select_n")


def other_op(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    facts = {"op": node.op.name}
    if node.op.name in _ORDERED and len(node.inputs) == 2 + (node.op.name == "select_n"):
        yield Edit(
            "operand order",
            facts,
            lambda at, values: editor.nodes[at].wide(*_swapped(editor.operands(at, values))),
        )
    for name, function in _OTHER_OPS.get(node.op.name, {}).items() if len(node.inputs) == 2 else ():
        yield Edit("other op", {**facts, "theirs": name}, editor.of_operands(function))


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
            yield Edit("spare factor" if blames else "step too many", facts, rule, blames=blames)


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
        yield Edit("added mask", {}, editor.of_result(lambda x: np.where(x, 0.0, -np.inf)))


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


def _swapped(operands: list[Array]) -> list[Array]:
    return [*operands[:-2], operands[-1], operands[-2]]
