"""What a worker finds out about the case of a finding."""

from dataclasses import dataclass

from opdiff.cases.case import Case
from opdiff.ops.transforms.transformed import op_of
from opdiff.store.record import Record
from opdiff.work.bench import Bench
from opdiff.work.equations import StoredEquation
from opdiff.work.evidence import programs_of


@dataclass(frozen=True)
class Investigate:
    def __call__(self, bench: Bench, case: Case, stored: Record | None) -> dict[str, str]:
        op = StoredEquation(stored).op if stored and stored.equation else op_of(bench.worker.ops, case)
        assert op is not None
        return programs_of(bench, op, case, stored)
