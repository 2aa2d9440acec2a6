"""The ops that hold graphs: calls, branches and loops. The interpreter runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opdiff.graph.op import Op

if TYPE_CHECKING:
    from opdiff.graph.graph import Graph

Flags = Sequence[bool]


@dataclass(eq=False, kw_only=True)
class Control(Op):
    bodies: Sequence["Graph"]

    def mark_live(self, used: Flags) -> Flags:
        """Mark the nodes in it that its `used` results depend on, and return which operands they need."""
        return self.bodies[0].mark_live(used)


@dataclass(eq=False, kw_only=True)
class Call(Control):
    """A call that is more than its body. A front end inlines any other."""

    whole: Op
    """The call as one op."""
    is_kernel: bool = False
    """Its body only imitates it, as that of a Pallas kernel or a `shard_map` does. So both are run."""
    has_rule: bool = False
    """Its derivative is not that of its body."""


@dataclass(eq=False, kw_only=True)
class Branch(Control):
    """Its first operand is the number of the body that gets the others."""

    def mark_live(self, used: Flags) -> Flags:
        return True, *map(any, zip(*(body.mark_live(used) for body in self.bodies), strict=True))


@dataclass(eq=False, kw_only=True)
class Loop(Control):
    """Its first body takes `fixed` operands that stay, and `carried` ones that each round replaces."""

    fixed: int
    carried: int

    def mark_live(self, used: Flags) -> Flags:
        while True:  # A later round may need what no output does.
            needed = self.bodies[0].mark_live(used)
            carry = list(map(any, zip(used[: self.carried], needed[self.fixed :], strict=False)))
            if carry == list(used[: self.carried]):
                return *needed[: self.fixed], *carry, *needed[self.fixed + self.carried :]
            used = *carry, *used[self.carried :]


@dataclass(eq=False, kw_only=True)
class Scan(Loop):
    """Each round also gets a row of every further operand, and gives a row of every further result."""

    length: int
    reverse: bool = False


@dataclass(eq=False, kw_only=True)
class While(Loop):
    """Its second body says whether to go on, from the first `tested` operands and the carried ones."""

    tested: int

    def mark_live(self, used: Flags) -> Flags:
        needed = self.bodies[1].mark_live()
        carry = list(map(any, zip(used, needed[self.tested :], strict=False)))
        return *needed[: self.tested], *super().mark_live(carry)
