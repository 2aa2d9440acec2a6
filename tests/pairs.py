"""The pairs of programs in `tests/ports`, each of which can be built with a slip or without."""

import inspect
import re
import runpy

import pytest

import opdiff
from tests.runs import ROOT

# Nothing matches around these slips, so another line is named, or one slip of two.
MISSED = {"folded_batch_norm", "upsampling_decoder", "distillation_losses"}


class AnotherLineError(AssertionError):
    """The mistake was found, but not at its line. Only this may be an expected failure."""


ANOTHER_LINE = pytest.mark.xfail(raises=AnotherLineError, strict=True, reason="another line is named")


def assert_lines(are_right, named):
    if not are_right:
        raise AnotherLineError(named)


def pairs(*files):
    for file in files:
        path = str(ROOT / "tests/ports" / file)
        for name, one in runpy.run_path(path).items():
            if inspect.isfunction(one) and one.__code__.co_filename == path and not name.startswith("_"):
                yield pytest.param(one, id=name, marks=[ANOTHER_LINE] * (name in MISSED))


def findings(pair, slip):
    (port, arguments), original = pair(slip)
    return opdiff.explain(port, *arguments, baseline=original).to_pylist()


def marked(pair, comment):
    lines, start = inspect.getsourcelines(pair)
    return [start + at for at, line in enumerate(lines) if line.rstrip().endswith(comment)]


def check_pair(pair):
    assert findings(pair, slip=False) == []
    found = findings(pair, slip=True)
    assert {one["verdict"] for one in found} == {"port"}
    named, slips = [int(one["source"].rpartition(":")[2]) for one in found], marked(pair, "# slip")
    if weight := re.search(r"Weight: (\w+)", pair.__doc__):
        assert len(found) == 1 and weight[1] in found[0]["detail"]
    else:
        assert_lines(named in (slips, marked(pair, "# or here")), named)
