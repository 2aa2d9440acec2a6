"""The commands that are nearly all start-up, beside a script that imports JAX and PyTorch and runs one op."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from opdiff.errors import ExitCode
from tests.benchmarks.measure import OPDIFF, Line, measure

SCRIPT = (sys.executable, str(Path(__file__).with_name("one_op.py")))
REPEATS = 5
# Each with its arguments, its exit code, and the most that it may take of the script's time.
COMMANDS = {
    "one case": (["cases=exp/default/float32/4099/uniform"], ExitCode.FINISHED, 1.5),
    "a mistyped op": (["ops=epx"], ExitCode.REFUSED, 0.25),
    "`--help`": (["--help"], ExitCode.FINISHED, 0.25),
    "`mode=list`": (["mode=list"], ExitCode.FINISHED, 0.25),
}


def script_seconds(folder: Path) -> float:
    return statistics.median(measure(SCRIPT, folder).seconds for _ in range(REPEATS))


def lines(folder: Path) -> Iterator[Line]:
    for at, (work, (arguments, code, most)) in enumerate(COMMANDS.items()):
        command, own = [*OPDIFF, *arguments, "cache_dir=cache"], folder / str(at)
        first = measure(command, own, code).seconds
        # In turns, so that both see the same state of the machine.
        turns = [(measure(command, own, code).seconds, measure(SCRIPT, own).seconds) for _ in range(REPEATS)]
        ours, script = map(statistics.median, zip(*turns, strict=True))
        figures = f"{ours:.1f} s ({first:.1f} s the first time) against the script's {script:.1f} s"
        yield Line(work, figures, ours / script, at_most=most)
