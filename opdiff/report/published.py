"""Errors on TPUs as the JAX project publishes them. opdiff did not measure these."""

import csv
from collections.abc import Collection, Sequence
from importlib.resources import files

from opdiff.cases import DTYPES
from opdiff.judge.question import is_torch
from opdiff.report.review import Review
from opdiff.report.schema import Row
from opdiff.settings import Mode, Tolerance

CREDIT = "Published by the JAX project (jax-ml/jax, docs/accuracy.md, 2026-09-18), not measured in this run."
TPUS = {"tpu_v2_to_v5e": "v2 to v5e", "tpu_v5p": "v5p", "tpu_v6e": "v6e", "tpu_7x": "7x"}
_FAR_WORSE = 4


def published() -> list[Row]:
    """The largest error in ULP for each op, dtype and platform."""
    lines = files(__package__).joinpath("published_ulp.csv").read_text("utf-8").splitlines()
    return [
        {key: text if key in ("op", "dtype") else float(text) for key, text in row.items()}
        for row in csv.DictReader(lines)
    ]


def far_worse(row: Row, tpu: str) -> bool:
    """Past the default tolerance, and several times the error on a CPU."""
    return bool(row[tpu] > max(Tolerance().for_bits(DTYPES[row["dtype"]].bits), _FAR_WORSE * row["cpu"]))


def worse_on_tpu(reviews: Sequence[Review]) -> list[Row]:
    """The published rows of the ops and dtypes that JAX ran here, and not on a TPU."""
    ran = {
        (row["op_name"], row["dtype"])
        for review in reviews
        for row in review.table.group_by(["op_name", "dtype", "subject"]).aggregate([]).to_pylist()
        if ":tpu:" not in row["subject"]
        and not is_torch(row["subject"])
        and review.provenance["mode"] != Mode.LOWERING
    }
    return far_worse_among(ran)


def far_worse_among(ran: Collection[tuple[str, str]]) -> list[Row]:
    """The published rows of these ops and dtypes, the worst first."""
    rows = [row for row in published() if (row["op"], row["dtype"]) in ran]
    rows = [row for row in rows if any(far_worse(row, tpu) for tpu in TPUS)]
    return sorted(rows, key=lambda row: -max(row[tpu] for tpu in TPUS))
