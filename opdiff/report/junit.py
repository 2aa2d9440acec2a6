"""The results as JUnit XML, with a test for each case."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from opdiff.judge import Status
from opdiff.report.review import Review
from opdiff.report.schema import Row, rows_of

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_TAGS = {Status.DIFF: "failure", Status.UNSUPPORTED: "skipped"}
_TAGS |= dict.fromkeys((Status.ERROR, Status.CRASH, Status.TIMEOUT), "error")
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def _add(parent: Element, tag: str, **attributes: str) -> Element:
    return SubElement(parent, tag, {key: _NOT_IN_XML.sub(" ", text) for key, text in attributes.items()})


def _message(row: Row) -> str:
    keys = ("worst_input", "subject_value", "baseline_value", "true_value", "detail")
    faults = [
        ", ".join([fault["cause"], *(f"{key} {fault[key]}" for key in ("blame", "ulp", *keys) if fault[key])])
        for fault in row["faults"]
    ]
    return "; ".join(faults) or str(row["notes"])


def write_junit(path: Path, reviews: Sequence[Review]) -> None:
    root = Element("testsuites")
    for review in reviews:
        suite = _add(root, "testsuite", name=review.job or "opdiff")
        for row in rows_of(review.table, ("op_name", "case_id", "status", "notes", "faults")):
            test = _add(suite, "testcase", classname=row["op_name"], name=row["case_id"])
            if tag := _TAGS.get(row["status"]):
                _add(test, tag, type=row["status"], message=_message(row))
        for entry in review.stale:
            test = _add(suite, "testcase", classname="known differences", name=entry.origin)
            _add(test, "failure", type="stale", message=f"its cases pass: {entry.reason}")
        for line in review.not_checked():
            test = _add(suite, "testcase", classname="not checked", name=line)
            _add(test, "failure", type="unchecked", message=line)
        counts = {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in _COUNTS.items()}
        suite.attrib |= {"tests": str(len(suite)), **counts}
        if review.notes:
            _add(suite, "system-out").text = _NOT_IN_XML.sub(" ", "\n".join(review.notes))
    ElementTree(root).write(path, "utf-8", xml_declaration=True)
