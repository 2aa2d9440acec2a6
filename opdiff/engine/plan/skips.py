"""The cases that a known entry keeps from running."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdiff.engine.plan.workload import Workload
from opdiff.judge import Status, Verdict
from opdiff.ops.catalogue import catalogue
from opdiff.report.known import Action, Known
from opdiff.report.rows import result_row
from opdiff.report.schema import Row
from opdiff.settings import Settings
from opdiff.store import Site


def skipped_rows(
    settings: Settings, workload: Workload, known: Sequence[Known], provenance: Mapping[str, Any]
) -> list[Row]:
    entries = [entry for entry in known if entry.action is Action.SKIP]
    ops, rows = catalogue(settings.plugins), []
    subject = Site(settings.subject.label, "", "", "")
    live = Site(settings.baseline.label, "", "", "") if settings.baseline else None
    for case, kind in workload.kinds.items() if entries else ():
        stored = workload.entries.get(case)
        category, baseline = (stored or ops.get(case.op) or kind).category, stored.site if stored else live
        row = result_row(case, category, Verdict(Status.KNOWN), subject, baseline)
        if entry := next((one for one in entries if one.applies(row, provenance)), None):
            rows.append({**row, "notes": f"skipped: {entry.reason}"})
    return rows
