"""The sweep of all 2^32 float32 inputs of `exp`, beside a plain loop."""

import csv
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from tests.benchmarks.measure import OPDIFF, Line, measure

LOOP = Path(__file__).with_name("exhaustive_loop.py")
SWEEP = ("mode=accuracy", "inputs=exhaustive", "dtypes=float32", "ops=exp", "variants=default")


def lines(folder: Path) -> Iterator[Line]:
    loop = measure([sys.executable, str(LOOP)], folder / "loop").seconds
    sweep = measure([*OPDIFF, *SWEEP, "out=.", "cache_dir=cache"], folder / "sweep").seconds
    with (folder / "sweep/reports/exhaustive_summary.csv").open() as summary:
        (row,) = csv.DictReader(summary)
    largest = float((folder / "loop/console.txt").read_text().split()[-1])
    if row["coverage"] != "exhaustive" or not math.isclose(float(row["max_ulp"]), largest, rel_tol=1e-6):
        sys.exit(f"the sweep did other work than the loop, whose largest error is {largest} ULP: {row}")
    yield Line(
        "all 2^32 float32 inputs of `exp`, times as fast as a plain loop",
        f"{sweep:.1f} s against the loop's {loop:.1f} s",
        loop / sweep,
        at_least=3.5,
    )
