"""Writing a file of known differences."""

import glob
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml

from opdiff.judge import FAILURES, Blame, Cause
from opdiff.report import words
from opdiff.report.findings import Finding
from opdiff.report.known import NO_BASELINE, Action, Known
from opdiff.report.known_file import FORMAT_VERSION, KEYS
from opdiff.report.review import Review
from opdiff.settings import Mode

Entry = dict[str, Any]
_ORDER = [*(key for key in KEYS if key != "reason"), "reason"]


def as_file(entries: Iterable[Entry]) -> str:
    document = {"format_version": FORMAT_VERSION, "known": list(entries)}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=110)


def as_written(known: Known) -> Entry:
    blank = Known("", "")
    entry = {key: value for key in KEYS if (value := getattr(known, key)) != getattr(blank, key)}
    for key, value in entry.items():
        if isinstance(value, tuple):
            entry[key] = list(map(str, value)) if len(value) > 1 else str(value[0])
        elif isinstance(value, str):
            entry[key] = str(value)
    return entry


def acceptances(review: Review) -> list[Entry]:
    """Entries that cover what no entry covers yet, as tightly as it was measured."""
    mode = {"mode": str(Mode.LOWERING)} if review.provenance.get("mode") == Mode.LOWERING else {}
    fresh = [{**_acceptance(one), **mode} for one in (*review.findings, *review.unchecked) if not one.known]
    return [{key: entry[key] for key in _ORDER if entry.get(key)} for entry in fresh]


def _acceptance(finding: Finding) -> Entry:
    row, fault = finding.row, finding.fault
    entry = {
        **{key: name if key == "case" else glob.escape(name) for key, name in finding.identity().items()},
        "runner": row["baseline" if fault.blame == Blame.BASELINE else "subject"],
        "baseline": row["baseline"] or NO_BASELINE,
        "cause": str(fault.cause),
        "blame": str(fault.blame),
    }
    if fault.cause is Cause.UNCHECKED:
        return {**entry, "message": fault.label, "reason": "Accepted without a check"}
    families = list(filter(None, finding.sizes))
    return {
        **entry,
        "inputs": families[0] if len(families) == 1 else families,
        "action": str(Action.EXPECT_ERROR) if fault.cause in FAILURES else None,
        "message": words.detail(fault) if fault.cause == Cause.ERROR and finding.one_detail else None,
        "max_ulp": _bound({name: one.ulp for name, one in finding.sizes.items()}, _to_hundredths),
        "max_elements": _bound({name: one.elements or None for name, one in finding.sizes.items()}, int),
        "max_error": _bound({name: one.error for name, one in finding.sizes.items()}, _to_three_digits),
        "reason": f"Accepted as measured: {finding.summary}",
    }


def _bound(sizes: Mapping[str, Any], round_up: Callable[[Any], float]) -> float | dict[str, float] | None:
    """One for each input family, so that an error on extreme inputs excuses none on ordinary ones."""
    if not any(sizes.values()):
        return None
    bounds = {family: math.inf if size is None else round_up(size) for family, size in sizes.items()}
    return bounds if len(set(bounds.values())) > 1 else max(bounds.values())


def _to_hundredths(ulp: float) -> float:
    return ulp if ulp > 2**40 else math.ceil(ulp * 100 + 1e-6) / 100


def _to_three_digits(error: float) -> float:
    return float(f"{error * 1.01:.3g}")
