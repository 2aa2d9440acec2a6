"""The scripts of the faults that a capture finds. Each is run before it is said to reproduce."""

from collections.abc import Iterator, Sequence

import jax

from opdiff.model.causes import checks
from opdiff.model.examination import Showing
from opdiff.model.source import ModelSource
from opdiff.report import words
from opdiff.report.schema import Row
from opdiff.scripts.script import script


def scripts_of(showings: Sequence[Showing], source: ModelSource, seen_with: str) -> list[Row]:
    """The rounds of a loop and the layers of a model repeat a line's fault, and share its script."""
    written: dict[tuple[str, ...], tuple[str, bool]] = {}
    rows = []
    for one in showings:
        key = one.line, one.fault.cause, one.fault.diagnosis, repr(one.checks)
        if key not in written:
            texts = list(_texts(one, source, seen_with))
            failing = next(filter(_fails, texts), "")
            written[key] = failing or next(iter(texts), ""), bool(failing)
        text, reproduces = written[key]
        rows.append(
            {
                "case_id": one.case_id,
                "verdict": str(one.fault.diagnosis),
                "script": text,
                "reproduces": reproduces,
            }
        )
    return rows


def _texts(showing: Showing, source: ModelSource, seen_with: str) -> Iterator[str]:
    claim = f"{showing.line or 'The model'}: {showing.fault.diagnosis}, {words.detail(showing.fault)}."
    options = {"jax_enable_x64": True} if jax.config.values["jax_enable_x64"] else {}
    if showing.alone:
        yield script(claim, seen_with, options, showing.operands, showing.alone)
    for check in showing.checks:
        yield script(claim, seen_with, options, [], [*checks.loading(source), *check])


def _fails(text: str) -> bool:
    """Runs it in this process, which holds the device."""
    try:
        exec(compile(text, "repro.py", "exec"), {})
    except SystemExit:
        return True
    except Exception:
        return False
    return False
