"""Edits of the order of elements."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations, pairwise, permutations, product
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Edit, Editor
from opdiff.checks.port.wiring import made_from
from opdiff.graph import Role


def other_transpose(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.op.name == "rev":
        yield from _in_other_orders(editor, at, ["flipping"])
    elif node.op.name == "transpose":
        yield from _in_other_orders(editor, at, ["transposing"])
        # Axes of other lengths can only be in the wrong order if a reshape merges them next.
        if any(editor.nodes[one].op.name in ("reshape", "clone") for one in editor.port.consumers[at]):
            yield from _in_other_orders(editor, at, ["moving"])


def other_grouping(editor: Editor, at: int) -> Iterator[Edit]:
    """For a move that splits, repeats or joins axes."""
    node = editor.nodes[at]
    if node.role is Role.MOVE:
        before = editor.nodes[node.inputs[0]].value
        if node.inputs[1:] or node.value.size > before.size or node.value.ndim > before.ndim:
            yield from _in_other_orders(editor, at, ["regrouping"])
        elif node.value.ndim < before.ndim and node.value.size == before.size:
            for facts, function in _orders(before.shape, ["regrouping"]):
                facts = {**facts, "operand": made_from(editor.port, node.inputs[0])}
                yield Edit("operand arranged", facts, editor.of_operand(0, lambda x, *_, f=function: f(x)))


def rearranged_operand(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    is_reader = (node.role is Role.COMPUTE or node.inputs[1:]) and not node.op.only_copies
    for which, one in enumerate(node.inputs[:3]) if is_reader else ():
        for facts, function in _orders(editor.nodes[one].value.shape, ("flipping", "transposing", "rolling")):
            facts = {**facts, "operand": made_from(editor.port, one)}
            rule = editor.of_operand(which, lambda x, *_, f=function: f(x))
            yield Edit("operand arranged", facts, rule)


def _in_other_orders(editor: Editor, at: int, kinds: Sequence[str]) -> Iterator[Edit]:
    for facts, function in _orders(editor.nodes[at].value.shape, kinds):
        yield Edit("element order", facts, editor.of_result(function))


def _orders(
    shape: tuple[int, ...], kinds: Sequence[str]
) -> Iterator[tuple[dict[str, Any], Callable[[Array], Array]]]:
    """Other orders of the elements of an array with this shape, each with what it does to which axes."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    for axis in axes if "flipping" in kinds else ():
        yield {"how": "flipping", "axes": [axis]}, partial(np.flip, axis=axis)
    for first, second in combinations(axes, 2) if "transposing" in kinds else ():
        if shape[first] == shape[second]:
            yield (
                {"how": "exchanging", "axes": [first, second]},
                partial(np.swapaxes, axis1=first, axis2=second),
            )
    for first, second in permutations(axes, 2) if "moving" in kinds else ():
        yield {"how": f"moving to {second}", "axes": [first]}, partial(_with_axis_moved, first, second)
    for axis, steps in product(axes if "rolling" in kinds else (), (1, -1, 2, -2)):
        yield {"how": f"rolling by {steps}", "axes": [axis]}, partial(np.roll, shift=steps, axis=axis)
    for first, last in [*pairwise(axes), *zip(axes, axes, strict=True)] if "regrouping" in kinds else ():
        size = shape[first] * (shape[last] if last > first else 1)
        groups = (
            {shape[first], shape[last]} if last > first else {one for one in range(2, 9) if size % one == 0}
        )
        for count in sorted({*groups, *(size // one for one in groups)} - {1, size}):
            yield (
                {"how": f"interleaving {count} groups of", "axes": sorted({first, last})},
                partial(_regrouped, first, last, count),
            )


def _with_axis_moved(source: int, destination: int, x: Array) -> Array:
    return np.moveaxis(x, source, destination).reshape(x.shape)


def _regrouped(first: int, last: int, count: int, x: Array) -> Array:
    return (
        x.reshape(*x.shape[:first], count, -1, *x.shape[last + 1 :])
        .swapaxes(first, first + 1)
        .reshape(x.shape)
    )
