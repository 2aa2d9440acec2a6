"""Ports of real models: clean, with one slip at a time, and their time and memory."""

import argparse
import runpy
import sys
import tempfile
import time
from pathlib import Path

import jax

import opdiff
from tests.benchmarks.measure import OPDIFF, gigabytes, measure, print_header, print_row

PORTS = Path(__file__).parent / "ports"
sys.path.insert(0, str(PORTS))
LISTS = ("slips", "more_slips")
PLAIN = f"""
import sys
sys.path.insert(0, {str(PORTS)!r})
import jax, minilm, originals
fn, args = originals.minilm()
fn(*args)
fn, args = minilm.forward()
jax.block_until_ready(jax.jit(fn)(*args))
"""
LIBRARIES = f"""
import sys
sys.path.insert(0, {str(PORTS)!r})
import jax, minilm, opdiff.engine.sweep.command, originals, ray, torch
jax.numpy.ones(1) + 1, torch.ones(1) + 1
"""


def original(name):
    return runpy.run_path(str(PORTS / "originals.py"))[name]()


def explained(path, function, baseline):
    fn, args = runpy.run_path(str(path))[function]()
    start = time.perf_counter()
    table = opdiff.explain(fn, *args, baseline=baseline)
    jax.clear_caches()
    return table, time.perf_counter() - start


def clean(_):
    print_header("port", "findings", "seconds", "what it says")
    for port in ("minilm", "distilgpt2", "resnet", "llama"):
        for function in ("forward", "gradient") if port != "llama" else ("forward",):
            baseline = original(port if function == "forward" else f"{port}_gradient")
            table, seconds = explained(PORTS / f"{port}.py", function, baseline)
            notes = table.schema.metadata[b"notes"].decode().replace("\n", " ")
            print_row(f"{port} {function}", len(table), f"{seconds:.0f}", notes)


def planted(slip, folder):
    """The file with the slip, and the slip's line."""
    text = (PORTS / f"{slip.port}.py").read_text()
    assert text.count(slip.old) == 1, slip.name
    path = folder / slip.name / f"{slip.port}.py"
    path.parent.mkdir()
    path.write_text(text.replace(slip.old, slip.new))
    return path, text[: text.index(slip.old)].count("\n") + 1


def slips(options):
    print_header("slip", "kind", "line", "named first", "findings", "seconds", "what it says")
    scores, baselines = {}, {}
    for name in options.lists:
        chosen = [
            one for one in runpy.run_path(str(PORTS / f"{name}.py"))["SLIPS"] if options.only in one.name
        ]
        chosen = [one for one in chosen if not (options.gradient and one.port == "llama")]
        results = scores[name] = []
        for slip in chosen:
            key = f"{slip.port}_gradient" if options.gradient else slip.port
            baselines = {key: baselines.get(key) or original(key)}
            with tempfile.TemporaryDirectory() as folder:
                path, line = planted(slip, Path(folder))
                table, seconds = explained(
                    path, "gradient" if options.gradient else "forward", baselines[key]
                )
            first = table.to_pylist()[0] if len(table) else {"source": "", "detail": "CLEAN", "remedy": ""}
            is_named = slip.weight in first["detail"] if slip.weight else first["source"] == f"{path}:{line}"
            results.append((is_named, not len(table)))
            named = "yes" if is_named else f"NO: {Path(first['source']).name}"
            said = f"{first['detail'].partition(', element')[0]}. {first['remedy']}".replace(
                f"{path.parent}/", ""
            )
            print_row(slip.name, slip.kind, slip.weight or line, named, len(table), f"{seconds:.0f}", said)
    print()
    print_header("list", "slips", "named first", "passed as clean")
    for name, results in scores.items():
        print_row(name, len(results), sum(named for named, _ in results), sum(quiet for _, quiet in results))


def speed(_):
    def command(port, baseline):
        return [*OPDIFF, f"model={PORTS / port}", f"baseline.model={PORTS / baseline}", "fail_on=diff"]

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        libraries = measure([sys.executable, "-c", LIBRARIES], folder)
        plain = measure([sys.executable, "-c", PLAIN], folder)
        checked = measure(command("minilm.py:forward", "originals.py:minilm"), folder)
        weights = sum(
            one.nbytes for one in jax.tree.leaves(runpy.run_path(str(PORTS / "minilm.py"))["load"]())
        )
        print_header("MiniLM", "seconds", "largest process", "less the libraries, in weights")
        for name, one in (("libraries", libraries), ("each model once", plain), ("opdiff", checked)):
            extra = (one.largest_process - libraries.largest_process) / weights
            print_row(name, f"{one.seconds:.1f}", gigabytes(one.largest_process), f"{extra:.1f}")
        print(f"\nopdiff takes {checked.seconds / plain.seconds:.2f} times as long.\n")


def depth(_):
    """MiniLM's six layers, repeated with weights that are scaled apart."""
    import copy

    import minilm
    import torch

    print_header("layers", "slip", "seconds", "seconds for each layer")
    for has_slip in (False, True):
        for repeats in (1, 1, 10):  # The first run pays for imports and compilation.
            reference, inputs = original("minilm")
            model = reference.__wrapped__.__closure__[0].cell_contents
            _, (params, *rest) = minilm.forward()
            scales = [1 + at / 64 for at in range(repeats)]
            layers = [copy.deepcopy(layer) for _ in scales for layer in model.encoder.layer]
            with torch.no_grad():
                for at, layer in enumerate(layers):
                    for weight in layer.parameters():
                        weight *= scales[at // 6]
            model.encoder.layer = torch.nn.ModuleList(layers)
            params["layers"] = [
                jax.tree.map(lambda x, scale=scale: x * scale, one)
                for scale in scales
                for one in params["layers"]
            ]
            text = (PORTS / "minilm.py").read_text()
            names = {}
            exec(
                compile(text.replace(", approximate=False", "") if has_slip else text, "minilm.py", "exec"),
                names,
            )
            start = time.perf_counter()
            table = opdiff.explain(names["encode"], params, *rest, baseline=(reference, inputs))
            seconds = time.perf_counter() - start
            assert len(table) == has_slip, table["summary"].to_pylist()
            print_row(
                len(layers),
                "tanh GELU" if has_slip else "none",
                f"{seconds:.1f}",
                f"{seconds / len(layers):.2f}",
            )


def main():
    parts = {part.__name__: part for part in (clean, slips, speed, depth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all if none is named")
    parser.add_argument("--lists", nargs="+", default=LISTS, choices=LISTS)
    parser.add_argument("--only", default="", help="the slips with this in their name")
    parser.add_argument("--gradient", action="store_true", help="plant the slips in the gradients")
    options = parser.parse_args()
    for name in options.parts or parts:
        parts[name](options)
        print()


if __name__ == "__main__":
    main()
