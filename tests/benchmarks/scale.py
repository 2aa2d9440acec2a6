"""The driver's memory and the time per case, as runs grow tenfold in cases and in bytes.

python -m tests.benchmarks.scale

It is also the plugin of those runs. Its ops compile once, so that the kernels do not hide the driver.
"""

import os
import tempfile
from pathlib import Path

import jax
import numpy as np

from opdiff.judge.truth import Rule
from opdiff.ops.pointwise import unary
from opdiff.ops.record import Variant
from opdiff.ops.shapes import Shapes
from tests.benchmarks.measure import OPDIFF, gigabytes, measure, print_header, print_row

_add = jax.jit(jax.lax.add)


def _op(name, shape, variants):
    """Each variant adds another number, so that no two outputs are stored as one."""
    return unary(
        name,
        lambda x, step: _add(x, np.float32(step)),
        category="benchmark",
        torch=None,
        truth=lambda x, step: x + step,
        exact=lambda x, step: x + step,
        rule=Rule.ROUNDED,
        dtypes=("float32",),
        shapes=Shapes((shape,)),
        variants=tuple(Variant(f"v{step}", {"step": step}, quick=True) for step in range(*variants)),
        stages_itself=True,
    )


OPS = (
    *(_op(f"small{at:03}", "64", (250 * at, 250 * at + 250)) for at in range(100)),
    *(_op(f"large{at:03}", "1250000", (100 * at, 100 * at + 100)) for at in range(10)),
)
RUNS = {
    "10,000 cases": ("ops=small00?", "inputs=[normal,uniform,wide,structured]"),
    "100,000 cases": ("ops=small*", "inputs=[normal,uniform,wide,structured]"),
    "0.5 GB": ("ops=large000", "inputs=normal"),
    "5 GB": ("ops=large*", "inputs=normal"),
}


def main():
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    print_header("run", "mode", "dump", "seconds", "ms per case, less the start", "driver", "largest process")
    command = [*OPDIFF, "plugins=tests.benchmarks.scale", "out=."]
    with tempfile.TemporaryDirectory() as name:
        start = measure([*command, "mode=jax-only", "cases=small000/v0/*/normal"], Path(name)).seconds
    for label, choice in RUNS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for mode in ("jax-only", "replay"):
                run = measure([*command, f"mode={mode}", *choice], folder)
                cases = (folder / "reports/precision_report.csv").read_text().count("\n") - 1
                print_row(
                    label,
                    mode,
                    gigabytes((folder / "dumps/dump.h5").stat().st_size),
                    f"{run.seconds:.0f}",
                    f"{(run.seconds - start) / cases * 1e3:.2f}",
                    gigabytes(run.first_process),
                    gigabytes(run.largest_process),
                )


if __name__ == "__main__":
    main()
