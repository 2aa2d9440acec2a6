"""Elementwise values for ops that only some input families can tell anything about."""

from dataclasses import dataclass

from opdiff.cases.inputs import Slot
from opdiff.cases.values import Values


@dataclass(frozen=True)
class SomeValues(Values):
    besides_normal: tuple[str, ...] = ()

    def families(self, slot: Slot) -> tuple[str, ...]:
        return tuple(name for name in super().families(slot) if name in ("normal", *self.besides_normal))
