"""opdiff beside jax-op-diff, or beside a plain loop, on the elementwise ops of `suite=grid`.

python -m tests.benchmarks.speed [--jax-op-diff COMMAND] [--backend gpu]
"""

import argparse
import csv
import os
import shlex
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opdiff.ops.catalogue import BUILT_IN
from tests.benchmarks.measure import OPDIFF, gigabytes, measure, print_header, print_row

CATEGORIES = ("basic", "exp_trig", "activation", "comparison", "rounding")
OPS = [op.name for op in BUILT_IN.values() if op.category in CATEGORIES and op.shapes.grid] + ["logistic"]
TWO = ("float32", "bfloat16")
FOUR = (*TWO, "float8_e4m3fn", "float8_e5m2")
WORK = (("compare", TWO), ("jax-only", FOUR), ("replay", FOUR))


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


def yardstick(options, mode, dtypes):
    if not options.jax_op_diff:
        return plain_loop(mode, OPS, dtypes)
    command = [*shlex.split(options.jax_op_diff), "--mode", mode, "--jax-backend", options.backend]
    if mode == "replay":
        return [*command, "--from-dumps", "../jax-only/dumps", "--report-dir", "reports"]
    device = "cuda" if options.backend == "gpu" else "cpu"
    folders = ["--dump-dir", "dumps", "--report-dir", "reports"]
    return [*command, "--torch-device", device, "--ops", *OPS, "--dtypes", *dtypes, *folders]


def ours(options, mode, dtypes, cache):
    command = [*OPDIFF, f"mode={mode}", f"backend={options.backend}", "out=.", f"cache_dir={cache}"]
    if mode == "replay":
        return [*command, "from_dumps=../jax-only/dumps"]
    return [*command, "suite=grid", f"ops={','.join(OPS)}", f"dtypes={','.join(dtypes)}"]


def dump_size(folder):
    return sum(path.stat().st_size for path in folder.glob("dumps/dump.h5"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-op-diff", metavar="COMMAND", help="how to start an installed jax-op-diff")
    parser.add_argument("--backend", default="cpu", choices=["cpu", "gpu", "tpu"])
    options = parser.parse_args()
    other = "jax-op-diff" if options.jax_op_diff else "plain loop"
    print_header(
        "work", "cases", other, "bare JAX, cold", "opdiff, cold", "opdiff, warm", "largest process", "dump"
    )
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        yardsticks = {
            mode: measure(yardstick(options, mode, dtypes), root / "theirs" / mode) for mode, dtypes in WORK
        }
        # Several processes cannot share a card.
        floors = {dtypes: bare_seconds(dtypes, root) for dtypes in (TWO, FOUR) if options.backend == "cpu"}
        for mode, dtypes in WORK:
            floor = floors.get(dtypes)
            their_folder, our_folder, theirs = root / "theirs" / mode, root / "ours" / mode, yardsticks[mode]
            cold, warm = (
                measure(ours(options, mode, dtypes, root / f"{mode}-cache"), our_folder) for _ in range(2)
            )
            with (our_folder / "reports/precision_report.csv").open() as report:
                cases = len(list(csv.DictReader(report)))
            sizes = dump_size(our_folder), dump_size(their_folder)
            print_row(
                mode,
                cases,
                f"{theirs.seconds:.0f} s",
                f"{floor:.0f} s, {theirs.seconds / floor:.1f}x" if floor else "",
                *(f"{one.seconds:.1f} s, {theirs.seconds / one.seconds:.1f}x" for one in (cold, warm)),
                f"{gigabytes(max(cold.largest_process, warm.largest_process))} "
                f"against {gigabytes(theirs.largest_process)}",
                f"{sizes[0] / 1e6:.0f} MB" * bool(sizes[0])
                + (f", {sizes[0] / sizes[1]:.2f}x" if all(sizes) else ""),
            )


if __name__ == "__main__":
    main()
