"""Edits that give an op another value of the port's, or a factor."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Edit, Editor, Rule, Values
from opdiff.checks.port.wiring import made_from
from opdiff.graph import Role, is_float, widened

_MOST_TRIED = 16


def overwritten(editor: Editor, at: int) -> Iterator[Edit]:
    """An operand that an op on another line has changed in place."""

    def before(which: int, x: Array, at: int, values: Values) -> Array:
        writer = editor.nodes[editor.port.origin(editor.nodes[at].inputs[which])]
        return values(writer.inputs[0]) if writer.op.is_in_place else x

    node = editor.nodes[at]
    for which, one in enumerate(map(editor.port.origin, node.inputs[:3])):
        if editor.nodes[one].op.is_in_place and editor.port.source(one) != node.place.line:
            facts = {"op": editor.nodes[one].op.name, "reader": node.place.line}
            yield Edit("in place", facts, editor.of_operand(which, partial(before, which)), blames=one)


def other_operand(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.role is Role.MOVE and not node.inputs[1:]:
        before = editor.nodes[node.inputs[0]]
        if before.inputs and node.value.size >= before.value.size:
            return
    for which, old in enumerate(node.inputs[:3]):
        operand = editor.nodes[old].value
        fitting = (
            (one, find)
            for one, find in editor.in_scope(at)
            if one != old
            and _kind(value := editor.nodes[one].value) == _kind(operand)
            and value.shape == operand.shape
        )
        for one, find in list(fitting)[:_MOST_TRIED]:
            facts = {"first": made_from(editor.port, old), "second": made_from(editor.port, one)}
            rule = editor.of_operand(which, partial(_found, find))
            yield Edit("wrong operand", facts, rule, operand=which)


def inverted(editor: Editor, at: int) -> Iterator[Edit]:
    """A permutation where its inverse belongs, as when sorted values are put back."""
    node = editor.nodes[at]
    for which, one in enumerate(node.inputs) if node.op.only_copies else ():
        order = editor.nodes[one].value.squeeze()
        if order.dtype.kind == "i" and order.ndim and (np.sort(order) == np.arange(order.shape[-1])).all():
            rule = editor.of_operand(which, lambda x, *_: np.argsort(x.squeeze()).reshape(x.shape))
            yield Edit("inverse", {}, rule)


def other_total(editor: Editor, at: int) -> Iterator[Edit]:
    """A sum over the last axis of another value, which may be of another length."""
    node = editor.nodes[at]
    for one, find in editor.in_scope(at) if node.op.name == "reduce_sum" else ():
        other, old = editor.nodes[one].value, editor.nodes[node.inputs[0]].value
        if other.shape[:-1] == old.shape[:-1] != other.shape != old.shape and is_float(other):
            facts = {"first": made_from(editor.port, node.inputs[0]), "second": made_from(editor.port, one)}
            yield Edit("wrong operand", facts, partial(_total, editor, find))


def _total(editor: Editor, find: Rule, at: int, values: Values) -> Array:
    return widened(find(at, values)).sum(-1).reshape(editor.nodes[at].value.shape)


def missing_factor(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.role is not Role.COMPUTE or node.op.name not in (
        "add",
        "sub",
        "reduce_sum",
        "mean",
        "add_any",
        "index_add",
        "scatter-add",
    ):
        return
    for which, old in enumerate(node.inputs):
        shape = editor.nodes[old].value.shape
        if not is_float(editor.nodes[old].value) or editor.nodes[old].role is Role.LITERAL:
            continue
        fitting = [
            (one, find, form)
            for one, find in editor.in_scope(at)
            for form in _broadcasts(editor.nodes[one].value.shape, shape)
            if one != old
        ]
        for one, find, form in fitting[:_MOST_TRIED]:
            facts = {"first": made_from(editor.port, old), "second": made_from(editor.port, one)}
            rule = editor.of_operand(which, partial(_scaled, find, form))
            yield Edit("missing factor", facts, rule)


def shared_operand(editor: Editor, at: int) -> Iterator[Edit]:
    """A term that each shard adds, although the whole has it once."""
    node, count = editor.nodes[at], len(editor.instances[editor.port.sites[at]])
    for which, old in enumerate(node.inputs) if node.op.name in ("add", "dot_general") else ():
        if editor.port.is_argument(old) and (node.op.name == "add" or which == 2):
            # Shards are rounds of a loop, rows of a stack, or written out for two or four devices.
            for parts in sorted({count, 2, 4, len(node.value) if node.value.ndim else 1} - {1}):
                facts = {"operand": made_from(editor.port, old), "count": parts}
                yield Edit("added again", facts, editor.of_operand(which, lambda x, *_, n=parts: x / n))


def _kind(value: Array) -> str:
    return "f" if is_float(value) else value.dtype.kind


def _found(find: Rule, _: Array, at: int, values: Values) -> Array:
    return find(at, values)


def _scaled(find: Callable[[int, Values], Array], trailing: int, x: Array, at: int, values: Values) -> Array:
    factor = widened(find(at, values))
    return x * factor.reshape(factor.shape + (1,) * trailing)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> Iterator[int]:
    """The numbers of axes that a factor may get at its end, to fit."""
    for trailing in range(len(onto) - len(shape) + 1 if shape else 1):
        if all(ours in (1, its) for ours, its in zip(shape[::-1], onto[::-1][trailing:], strict=False)):
            yield trailing
