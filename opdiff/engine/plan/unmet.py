"""Rows for what a job's filters ask for and no case gives, so that a gate does not pass on it."""

from collections.abc import Iterator

from opdiff.cases import Case
from opdiff.cases.dtypes import dtype_pattern
from opdiff.engine.plan.jobs import Job
from opdiff.engine.plan.workload import Workload
from opdiff.judge import Verdict
from opdiff.names import fold, is_glob, matches
from opdiff.ops.catalogue import catalogue
from opdiff.report.rows import result_row
from opdiff.report.schema import Row
from opdiff.settings import FailOn, Mode, Selection
from opdiff.store import Site

CATEGORY = "request"
_FIELDS = {"ops": "op", "variants": "variant", "dtypes": "dtype_name", "shapes": "shape"}
_FIELDS |= {"inputs": "inputs", "transforms": "transform"}


def named_ops(job: Job) -> list[str]:
    """Those that a filter gives by their own name, and not by a glob."""
    typed = [name for one in job.selections for name in (*one.ops, *(id.split("/")[0] for id in one.cases))]
    return sorted({fold(name) for name in typed if not is_glob(name)})


def unmet_rows(job: Job, workload: Workload) -> list[Row]:
    if job.settings.fail_on is FailOn.NEVER:
        return []
    reasons = {key: why for one in job.selections for key, why in _unmet(job, one, workload)}
    site = Site(job.settings.subject.label, "", "", "")
    return [
        result_row(
            Case(key, "default", "bool", "scalar", f"request{at}"),
            CATEGORY,
            Verdict.not_checked(why),
            site,
            None,
        )
        for at, ((key, _), why) in enumerate(reasons.items(), start=1)
    ]


def _unmet(job: Job, selection: Selection, workload: Workload) -> Iterator[tuple[tuple[str, str], str]]:
    """By the key and the pattern that was typed."""
    ids = (
        {one for case, kind in workload.kinds.items() for one in (case.id, kind.row_id(case))}
        if selection.cases
        else ()
    )
    for pattern in selection.cases:
        if not any(matches(one, [pattern]) for one in ids):
            yield ("cases", pattern), f"no case matches {pattern}"
    if job.settings.mode is Mode.REPLAY:
        yield from _not_stored(selection, workload)
    elif not job.settings.model:
        yield from _not_exhaustive(job, selection, workload)


def _not_stored(selection: Selection, workload: Workload) -> Iterator[tuple[tuple[str, str], str]]:
    stored = {key: {getattr(case, field) for case in workload.entries} for key, field in _FIELDS.items()}
    stored["categories"] = {entry.category for entry in workload.entries.values()}
    for key, names in stored.items():
        for typed in getattr(selection, key):
            pattern = dtype_pattern(typed) if key == "dtypes" else typed
            if not any(matches(name, [pattern]) for name in names):
                yield (key, typed), f"the dump has no case of {typed}"


def _not_exhaustive(
    job: Job, selection: Selection, workload: Workload
) -> Iterator[tuple[tuple[str, str], str]]:
    """All of float32 was asked for by name, of an op that has float32."""
    asks_for_float32 = "float32" in map(dtype_pattern, selection.dtypes)
    if not (asks_for_float32 and "exhaustive" in map(fold, selection.inputs)) or selection.cases:
        return
    ops = catalogue(job.settings.plugins)
    swept = {
        case.op for case in workload.kinds if (case.dtype_name, case.inputs) == ("float32", "exhaustive")
    }
    for name in named_ops(job):
        if name in ops and name not in swept and "float32" in ops[name].dtypes:
            yield ("ops", name), f"{name} has no exhaustive float32 sweep in this mode"
