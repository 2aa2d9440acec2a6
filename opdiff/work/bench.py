"""A worker's runners during one batch, with every call into them watched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.judge.stability import instability
from opdiff.judge.verdict import Blame, Fault, Status
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import op_of, row_by_row, rows_per_call
from opdiff.runners.base import Runner
from opdiff.store.record import NOWHERE, Outcome, Record, Site
from opdiff.store.writer import ShardWriter
from opdiff.work.order import BASELINE, ENGINE, SUBJECT, Batch
from opdiff.work.watch import Watch
from opdiff.work.worker import worker_for

# `timeout` is for kernels. Making inputs and judging on MPFR may rightly take longer.
_ENGINE_TIMEOUT = 900.0
_SMALLER_BATCHES = (1, 3)
T = TypeVar("T")


@dataclass(frozen=True)
class Contender:
    """One side of a case. A baseline that is JAX itself may run another form of the op."""

    side: str
    site: Site
    runner: Runner
    op: Op
    case: Case
    note: str = ""


class Bench:
    def __init__(self, batch: Batch, node: str, watch: Watch, shard: ShardWriter) -> None:
        self.batch, self.post, self.watch, self.shard = batch, batch.post, watch, shard
        self.worker = worker_for(batch.post, node)

    def inputs(self, op: Op, case: Case, stored: Record | None) -> tuple[Array, ...]:
        return (
            stored.inputs
            if stored and (stored.inputs or stored.equation)
            else op.inputs(case, self.post.seed)
        )

    def subject(self, op: Op, case: Case) -> Contender:
        return Contender(SUBJECT, self.worker.sites[0], self.worker.runners[0], op, case)

    def live_baseline(self, op: Op, case: Case, stored: Record | None) -> Contender | None:
        """None if the baseline is stored, or there is none."""
        spec, sites = self.post.runner, self.worker.sites
        stored = stored if stored and stored.site != NOWHERE else None
        if stored.site.is_jax if stored else self.post.baseline is None:
            return None
        # Another JAX runner can answer the same question. PyTorch, or this very runner, would ask another.
        if stored or not sites[1].is_jax or self.post.baseline == spec:
            own = replace(self.subject(op, case), side=BASELINE)
            if (rows := row_by_row(case)) and (plain := op_of(self.worker.ops, rows)):
                return replace(own, op=plain, case=rows, note="the baseline runs row by row")
            if op.is_chain:
                eager = replace(spec, path="eager")
                site, runner = replace(sites[0], runner=eager.label), self.worker.also(eager)
                return replace(own, site=site, runner=runner, note="the baseline runs step by step")
        return None if stored else Contender(BASELINE, sites[1], self.worker.runners[1], op, case)

    def guarded(
        self, case: Case, stage: str, action: Callable[[], T], extra_seconds: float = 0
    ) -> T | Outcome:
        """An `Outcome` in place of the answer if this very stage ended an earlier attempt at the batch."""
        if casualty := self.batch.casualties.get((case.id, stage)):
            return casualty
        with self.watch.running(case.id, stage, self.post.timeout + extra_seconds):
            return action()

    def run(self, case: Case, who: Contender, inputs: Sequence[Array]) -> Outcome:
        return self.guarded(case, who.side, partial(who.runner.run, who.op, who.case, inputs))

    @contextmanager
    def engine(self, case: Case) -> Iterator[None]:
        with self.watch.running(case.id, ENGINE, max(self.post.timeout, _ENGINE_TIMEOUT)):
            yield

    def instabilities(
        self,
        op: Op,
        case: Case,
        inputs: Sequence[Array],
        subject: Outcome,
        live: Contender | None,
        baseline: Outcome | None,
    ) -> list[Fault]:
        ours = self.subject(op, case)
        faults = [self._repeated(case, ours, inputs, subject)]
        if live and baseline and (live.site, live.case) == (ours.site, case):
            again = instability(inputs, subject.outputs, baseline.outputs, Blame.SUBJECT, "in a second run")
            faults[0] = again or faults[0]
        elif live and baseline:
            faults.append(self._repeated(case, live, inputs, baseline))
        return [fault for fault in faults if fault]

    def _repeated(self, case: Case, who: Contender, inputs: Sequence[Array], first: Outcome) -> Fault | None:
        """Run the first call again. Under `vmap`, also run its first rows in smaller batches."""
        rows = rows_per_call(who.op) if who.site.is_jax else 0
        repeats = {rows or 1: "in a second run"}
        repeats |= {size: f"in a batch of {size}, not {rows}" for size in _SMALLER_BATCHES if rows}
        for draws, how in repeats.items() if first.status is Status.RECORDED else ():
            again = self.run(case, who, [array[:draws] for array in inputs])
            if fault := instability(inputs, first.outputs, again.outputs, Blame(who.side), how):
                return replace(fault, batch=draws if rows else None)
        return None
