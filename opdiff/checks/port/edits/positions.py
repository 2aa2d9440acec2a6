"""Edits of a position, a count or where a slice starts."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Edit, Editor, Values
from opdiff.graph import Role, is_float, widened
from opdiff.graph.values import sample

_OFFSETS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6, 7, -7, 8, -8)


def off_by_one(editor: Editor, at: int) -> Iterator[Edit]:
    """A 1 that was written is likelier to be wrong than where a range starts."""
    return _offsets(editor, at, _OFFSETS[:2] if editor.nodes[at].role is Role.LITERAL else ())


def other_offset(editor: Editor, at: int) -> Iterator[Edit]:
    return _offsets(editor, at, _OFFSETS[2:] if editor.nodes[at].role is Role.LITERAL else _OFFSETS)


def _offsets(editor: Editor, at: int, offsets: Sequence[int]) -> Iterator[Edit]:
    for offset in offsets if _is_whole(editor, at) else ():
        reason, facts = "offset", {"offset": offset}
        if _is_coefficient(editor, at):
            ours = editor.nodes[at].value.item()
            reason, facts = "number", {"ours": ours, "theirs": ours + offset}
        yield Edit(reason, facts, editor.of_result(partial(_moved_by, offset)), is_by_round=True)
    node = editor.nodes[at]
    for which, one in enumerate(node.inputs) if node.op.only_copies else ():
        for offset in offsets if editor.nodes[one].value.dtype.kind == "i" else ():
            rule = editor.of_operand(which, lambda x, *_, by=offset: _moved_by(by, x))
            maker = editor.port.origin(one)
            blames = maker if editor.nodes[maker].place.stack else None
            yield Edit("offset", {"offset": offset}, rule, is_by_round=True, blames=blames)


def _is_coefficient(editor: Editor, at: int) -> bool:
    """A whole number that scales floats, or that is added to fractions, is not called a position."""
    node, readers = editor.nodes[at], (editor.nodes[one] for one in editor.port.consumers[at])
    if node.role is not Role.LITERAL or node.value.size != 1:
        return False
    floats = (one for one in readers if is_float(one.value))
    return any(one.op.name in ("mul", "div") or (sample(one.value).real % 1 > 0).any() for one in floats)


def _is_whole(editor: Editor, at: int) -> bool:
    """Whether it makes positions or counts, also as floats."""
    node = editor.nodes[at]
    if node.role not in (Role.COMPUTE, Role.LITERAL) or node.value.dtype.kind in "bc" or node.op.only_copies:
        return False
    is_range = node.op.name in ("iota", "arange") or node.role is Role.LITERAL
    return not is_float(node.value) or (is_range and bool((widened(node.value) % 1 == 0).all()))


def other_integer(editor: Editor, at: int) -> Iterator[Edit]:
    node = editor.nodes[at]
    if node.role is Role.LITERAL and node.value.size == 1 and node.value.dtype.kind == "i":
        for theirs in sorted({*editor.their_integers} - {node.value.item()}):
            facts = {"ours": node.value.item(), "theirs": theirs}
            yield Edit("number", facts, editor.of_result(partial(np.full_like, fill_value=theirs)))


def shifted(editor: Editor, at: int) -> Iterator[Edit]:
    """A slice that starts elsewhere."""
    node = editor.nodes[at]
    if node.role is not Role.MOVE or len(node.inputs) != 1 or node.siblings or node.result or node.is_row:
        return
    whole = editor.nodes[node.inputs[0]].value
    for axis, taken in enumerate(_places_taken(editor, at) if 0 < node.value.size < whole.size else ()):
        room = whole.shape[axis] - 1 - int(np.ptp(taken))
        for offset in (*(one for one in _OFFSETS if abs(one) <= room), np.inf, -np.inf) if room else ():
            reason = "slice offset" if np.isfinite(offset) else "slice end"
            facts = {"axis": axis, "offset": offset, "end": "last" if offset > 0 else "first"}
            yield Edit(reason, facts, partial(_slice, editor, axis, offset), is_by_round=True)


def _places_taken(editor: Editor, at: int) -> tuple[Array, ...]:
    whole = editor.nodes[editor.nodes[at].inputs[0]].value
    flat = np.arange(whole.size, dtype=float if is_float(whole) or whole.dtype == bool else whole.dtype)
    return np.unravel_index(editor.nodes[at].wide(flat.reshape(whole.shape)).real.astype(int), whole.shape)


def _slice(editor: Editor, axis: int, offset: float, at: int, values: Values) -> Array:
    whole, places = values(editor.nodes[at].inputs[0]), list(_places_taken(editor, at))
    places[axis] = places[axis] + int(
        np.clip(offset, -places[axis].min(), whole.shape[axis] - 1 - places[axis].max())
    )
    return whole[tuple(places)]


def _moved_by(offset: int, positions: Array) -> Array:
    """The positions of padding would become negative, and any will do for those."""
    moved = positions + offset
    return np.maximum(moved, 0) if positions.size > 1 and positions.min() >= 0 and offset < -1 else moved
