"""The `jax-op-diff` command: that tool's flags, as opdiff's settings."""

import argparse
from collections.abc import Sequence

from opdiff.cli import main as opdiff

_MODES = {"compare": "compare", "jax-only": "jax-only", "replay": "replay", "jax-precision": "accuracy"}


def translate(arguments: Sequence[str] | None) -> list[str]:
    parser = argparse.ArgumentParser("jax-op-diff", description="jax-op-diff's sweep, run by opdiff.")
    parser.add_argument("--mode", choices=_MODES, default="compare")
    for name in ("dtypes", "categories", "ops"):
        parser.add_argument(f"--{name}", nargs="+")
    parser.add_argument("--jax-backend", default="gpu")
    parser.add_argument("--torch-device", default="cuda")
    parser.add_argument("--seed", default="42")
    parser.add_argument("--dump-dir", default="output/dumps")
    parser.add_argument("--report-dir", default="output/reports")
    parser.add_argument("--no-dump", action="store_true")
    parser.add_argument("--from-dumps", metavar="DIR")
    flags = parser.parse_args(arguments)
    settings = {
        "mode": _MODES[flags.mode],
        "suite": "grid",
        "backend": flags.jax_backend,
        # Ray chooses the card, so `cuda:0` is `cuda`.
        "baseline.backend": flags.torch_device.partition(":")[0] if flags.mode == "compare" else None,
        "seed": flags.seed,
        "dump_dir": flags.dump_dir,
        "report_dir": flags.report_dir,
        "from_dumps": flags.from_dumps or flags.dump_dir,
        "dump": "false" if flags.no_dump else None,
        **{name: ",".join(getattr(flags, name) or ()) for name in ("dtypes", "categories", "ops")},
    }
    return [f"{key}={value}" for key, value in settings.items() if value]


def main(arguments: Sequence[str] | None = None) -> int:
    return opdiff.main(translate(arguments))
