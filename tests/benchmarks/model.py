"""The dump and the memory of a real model, as multiples of its weights. It needs `pip install safetensors`.

python -m tests.benchmarks.model model.safetensors --replay-with /other/venv/bin/python
"""

import argparse
import csv
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.benchmarks.measure import OPDIFF, gigabytes, measure, print_header, print_row

MODELS = ("float32", "bfloat16", "long_prompt", "gradient")


def measure_model(name, replayer, folder):
    source = Path(shutil.copy(Path(__file__).with_name("distilgpt2.py"), folder))
    plain = measure([sys.executable, source.name, name], folder)
    weights = int((folder / "console.txt").read_text().split()[-1])
    record = measure([*OPDIFF, "mode=jax-only", f"model={source.name}:{name}", "out=."], folder)
    source.unlink()
    replay = measure([replayer, "-m", "opdiff", "mode=replay", "trust_programs=true", "out=."], folder)
    sizes = [
        (folder / "dumps/dump.h5").stat().st_size,
        *(one.largest_process for one in (plain, record, replay)),
    ]
    with (folder / "reports/precision_report.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    changed = Counter(f"{row['op_name']} {row['status']}" for row in rows if row["status"] != "exact")
    print_row(
        name,
        gigabytes(weights),
        len(rows),
        *(f"{gigabytes(size)}, {size / weights:.1f}x" for size in sizes),
        f"{record.seconds:.0f}, {replay.seconds:.0f}",
        ", ".join(f"{count} {what}" for what, count in changed.most_common()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="model.safetensors of distilbert/distilgpt2")
    parser.add_argument("--replay-with", default=sys.executable, help="a Python with opdiff and another JAX")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    os.environ["DISTILGPT2"] = str(options.weights.absolute())
    print_header(
        "model", "weights", "cases", "dump", "plain jit", "to record", "to replay", "seconds", "not exact"
    )
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure_model(name, options.replay_with, Path(folder))


if __name__ == "__main__":
    main()
