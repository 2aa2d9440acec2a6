"""The targets for `model=`. It needs flax and safetensors, 12 GB of memory and 6 GB of disk.

DISTILGPT2 names the file model.safetensors of distilbert/distilgpt2.
"""

import compileall
import csv
import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

from tests.benchmarks.decoder.seeded import SHAPES
from tests.benchmarks.measure import OPDIFF, Line, Measurement, gigabytes, measure

HERE = Path(__file__).parent
EXAMPLES = {
    "the example model": ("mode=accuracy", "model=opdiff.examples.transformer:one_pass_variance"),
    "the example port": ("model=opdiff.examples.port:make", "baseline.model=opdiff.examples.original:make"),
}
FLAX = {"loaded": "with loaded weights", "initialised": "with its own `init`"}
GPT2 = f"model={HERE}/distilgpt2.py:float32", f"baseline.model={HERE}/distilgpt2_original.py:float32"
DECODER = f"model={HERE}/decoder/port.py:make", f"baseline.model={HERE}/decoder/original.py:make"
CHECK, RECORD, REPLAY, PORT = "check", "record", "replay", "against PyTorch"


def run(folder: Path, *arguments: str, source: Path = HERE.parent.parent) -> Measurement:
    """With the cache in `folder`, which is empty the first time."""
    return measure(["env", f"PYTHONPATH={source}", *OPDIFF, *arguments, "out=.", "cache_dir=cache"], folder)


def installed(released: Path, folder: Path) -> Path:
    """The release keeps `conf` beside its package, and would otherwise read that of an editable install."""
    shutil.copytree(released / "opdiff", folder / "opdiff")
    if not (folder / "opdiff/conf").exists():
        shutil.copytree(released / "conf", folder / "opdiff/conf")
    compileall.compile_dir(folder, quiet=1)
    return folder


def require(folder: Path, *statuses: str) -> None:
    """A time says nothing of a run that left cases out, or that found what is not there."""
    with (folder / "reports/precision_report.csv").open(newline="", encoding="utf-8") as file:
        seen = {row["status"] for row in csv.DictReader(file)}
    if not (seen and seen <= set(statuses)):
        sys.exit(
            f"{folder} has cases that are {sorted(seen)}:\n{(folder / 'console.txt').read_text()[-2000:]}"
        )


def four_ways(folder: Path, model: str, original: str) -> dict[str, Measurement]:
    """Each with an empty cache. The replay has the dump and no source."""
    ways = {
        CHECK: (("mode=accuracy", model), ("exact", "close")),
        RECORD: (("mode=jax-only", model), ("recorded",)),
        REPLAY: (("mode=replay", "trust_programs=true"), ("exact",)),
        PORT: ((model, original, "dump=false"), ("exact", "close")),
    }
    results = {}
    for way, (arguments, statuses) in ways.items():
        results[way] = run(folder, *arguments)
        require(folder, *statuses)
        shutil.rmtree(folder / "cache")
    shutil.rmtree(folder / "dumps")
    return results


def distilgpt2_parameters() -> int:
    with safe_open(os.environ["DISTILGPT2"], "numpy") as file:
        names = [name for name in file.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118
        return sum(math.prod(file.get_slice(name).get_shape()) for name in names)


def against_release(work: str, now: Measurement, then: Measurement) -> Line:
    figures = f"{now.seconds:.1f} s against the release's {then.seconds:.1f} s"
    return Line(work, figures, now.seconds / then.seconds, at_most=1 / 3)


def against_weights(work: str, size: int, weights: int, most: float) -> Line:
    return Line(
        work, f"{gigabytes(size)} against {gigabytes(weights)} of weights", size / weights, at_most=most
    )


def lines(folder: Path, script_seconds: float, released: Path) -> Iterator[Line]:
    released = installed(released, folder / "release")
    for name, arguments in EXAMPLES.items():
        cold, warm = (run(folder / name, *arguments).seconds for _ in range(2))
        figures = f"{warm:.1f} s ({cold:.1f} s the first time) against the script's {script_seconds:.1f} s"
        yield Line(f"{name}, again", figures, warm / script_seconds, at_most=2)

    for function, how in FLAX.items():
        arguments = "mode=accuracy", f"model={HERE}/flax_transformer.py:{function}"
        now = run(folder / function, *arguments)
        require(folder / function, "exact", "close")
        then = run(folder / f"released {function}", *arguments, source=released)
        yield against_release(f"a small Flax transformer {how}, check", now, then)

    scanned, unrolled = (
        run(folder / way, "mode=accuracy", f"model={HERE}/layers.py:{way}").seconds
        for way in ("scanned", "unrolled")
    )
    figures = f"{scanned:.1f} s against {unrolled:.1f} s unrolled"
    yield Line("a scan of 32 layers, check", figures, scanned / unrolled, at_most=1.5)

    small, parameters = four_ways(folder / "distilgpt2", *GPT2), distilgpt2_parameters()
    then = run(folder / "released distilgpt2", "mode=jax-only", GPT2[0], source=released)
    shutil.rmtree(folder / "released distilgpt2")
    yield against_release("distilgpt2, record", small[RECORD], then)

    gradient = run(folder / "gradient", "mode=jax-only", f"model={HERE}/distilgpt2.py:gradient")
    require(folder / "gradient", "recorded")
    dump = (folder / "gradient/dumps/dump.h5").stat().st_size
    shutil.rmtree(folder / "gradient")
    yield against_weights("distilgpt2's gradient, memory", gradient.largest_process, 4 * parameters, 5)
    yield against_weights("distilgpt2's gradient, dump", dump, 4 * parameters, 5)

    many = sum(map(math.prod, SHAPES.values()))
    for way, large in four_ways(folder / "decoder", *DECODER).items():
        work = f"a decoder of {many / 1e9:.1f} billion parameters, {way}"
        # One process holds both sides of a port, each with weights of its own.
        weights = 2 * many * (2 if way == PORT else 1)
        yield against_weights(f"{work}, memory", large.largest_process, weights, 4)
        ours, theirs = large.seconds / many * 1e9, small[way].seconds / parameters * 1e9
        figures = f"{ours:.0f} ns a parameter ({large.seconds:.0f} s) against distilgpt2's {theirs:.0f} ns"
        yield Line(f"{work}, time", figures, ours / theirs, at_most=1)
