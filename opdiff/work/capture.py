"""The task that captures a model into a shard."""

from dataclasses import dataclass

from opdiff.cases.case import Case
from opdiff.errors import Refusal
from opdiff.model.capture import Capture
from opdiff.model.source import ModelSource
from opdiff.settings import Limits, Tolerance
from opdiff.store.record import Record
from opdiff.work.bench import Bench

_STAGE = "capture"
# `timeout` is for one kernel, and a capture runs thousands.
_KERNELS_OF_TIME = 30


@dataclass(frozen=True)
class CaptureModel:
    source: ModelSource
    tolerance: Tolerance
    limits: Limits

    def __call__(self, bench: Bench, case: Case, stored: Record | None) -> Refusal | None:
        if death := bench.batch.casualties.get((case.id, _STAGE)):
            return Refusal(f"the model {death.reason} while it was captured.")
        try:
            with bench.watch.running(case.id, _STAGE, bench.post.timeout * _KERNELS_OF_TIME):
                Capture(self.source, self.tolerance, self.limits, bench.shard.add).run()
        except Refusal as refusal:
            return refusal
        return None
