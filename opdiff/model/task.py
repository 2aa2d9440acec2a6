"""The task that loads a user's model and captures it into a shard."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pyarrow as pa

from opdiff.cases import DTYPES, WHOLE_MODEL, Case
from opdiff.cases.memory import aligned_copy
from opdiff.errors import Refusal
from opdiff.model.capture import Capture
from opdiff.model.recapture import recapture
from opdiff.model.recorded import Recorded
from opdiff.model.source import ModelSource
from opdiff.model.traced import Traced
from opdiff.report.schema import to_table
from opdiff.runners.options import own_options
from opdiff.settings import Limits, Settings, Tolerance
from opdiff.store import Excerpt
from opdiff.worker.config import WorkerConfig
from opdiff.worker.context import Context
from opdiff.worker.task import Result, Task

TIMEOUT_FACTOR = 30
"""`timeout` is for one kernel, and a model runs thousands."""
WHOLE_CASE = Case(WHOLE_MODEL, "default", "bool", "scalar", "all")
"""Stands for a model whose equations are not known yet."""


@dataclass(frozen=True)
class CaptureTask(Task[Path]):
    """Its one case stands for the model. With `stored` cases, it holds the model to those."""

    source: ModelSource
    tolerance: Tolerance
    limits: Limits
    writes_shard = True

    @classmethod
    def of(cls, settings: Settings, stored: Excerpt) -> Self:
        assert settings.model is not None
        worker = replace(WorkerConfig.of(settings, settings.subject), most_workers=1)
        source = ModelSource.named(settings.model)
        return cls(
            worker, settings.timeout, (WHOLE_CASE,), stored, source, settings.tolerance, settings.limits
        )

    def run(self, context: Context) -> pa.Table:
        extra = self.timeout * (TIMEOUT_FACTOR - 1)
        if failed := context.guarded(self.cases[0], "capture", lambda: self._capture(context), extra):
            raise Refusal(f"the model {failed.reason} while it was captured.")
        return to_table([])

    def read(self, result: Result) -> Path:
        assert result.shard is not None
        return result.shard

    def _capture(self, context: Context) -> None:
        is_eager = self.worker.runner.path == "eager"
        capture = Capture(self.source, self.tolerance, self.limits, context.shard.add, is_eager)
        with own_options():
            if context.records:
                recapture(capture, self._traced(), Recorded(context.records.values()))
            else:
                capture.run(self._traced())

    def _traced(self) -> Traced:
        function, arguments = self.source.load()
        leaves, structure = jax.tree.flatten(arguments)
        del arguments  # So that each weight is freed as its copy is made.
        for at in range(len(leaves)):
            leaves[at] = _aligned(leaves[at])
        return Traced.of(self.source, function, jax.tree.unflatten(structure, leaves))


def _aligned(leaf: Any) -> Any:
    is_plain = isinstance(leaf, np.ndarray) and leaf.dtype.name in DTYPES
    return aligned_copy(leaf, leaf.dtype) if is_plain else leaf
