"""The results of exhaustive float32 sweeps, as rows for the reports."""

from collections.abc import Iterator, Sequence

import numpy as np

from opdiff.cases.ranges import BINADE_PATTERNS
from opdiff.judge import Blame, Cause
from opdiff.judge.profile import BIN_EDGES
from opdiff.report.review import Review
from opdiff.report.schema import Row, rows_of

_NAMES = ("job", "op_name", "variant", "runner", "coverage")
SUMMARY_COLUMNS = (*_NAMES, "max_ulp", "worst_input", "worst_input_hex", "failures")
HISTOGRAM_COLUMNS = (*_NAMES, "above_ulp", "up_to_ulp", "count")
BINADE_COLUMNS = (*_NAMES, "sign", "exponent", "max_ulp", "worst_input", "worst_input_hex")


def _sides(reviews: Sequence[Review]) -> Iterator[tuple[Row, str, Row]]:
    for review in reviews:
        for row in rows_of(review.table.filter(review.table["subject_profile"].is_valid())):
            for side in ("subject", "baseline"):
                if profile := row[f"{side}_profile"]:
                    yield {**row, "runner": row[side]}, side, profile


def _worst(binade: Row) -> Row:
    value = float(np.uint32(binade["input_bits"]).view(np.float32))
    return {"max_ulp": binade["ulp"], "worst_input": value, "worst_input_hex": value.hex()}


def summaries(reviews: Sequence[Review]) -> Iterator[Row]:
    for row, side, profile in _sides(reviews):
        counts = dict.fromkeys(Cause, 0)
        for fault in row["faults"]:
            counts[fault["cause"]] += fault["elements"] if fault["blame"] in (side, Blame.BOTH) else 0
        failures = ", ".join(f"{count} {cause}" for cause, count in counts.items() if count)
        worst = max(profile["binades"], key=lambda binade: binade["ulp"], default=None)
        yield {
            **dict.fromkeys(SUMMARY_COLUMNS),
            **row,
            **(_worst(worst) if worst else {}),
            "failures": failures,
        }


def histograms(reviews: Sequence[Review]) -> Iterator[Row]:
    for row, _, profile in _sides(reviews):
        for low, high, count in zip(
            (None, *BIN_EDGES), (*BIN_EDGES, np.inf), profile["histogram"], strict=True
        ):
            if count:
                yield {**row, "above_ulp": low, "up_to_ulp": high, "count": count}


def binades(reviews: Sequence[Review]) -> Iterator[Row]:
    """Exponent -127 is the zeros and subnormals, and 128 the infinities and NaNs."""
    for row, _, profile in _sides(reviews):
        for binade in profile["binades"]:
            negative, field = divmod(binade["input_bits"] // BINADE_PATTERNS, 256)
            yield {**row, "sign": -1 if negative else 1, "exponent": field - 127, **_worst(binade)}
