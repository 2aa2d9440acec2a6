"""Reading stored files that hold a fault only in words: a model's dump, and the results of release 0.1."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.judge import Blame, Cause, Diagnosis, Fault, Status, Summary
from opdiff.report.schema import FAULT, RESULTS, Row, rows_of, with_column

_DETAIL = re.compile(r"(.*?)(?:(?:, )?draw (\d+)(?:, element \[([\d, ]+)\])?)?", re.S)
_NOT_CHECKED = re.compile(r"no truth|this catalogue has no|the dump holds|jax-op-diff ran|\d+ devices cannot")
_UNCHECKED_COLUMNS = ("op_name", "category", "status", "notes")
_LARGE = re.compile(
    r"([\dx]+) values(?:, one NaN at (\d+)|, (\d+) NaN)?(?:, one infinite at (\d+)|, (\d+) infinite)?"
)


def upgraded(table: pa.Table) -> pa.Table:
    """Stored results with today's columns. Those that they lack are derived, or else empty."""
    whole = pa.concat_tables([RESULTS.empty_table(), table], promote_options="permissive").select(
        RESULTS.names
    )
    if "unchecked" not in table.column_names:
        whole = with_column(whole, "unchecked", list(map(_unchecked, rows_of(table, _UNCHECKED_COLUMNS))))
    if "fault_data" in table.column_names:
        return whole
    data = [[fault_of(cell).to_json() for cell in row["faults"]] for row in rows_of(table, ["faults"])]
    lacks = pc.match_substring(table["notes"], "no program was stored").to_pylist()
    return with_column(with_column(whole, "fault_data", data), "lacks_program", lacks)


def _unchecked(row: Row) -> str:
    is_asked = _NOT_CHECKED.match(row["notes"]) or (
        row["category"] == "model" and "debug_" not in row["op_name"]
    )
    return str(row["notes"]) if row["status"] == Status.UNSUPPORTED and is_asked else ""


def fault_of(cell: Mapping[str, Any]) -> Fault:
    """The inverse of `words.cell`, except that the circumstances stay in words."""
    found, given = _DETAIL.fullmatch(cell["detail"]), cell["worst_input"]
    assert found is not None
    elementwise = not re.search(r"[;\[]|values", given)
    numbers = {
        name: cell[name] for name in FAULT.names if FAULT.field(name).type != pa.string() and name in cell
    }
    return Fault(
        Cause(cell["cause"]),
        Blame(cell["blame"]),
        **numbers,
        **{name: _value(cell[name]) for name in ("subject_value", "baseline_value", "true_value")},
        inputs=_values(given) if elementwise else (),
        operands=() if elementwise else tuple(map(_operand, given.split("; "))),
        label=found[1],
        draw=int(found[2]) if found[2] else None,
        index=_values(found[3] or ""),
        diagnosis=Diagnosis(cell["verdict"]),
    )


def _value(text: str) -> Any:
    for number in (int, float, complex):
        with suppress(ValueError):
            return number(text)
    return {"": None, "True": True, "False": False}.get(text, (text,))


def _values(text: str) -> tuple[Any, ...]:
    return tuple(map(_value, text.split(", "))) if text else ()


def _operand(text: str) -> Summary:
    if not (found := _LARGE.fullmatch(text)):
        values = _values(text.strip("[]"))
        return Summary((len(values),) if text.startswith("[") else (), values)
    nans, infinities = ((1, int(found[at])) if found[at] else (int(found[at + 1] or 0), 0) for at in (2, 4))
    return Summary(tuple(map(int, found[1].split("x"))), None, nans, infinities)
