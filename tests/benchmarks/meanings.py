"""Prints the table of docs/library.md from a run: python -m tests.benchmarks.meanings"""

import csv
import tempfile
from pathlib import Path

import opdiff
from opdiff.ops.catalogue import BUILT_IN


def table(findings):
    lines = ["| PyTorch | JAX | difference | in JAX, write |", "|---|---|---|---|"]
    for one in sorted(findings, key=lambda one: (one["op_name"], one["variant"])):
        op = BUILT_IN[one["op_name"]]
        what, cure = op.variant(one["variant"]).difference.what, one["remedy"].removesuffix(" agrees")
        twin = next(name for name in op.aliases if name.startswith("torch.")).replace(
            "torch.nn.functional.", "F."
        )
        lines.append(f"| `{twin}` | `{op.name}` | {what} | `{cure}` |")
    return "\n".join(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        opdiff.run(suite="library", variants="defaults*", transforms="none", investigate=0, out=out)
        with Path(out, "reports/findings.csv").open(newline="", encoding="utf-8") as file:
            print(table(csv.DictReader(file)))
