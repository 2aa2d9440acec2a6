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
from opdiff.model.examination import Examination
from opdiff.model.recapture import recapture
from opdiff.model.recorded import Recorded
from opdiff.model.scripts import scripts_of
from opdiff.model.source import ModelSource
from opdiff.model.traced import Traced
from opdiff.report.schema import Row
from opdiff.runners.options import own_options
from opdiff.settings import Limits, Mode, Settings, Tolerance
from opdiff.store import Excerpt, Outcome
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
    checks_derivative: bool
    writes_scripts: bool
    writes_shard = True

    @classmethod
    def of(cls, settings: Settings, stored: Excerpt) -> Self:
        assert settings.model is not None
        worker = replace(WorkerConfig.of(settings, settings.subject), most_workers=1)
        source = ModelSource.named(settings.model)
        writes_scripts = settings.investigate > 0 and settings.mode is not Mode.JAX_ONLY
        own = source, settings.tolerance, settings.limits, settings.checks_derivative, writes_scripts
        return cls(worker, settings.timeout, (WHOLE_CASE,), stored, *own)

    def run(self, context: Context) -> pa.Table:
        extra = self.timeout * (TIMEOUT_FACTOR - 1)
        scripts = context.guarded(self.cases[0], "capture", lambda: self._capture(context), extra)
        if isinstance(scripts, Outcome):
            raise Refusal(f"the model {scripts.reason} while it was captured.")
        return pa.Table.from_pylist(scripts)

    def read(self, result: Result) -> Path:
        assert result.shard is not None
        return result.shard

    def _capture(self, context: Context) -> list[Row]:
        """Gives the scripts of its findings. They name the user's file, and so stay out of the dump."""
        is_eager = self.worker.runner.path == "eager"
        capture = Capture(self.source, self.tolerance, self.limits, context.shard.add, is_eager)
        with own_options():
            if context.records:
                recapture(capture, self._traced(), Recorded(context.records.values()))
                return []
            examination = Examination(capture, self._traced(), self.checks_derivative)
            examination.run()
            seen_with = f"jax {jax.__version__} on {context.worker.sites[0].device}"
            return scripts_of(examination.showings if self.writes_scripts else (), self.source, seen_with)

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
