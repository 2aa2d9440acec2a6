"""opdiff beside jax-op-diff, or beside a plain loop, on the elementwise ops of `suite=grid`."""

import csv
import os
import shlex
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opdiff.ops.catalogue import BUILT_IN
from tests.benchmarks.measure import OPDIFF, Line, gigabytes, measure

CATEGORIES = ("basic", "exp_trig", "activation", "comparison", "rounding")
OPS = [op.name for op in BUILT_IN.values() if op.category in CATEGORIES and op.shapes.grid] + ["logistic"]
TWO = ("float32", "bfloat16")
FOUR = (*TWO, "float8_e4m3fn", "float8_e5m2")
# Each mode with its dtypes, and how many times as fast as jax-op-diff a warm run must be.
WORK = (("compare", TWO, 10), ("jax-only", FOUR, 20), ("replay", FOUR, 20))


def plain_loop(mode, ops, dtypes):
    script = Path(__file__).with_name("plain_loop.py")
    return [sys.executable, str(script), mode, ",".join(ops), ",".join(dtypes)]


def bare_seconds(dtypes, folder):
    """The floor of a cold run: a plain loop on each core, which only compiles and calls."""
    cores = len(os.sched_getaffinity(0))
    loops = [plain_loop("jax-only", OPS[core::cores], dtypes) for core in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        runs = pool.map(measure, loops, [folder / str(core) for core in range(cores)])
    return statistics.mean(run.seconds for run in runs)


def yardstick(jax_op_diff, backend, mode, dtypes):
    if not jax_op_diff:
        return plain_loop(mode, OPS, dtypes)
    command = [*shlex.split(jax_op_diff), "--mode", mode, "--jax-backend", backend]
    if mode == "replay":
        return [*command, "--from-dumps", "../jax-only/dumps", "--report-dir", "reports"]
    device = "cuda" if backend == "gpu" else "cpu"
    folders = ["--dump-dir", "dumps", "--report-dir", "reports"]
    return [*command, "--torch-device", device, "--ops", *OPS, "--dtypes", *dtypes, *folders]


def ours(backend, mode, dtypes, cache):
    command = [*OPDIFF, f"mode={mode}", f"backend={backend}", "out=.", f"cache_dir={cache}"]
    if mode == "replay":
        return [*command, "from_dumps=../jax-only/dumps"]
    return [*command, "suite=grid", f"ops={','.join(OPS)}", f"dtypes={','.join(dtypes)}"]


def rows(folder):
    with (folder / "reports/precision_report.csv").open(newline="", encoding="utf-8") as report:
        return [row | {"subject_node": "", "baseline_node": ""} for row in csv.DictReader(report)]


def lines(folder: Path, jax_op_diff: str | None, backend: str) -> Iterator[Line]:
    other = "jax-op-diff" if jax_op_diff else "a plain loop"
    floors = {}
    for mode, dtypes, least in WORK:
        theirs = measure(yardstick(jax_op_diff, backend, mode, dtypes), folder / "theirs" / mode)
        if backend == "cpu" and dtypes not in floors:  # Several processes cannot share a card.
            floors[dtypes] = bare_seconds(dtypes, folder / "bare")
        command, own = ours(backend, mode, dtypes, folder / f"{mode}-cache"), folder / "ours" / mode
        cold, results = measure(command, own), rows(own)
        warm = sorted((measure(command, own) for _ in range(3)), key=lambda run: run.seconds)[1]
        if rows(own) != results:
            sys.exit(f"a warm {mode} gave other results than a cold one")
        work = f"`{mode}`, {len(results):,} cases"
        figures = (
            f"{warm.seconds:.1f} s and {gigabytes(warm.largest_process)} "
            f"against {theirs.seconds:.0f} s and {gigabytes(theirs.largest_process)}"
        )
        target = least if jax_op_diff else 0
        ratio = theirs.seconds / warm.seconds
        yield Line(f"{work}, warm, times as fast as {other}", figures, ratio, at_least=target)
        if floor := floors.get(dtypes):
            figures = f"{cold.seconds:.0f} s against bare JAX's {floor:.0f} s"
            yield Line(f"{work}, cold", figures, cold.seconds / floor, at_most=1.2)
        else:
            figures = f"{cold.seconds:.0f} s against {theirs.seconds:.0f} s"
            yield Line(f"{work}, cold, times as fast as {other}", figures, theirs.seconds / cold.seconds)
