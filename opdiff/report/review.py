"""A job's results in the light of the known differences."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.judge import FAILURES, Blame, Cause, Diagnosis, Fault, Status
from opdiff.names import is_glob
from opdiff.report.findings import Finding, Findings
from opdiff.report.known import CASE_COLUMNS, Action, Known, versions_of
from opdiff.report.schema import Row, faults_of, rows_of, with_column
from opdiff.settings import PREVIEWS, FailOn

_COLUMNS = (
    *CASE_COLUMNS.values(),
    *("case_id", "job", "subject", "baseline", "status", "all_close", "coverage", "fault_data"),
    *("unchecked", "torch_missing"),
    *("source", "stack", "equation", "harm"),
    *("baseline_source", "baseline_stack", "function", "module", "share"),
)
_FAILING = (Status.DIFF, Status.ERROR, Status.CRASH, Status.TIMEOUT)


@dataclass(frozen=True)
class Review:
    job: str
    table: pa.Table
    findings: list[Finding]
    unchecked: list[Finding]
    """What was asked for and not judged. Entries cover these as they do findings."""
    stale: list[Known]
    counts: Counter[str]
    provenance: Mapping[str, Any]
    entries: Sequence[Known]
    notes: Sequence[str]
    conclusion: str
    files: dict[str, str] = field(default_factory=dict)
    """What the findings refer to, by its path in the report folder."""
    products: list[str] = field(default_factory=list)
    """A line for each thing that the job wrote besides its reports."""

    def remarks(self) -> list[tuple[str, str]]:
        """The id or the line, and the remarks, of each lowered program that has some."""
        remarked = self.table.filter(pc.not_equal(self.table["remarks"], ""))
        rows = rows_of(remarked, ("case_id", "op_name", "source", "remarks"))
        places = (
            (f"{row['source']} {row['op_name']}" if row["source"] else row["case_id"], row["remarks"])
            for row in rows
        )
        return list(dict.fromkeys(places))

    @property
    def places(self) -> list[str | None]:
        """The user's lines that its rows name."""
        return [
            one for name in ("source", "baseline_source") for one in self.table[name].unique().to_pylist()
        ]

    @property
    def listed(self) -> list[Finding]:
        """The rows of a table of findings: the findings, and then each part that was not checked."""
        return [*self.findings, *(one for one in self.unchecked if not (one.known and one.known.shipped))]

    def not_checked(self) -> list[str]:
        """A line for each thing that was not checked and that no entry covers."""
        cases = Counter[tuple[str, str]]()
        for one in self.unchecked:
            if not one.known:
                cases[one.place, one.fault.label] += one.cases
        return [f"{place} ({count}): {reason}" for (place, reason), count in cases.items()]

    def fails(self, fail_on: FailOn) -> bool:
        statuses = (*_FAILING, Status.CLOSE) if fail_on is FailOn.BITS else _FAILING
        has_failed = self.stale or self.not_checked() or any(self.counts[one] for one in statuses)
        return fail_on is not FailOn.NEVER and bool(has_failed)


def review(
    job: str,
    table: pa.Table,
    known: Sequence[Known],
    provenance: Mapping[str, Any],
    types: Sequence[type[Finding]] = (Finding,),
) -> Review:
    versions = versions_of(provenance)
    # Conventions go first, so that one is reported once even if a user's entry covers it too.
    entries = sorted((one for one in known if one.action is not Action.SKIP), key=lambda one: not one.shipped)

    @cache
    def entries_for(op: str) -> list[Known]:
        return [one for one in entries if len(one.op) != 1 or one.op[0] == op or _is_open(one.op[0])]

    def cover(row: Row, fault: Fault) -> tuple[Fault, Known | None]:
        concerned = [one for one in entries_for(row["op_name"]) if one.concerns(row, fault, provenance)]
        needed.update(concerned)
        return fault, next((one for one in concerned if one.bounds(row, fault)), None)

    findings, unchecked, statuses = Findings(types, versions), Findings(types, versions), []
    tested: set[Known] = set()
    needed: set[Known] = set()
    table = with_column(table, "job", [job] * len(table))
    for row in rows_of(table, _COLUMNS):
        untested = (one for one in entries_for(row["op_name"]) if one not in tested)
        tested.update([one for one in untested if one.is_tested_by(row, provenance)])
        findings.add(row, covered := [cover(row, fault) for fault in faults_of(row)])
        statuses.append(_status(row, covered))
        if row["unchecked"]:
            gap = Fault(Cause.UNCHECKED, Blame.UNKNOWN, label=row["unchecked"], diagnosis=Diagnosis.UNCHECKED)
            unchecked.add(row, [cover(row, gap)])
    stale = [one for one in entries if one in tested - needed]
    table = with_column(table, "status", statuses)
    table = with_column(table, "verdict", list(map(_verdict, rows_of(table, ("verdict", "unchecked")))))
    ranked, kinds = findings.ranked(), dict.fromkeys(types)
    notes = [*_preview_notes(table), *(note for one in kinds for note in one.notes(table))]
    conclusion = " ".join(filter(None, (one.conclusion(table, ranked, versions) for one in kinds)))
    return Review(
        job, table, ranked, unchecked.ranked(), stale, Counter(statuses), provenance, known, notes, conclusion
    )


def previewed_chips(table: pa.Table) -> list[str]:
    labels = {*pc.unique(table["subject"]).to_pylist(), *pc.unique(table["baseline"]).to_pylist()}
    return [chip for path, chip in PREVIEWS.items() if f"jax:cpu:{path}" in labels]


def _preview_notes(table: pa.Table) -> list[str]:
    return [
        f"jax:cpu:like_{chip} is a preview of a {chip.upper()}'s dots and convolutions, and not a run on the "
        "chip. Everything else has the CPU's numbers."
        for chip in previewed_chips(table)
    ]


def provenance_rows(reviews: Sequence[Review]) -> Iterator[list[str]]:
    flat = [
        {
            f"{key} {name}".strip(): str(value)
            for key, item in one.provenance.items()
            for name, value in (item.items() if isinstance(item, dict) else [("", item)])
        }
        for one in reviews
    ]
    for key in dict.fromkeys(key for one in flat for key in one):
        if any(values := [one.get(key, "") for one in flat]):
            yield [key, *values]


def _is_open(pattern: str) -> bool:
    return is_glob(pattern) or pattern.startswith("!")


def _verdict(row: Row) -> str | None:
    """Stored results may have the word already."""
    if not row["unchecked"]:
        return row["verdict"]
    return " ".join(dict.fromkeys([*(row["verdict"] or "").split(), Diagnosis.UNCHECKED]))


def _status(row: Row, covered: Sequence[tuple[Fault, Known | None]]) -> str:
    if not covered:
        return str(row["status"])
    causes = [fault.cause for fault, known in covered if known is None]
    if not causes:
        return Status.KNOWN
    return next((cause for cause in FAILURES if cause in causes), Status.DIFF)
