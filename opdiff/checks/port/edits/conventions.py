"""Edits that turn one library's convention into another's."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Edit, Editor, Values


def maximum_first(editor: Editor, at: int) -> Iterator[Edit]:
    """AMSGrad keeps the largest second moment. Optax corrects it for its bias first, PyTorch last."""
    if editor.nodes[at].op.name == "max" and _correction(editor, at) is not None:
        yield Edit("amsgrad", {}, partial(_corrected_afterwards, editor))


def _correction(editor: Editor, at: int) -> tuple[int, float] | None:
    """For a maximum, the operand that is divided by one number, and that number."""
    for which, one in enumerate(editor.nodes[at].inputs):
        quotient = editor.nodes[one]
        if (
            quotient.op.name == "div"
            and (by := editor.nodes[quotient.inputs[1]].value).size == 1
            and quotient.value.size > 1
        ):
            return which, float(by.flat[0])
    return None


def _corrected_afterwards(editor: Editor, at: int, values: Values) -> Array:
    if not (now := _correction(editor, at)):
        raise ValueError("it has no correction")
    new, old = (editor.nodes[at].inputs[one] for one in (now[0], 1 - now[0]))
    before = _correction(editor, old) if editor.nodes[old].op.name == "max" else None
    return np.maximum(values(new), values(old) * (before or now)[1] / now[1])


def unbiased(editor: Editor, at: int) -> Iterator[Edit]:
    """PyTorch's norms keep a running variance that divides by N - 1, and Flax's one that divides by N."""
    node = editor.nodes[at]
    for which, one in enumerate(node.inputs) if node.op.name == "mul" and node.value.ndim == 1 else ():
        if (
            (value := editor.nodes[one].value).shape == node.value.shape
            and editor.nodes[one].is_new
            and (value >= 0).all()
        ):
            summed = (editor.nodes[one] for one in editor.port.ancestors([one], most=12)[::-1])
            total = next((one for one in summed if one.op.name in ("reduce_sum", "mean", "var")), None)
            if total and (count := editor.nodes[total.inputs[0]].value.size // total.value.size) > 1:
                for ours, theirs in ((count, count - 1), (count - 1, count)):
                    rule = editor.of_operand(which, lambda x, *_, by=ours / theirs: x * by)
                    yield Edit("running variance", {"ours": ours, "theirs": theirs}, rule)
