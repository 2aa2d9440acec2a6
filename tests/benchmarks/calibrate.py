"""Exhaustive sweeps beside the figures that the JAX project publishes.

python -m tests.benchmarks.calibrate [--backend gpu] [OP ...]
"""

import argparse
import csv
import math
import tempfile
from pathlib import Path

import gmpy2
import jax
import numpy as np

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES
from opdiff.ops.catalogue import BUILT_IN
from opdiff.report.published import TPUS, published
from tests.benchmarks.measure import OPDIFF, measure, print_header, print_row

FLOAT32_OPS = ("exp", "exp2", "log", "log1p", "tanh", "sqrt", "rsqrt", "logistic")


def on_mpfr(name, dtype, x):
    """The error of a plain `jax.jit` call at one input, with no part of the judge."""
    op, format_ = BUILT_IN[name], DTYPES[dtype]
    case = Case(name, "default", dtype, "64", "normal")
    result = float(jax.jit(op.bind(op.jax, case))(np.full(64, x, format_.numpy))[0])
    with gmpy2.context(precision=256):
        truth = op.expectation(case).exact(gmpy2.mpfr(x))
        return float(abs(result - truth) / float(format_.spacing(np.array(float(truth)))))


def sweep(folder, backend, dtype, ops):
    choice = [f"ops={','.join(ops)}", f"dtypes={dtype}", "variants=default", "inputs=exhaustive"]
    seconds = measure([*OPDIFF, "mode=accuracy", f"backend={backend}", "out=.", *choice], folder).seconds
    name = "exhaustive_summary.csv" if dtype == "float32" else "precision_report.csv"
    with (folder / "reports" / name).open() as report:
        return seconds, list(csv.DictReader(report))


def rounded_up(ulp):
    return math.ceil(2 * float(ulp)) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=FLOAT32_OPS, help="the ops to sweep in float32")
    parser.add_argument("--backend", default="cpu", choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--tpu", default=list(TPUS)[-1], choices=TPUS, help="the published column for a TPU")
    options = parser.parse_args()
    column = {"cpu": "cpu", "gpu": "nvidia_gpu", "tpu": options.tpu}[options.backend]
    figures = {(row["op"], row["dtype"]): row[column] for row in published() if row["op"] != "atan2"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, rows = sweep(
            folder, options.backend, "bfloat16", [op for op, dtype in figures if dtype == "bfloat16"]
        )
        print_header("bfloat16", "published", "opdiff")
        for row in rows:
            print_row(
                row["op_name"], f"{figures[row['op_name'], 'bfloat16']:g}", f"{float(row['subject_ulp']):.4f}"
            )
        print()
        print_header("float32", "published", "opdiff", "at", "MPFR there, on the CPU", "equal", "seconds")
        for op in options.ops:
            seconds, (row,) = sweep(folder, options.backend, "float32", [op])
            expected, ulp = figures[op, "float32"], float(row["max_ulp"])
            check = on_mpfr(op, "float32", float(row["worst_input"]))
            equal = "yes" if rounded_up(ulp) == expected else "no"
            print_row(
                op,
                f"{expected:g}",
                f"{ulp:.4f}",
                float(row["worst_input"]).hex(),
                f"{check:.4f}",
                equal,
                f"{seconds:.0f}",
            )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
