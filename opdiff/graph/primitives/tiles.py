"""Cutting an equation into tiles, since a truth in float64 takes many times the memory of its operands."""

import math
from collections.abc import Iterator, Sequence

from opdiff.cases import Array
from opdiff.cases.memory import release

Box = tuple[slice, ...]
Axes = Sequence[int | None]
"""For each axis of an operand: the axis of the output that it runs along, or None if all of it is read."""

_MOST_READ = 1 << 20
# The judge keeps about twenty numbers for each element.
_MOST_WRITTEN = 1 << 18


def is_large(operands: Sequence[Array], outputs: Sequence[Array]) -> bool:
    return any(one.size > _MOST_READ for one in operands) or any(one.size > _MOST_WRITTEN for one in outputs)


def tiles(
    shape: Sequence[int], operands: Sequence[Array], axes: Sequence[Axes]
) -> Iterator[tuple[Box, list[Array]]]:
    """Boxes that tile an output of this shape, each with the parts of the operands that it depends on."""
    waiting = [tuple(slice(0, length) for length in shape)]
    while waiting:
        box = waiting.pop()
        lengths = [side.stop - side.start for side in box]
        parts = [
            operand[(*(slice(None) if axis is None else box[axis] for axis in along), ...)]
            for operand, along in zip(operands, axes, strict=True)
        ]
        crowded = [
            axis
            for part, along in zip(parts, axes, strict=True)
            if part.size > _MOST_READ or math.prod(lengths) > _MOST_WRITTEN
            for axis in along
            if axis is not None and lengths[axis] > 1
        ]
        if not crowded:
            yield box, parts
            release(*operands)
            continue
        axis = max(crowded, key=lengths.__getitem__)
        middle = box[axis].start + lengths[axis] // 2
        halves = slice(middle, box[axis].stop), slice(box[axis].start, middle)
        waiting += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
