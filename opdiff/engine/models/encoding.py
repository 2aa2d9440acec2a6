"""The facts of a model's case as the JSON text that a dump holds."""

import json
from dataclasses import replace
from typing import Any

from opdiff.cases import DTYPES
from opdiff.checks.kernel.facts import Facts
from opdiff.judge import Cause, Fault
from opdiff.report import words
from opdiff.report.migration import fault_of

RESTART = "the float64 run starts anew after"


def facts_as_json(facts: Facts) -> str:
    """Each fault is there in words, for those who read the dump themselves, and as data."""
    faults = [{**words.cell(one), "data": one.to_json()} for one in facts.faults]
    remedy = next((one.facts["remedy"] for one in facts.faults if "remedy" in one.facts), "")
    stored = {**vars(facts), "faults": faults, "remedy": remedy}
    del stored["restarts"]  # The note has them.
    if not facts.runner:
        del stored["runner"]
    return json.dumps(stored, separators=(",", ":"))


def facts_from_json(text: str) -> Facts:
    """It raises KeyError, TypeError or ValueError on text that is not an equation's."""
    stored = dict(json.loads(text))
    remedy, cells = stored.pop("remedy", ""), stored.pop("faults", [])
    facts = Facts(**stored)
    if unknown := {*facts.outputs, facts.harm_dtype or "bool"} - set(DTYPES):
        raise ValueError(f"there is no dtype {unknown.pop()!r}")
    restarts = [one.removeprefix(f"{RESTART} ") for one in facts.note.split("; ") if one.startswith(RESTART)]
    return replace(facts, faults=[_fault(one, remedy, facts.harm) for one in cells], restarts=restarts)


def _fault(cell: dict[str, Any], remedy: str, harm: float) -> Fault:
    if "data" in cell:
        words.detail(fault := Fault.from_json(cell["data"]))  # A damaged one fails here, and not in a report.
        return fault
    fault = replace(fault_of(cell), facts={"remedy": remedy})
    return (
        replace(fault, error=harm)
        if fault.error is None and fault.cause is Cause.ACCURACY and harm
        else fault
    )
