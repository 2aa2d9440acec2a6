"""The axes of a function's arguments along which it should treat each part alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from opdiff.errors import Refusal

_MOST_ROWS, _MOST_LENGTHS = 16, 8
"""Each costs a trace."""


@dataclass(frozen=True)
class Axes:
    key: str
    """`batch_axes` or `causal_axes`."""
    axes: Sequence[int | None]
    """One for each argument, as `vmap` takes them."""

    @property
    def is_causal(self) -> bool:
        return self.key == "causal_axes"

    def length(self, arguments: tuple[Any, ...]) -> int:
        if len(self.axes) != len(arguments):
            raise Refusal(
                f"{self.key} has {len(self.axes)} entries, and the model has {len(arguments)} arguments."
            )
        lengths = set()
        for number, (axis, argument) in enumerate(zip(self.axes, arguments, strict=True)):
            for leaf in filter(_is_array, jax.tree.leaves(argument)) if axis is not None else ():
                if axis is None or not -leaf.ndim <= axis < leaf.ndim:
                    raise Refusal(
                        f"{self.key} names axis {axis} of argument {number}, which has {leaf.ndim} axes."
                    )
                lengths.add(int(leaf.shape[axis]))
        if len(lengths) != 1 or min(lengths) < 2:
            raise Refusal(
                f"the axes of {self.key} must have one length of at least 2, and have {sorted(lengths)}."
            )
        return lengths.pop()

    def parts(self, length: int) -> list[slice]:
        """Each row, or each shorter length. Of many, some are taken evenly."""
        count, most = (length - 1, _MOST_LENGTHS) if self.is_causal else (length, _MOST_ROWS)
        chosen = np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()
        return [slice(0 if self.is_causal else at, at + 1) for at in chosen]

    def cut(self, arguments: tuple[Any, ...], part: slice) -> tuple[Any, ...]:
        return tuple(self._cut(arguments, part))

    def _cut(self, arguments: tuple[Any, ...], part: slice) -> Iterator[Any]:
        for axis, argument in zip(self.axes, arguments, strict=True):
            yield (
                argument
                if axis is None
                else jax.tree.map(lambda leaf, axis=axis: _part_of(leaf, axis, part), argument)
            )


def _is_array(leaf: Any) -> bool:
    return bool(getattr(leaf, "ndim", 0))


def _part_of(leaf: Any, axis: int, part: slice) -> Any:
    if not _is_array(leaf):
        return leaf
    taken = leaf[(*[slice(None)] * (axis % leaf.ndim), part)]
    return taken.contiguous() if hasattr(taken, "contiguous") else taken
