"""The table of docs/speed.md: each kind of work beside its yardstick in the same run, and its target."""

import argparse
import compileall
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.benchmarks import exhaustive, speed, start
from tests.benchmarks.measure import print_header, print_row

ROOT = Path(__file__).parents[2]
RELEASE = "c2709fc"
PARTS = ("start", "sweeps", "exhaustive", "models", "pytorch")


def released_source(folder):
    archive = folder / "released.tar"
    subprocess.run(["git", "archive", "--output", archive, RELEASE, "opdiff", "conf"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder / "released")
    compileall.compile_dir(folder / "released", quiet=1)
    return folder / "released"


def lines(options, folder):
    if "start" in options.only:
        yield from start.lines(folder / "start")
    if "sweeps" in options.only:
        yield from speed.lines(folder / "sweeps", options.jax_op_diff, options.backend)
    if "exhaustive" in options.only:
        yield from exhaustive.lines(folder / "exhaustive")
    if "models" in options.only:
        from tests.benchmarks import model_targets  # Only this part needs safetensors.

        script = start.script_seconds(folder / "script")
        yield from model_targets.lines(folder / "models", script, released_source(folder))
    if "pytorch" in options.only:
        from tests.benchmarks import pytorch  # Only this part needs transformers.

        yield from pytorch.lines()


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jax-op-diff", metavar="COMMAND", help="how to start an installed jax-op-diff")
    parser.add_argument("--backend", default="cpu", choices=["cpu", "gpu", "tpu"], help="for the sweeps")
    options = parser.parse_args()
    if "models" in options.only:
        if not Path(os.environ.get("DISTILGPT2", "")).is_file():
            parser.error("set DISTILGPT2 to model.safetensors of distilbert/distilgpt2, or use --only")
        os.environ["DISTILGPT2"] = os.path.abspath(os.environ["DISTILGPT2"])
    # An installed package has its bytecode, as the libraries of the yardsticks do.
    compileall.compile_dir(ROOT / "opdiff", quiet=1)
    print_header("work", "measured", "ratio", "target", "met")
    with tempfile.TemporaryDirectory() as folder:
        for line in lines(options, Path(folder)):
            print_row(*line.cells)


if __name__ == "__main__":
    main()
