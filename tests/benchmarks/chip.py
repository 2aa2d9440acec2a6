"""opdiff's speed on a real chip, beside its aims.

python -m tests.benchmarks.chip [--backend tpu] [--jax-op-diff COMMAND]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from opdiff.engine.cluster.session import has_local_device
from tests.benchmarks.measure import OPDIFF, measure

AIMS = "The aims on an H100: 5 times jax-op-diff cold, 10 times warm, and under 2 s for all 2^32 inputs."


def exhaustive_seconds(backend):
    """Warm, and less the time of a run of one case, which is all start."""
    exp = [*OPDIFF, "mode=accuracy", f"backend={backend}", "ops=exp", "variants=default", "dtypes=f32"]
    with tempfile.TemporaryDirectory() as name:
        _, whole, start = (
            measure([*exp, f"inputs={inputs}", "investigate=0"], Path(name)).seconds
            for inputs in ("exhaustive", "exhaustive", "normal")
        )
    return whole - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gpu", choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--jax-op-diff", metavar="COMMAND", help="how to start an installed jax-op-diff")
    options = parser.parse_args()
    if not has_local_device(options.backend.upper()):
        sys.exit(f"NOT RUN: this machine has no {options.backend.upper()}.")
    print(AIMS, flush=True)
    yardstick = ["--jax-op-diff", options.jax_op_diff] if options.jax_op_diff else []
    for module, arguments in (
        ("tests.benchmarks", ["--only", "sweeps", *yardstick]),
        ("tests.benchmarks.calibrate", []),
    ):
        command = [sys.executable, "-m", module, "--backend", options.backend]
        subprocess.run([*command, *arguments], check=True)
    print(f"\nexp on all 2^32 inputs, less the start: {exhaustive_seconds(options.backend):.1f} s")


if __name__ == "__main__":
    main()
