"""The table of results: one row for each case."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from opdiff.judge import Fault

Row = dict[str, Any]

_TEXT, _NUMBER, _FLAG, _COUNT = pa.string(), pa.float64(), pa.bool_(), pa.int64()
DISTANCES = (
    *(f"{fold}_{name}" for name in ("abs_error", "rel_error", "ulp_diff") for fold in ("max", "mean")),
    "matrix_rel_fro_error",
)


def _columns(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


FAULT = pa.struct(
    [
        *_columns(_TEXT, "cause", "blame"),
        *_columns(_COUNT, "elements", "output", "place", "batch"),
        *_columns(_NUMBER, "excess", "ulp", "bits_kept", "slack", "error"),
        *_columns(_TEXT, "worst_input", "subject_value", "baseline_value", "true_value", "detail", "verdict"),
    ]
)

_BINADE = pa.struct([("ulp", _NUMBER), ("input_bits", _COUNT)])
PROFILE = pa.struct([("histogram", pa.list_(_COUNT)), ("binades", pa.list_(_BINADE))])
CURVE = pa.struct(
    [("histogram", pa.list_(pa.int32())), ("inputs", pa.list_(_NUMBER)), ("ulp", pa.list_(pa.float32()))]
)
LINE_MATCH = pa.struct(
    [*_columns(_TEXT, "side", "source"), *_columns(_COUNT, "matched", "computed"), ("twins", pa.list_(_TEXT))]
)

# jax-op-diff's 17 columns come first, in its order.
RESULTS = pa.schema(
    [
        *_columns(_TEXT, "op_name", "category", "dtype", "shape"),
        *_columns(_NUMBER, *DISTANCES),
        *_columns(_FLAG, "all_close", "jax_has_nan", "torch_has_nan", "torch_missing"),
        *_columns(_TEXT, "error_msg", "notes"),
        *_columns(_TEXT, "case_id", "variant", "inputs", "transform", "subject", "baseline", "status"),
        *_columns(_NUMBER, "subject_ulp", "baseline_ulp"),
        *_columns(_COUNT, "mpfr_sample", "constant_bytes", "ops_without_source"),
        *_columns(_TEXT, "remarks", "coverage", "causes", "job"),
        *_columns(_TEXT, "verdict", "source", "stack"),
        *_columns(_COUNT, "equation"),
        *_columns(_NUMBER, "harm"),
        *_columns(_TEXT, "subject_device", "subject_resource", "subject_node"),
        *_columns(_TEXT, "baseline_device", "baseline_resource", "baseline_node"),
        *_columns(_TEXT, "baseline_source", "baseline_stack", "function", "module"),
        *_columns(_NUMBER, "share"),
        *_columns(_TEXT, "unchecked"),
        ("faults", pa.list_(FAULT)),
        *_columns(PROFILE, "subject_profile", "baseline_profile"),
        *_columns(CURVE, "subject_curve", "baseline_curve"),
        # For the reports alone: each fault as `Fault.to_json` gives it, an equation that has no program,
        # and one that is judged by the user's own program and not by its export.
        ("fault_data", pa.list_(_TEXT)),
        *_columns(_FLAG, "lacks_program", "is_live"),
        # How far an equation's result was from float64 in the model's run, relative and by norm.
        *_columns(_NUMBER, "run_error"),
        # For each line of a port and its original: how many of its values match, and on which lines.
        ("line_matches", pa.list_(LINE_MATCH)),
    ]
)


def to_table(rows: Sequence[Row]) -> pa.Table:
    return pa.Table.from_pylist(list(rows), RESULTS)


def rows_of(table: pa.Table, columns: Sequence[str] | None = None) -> Iterator[Row]:
    """A few thousand at a time, because as dictionaries they are many times the size of the table."""
    for batch in (table.select(columns) if columns else table).to_batches(max_chunksize=2048):
        yield from batch.to_pylist()


def faults_of(row: Row) -> list[Fault]:
    return list(map(Fault.from_json, row["fault_data"]))


def with_column(table: pa.Table, name: str, values: Sequence[Any]) -> pa.Table:
    field = table.schema.field(name)
    return table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))


def to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def from_bytes(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
