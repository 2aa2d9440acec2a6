"""Small changes to one op of the port, of the kinds that mend most mistakes.

An edit is tried on values and never on source. It is made to each round and layer that runs its line.
"""

from collections.abc import Callable, Iterator, Sequence

from opdiff.checks.port.edits import conventions, operands, ops, orders, positions
from opdiff.checks.port.edits.editor import Edit, Editor

Kind = Callable[[Editor, int], Iterator[Edit]]
"""It yields its edits that fit a node."""

EDITS: Sequence[Sequence[Kind]] = (
    (
        *(ops.other_op, ops.other_function, ops.other_setting, ops.mean, ops.added_mask),
        *(conventions.maximum_first, conventions.unbiased, positions.off_by_one, ops.dropped),
    ),
    (
        operands.overwritten,
        operands.inverted,
        positions.other_integer,
        positions.shifted,
        orders.other_transpose,
    ),
    (positions.other_offset, ops.exclusive_sum),
    (orders.other_grouping, operands.other_operand, operands.other_total),
    (
        orders.rearranged_operand,
        operands.missing_factor,
        operands.shared_operand,
        ops.negated,
        ops.normalised,
    ),
)
"""In groups, the likelier first. Each group is tried on all suspects before the next."""
