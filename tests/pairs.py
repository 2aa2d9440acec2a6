"""The pairs of programs in `tests/ports`, each of which can be built with a slip or without."""

import inspect
import re
import runpy

import pytest

import opdiff
from tests.runs import ROOT

# Nothing matches between the slip and an earlier line, so these name the start of that stretch.
NAMED_EARLY = {"online_softmax", "folded_batch_norm"}
# The same holds for their second slip.
ONLY_THE_FIRST = {"upsampling_decoder", "distillation_losses"}


def pairs(*files):
    for file in files:
        path = str(ROOT / "tests/ports" / file)
        for name, one in runpy.run_path(path).items():
            if inspect.isfunction(one) and one.__code__.co_filename == path and not name.startswith("_"):
                yield pytest.param(one, id=name)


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
    elif pair.__name__ in NAMED_EARLY:
        assert len(found) == 1 and slips[0] - 3 <= named[0] <= slips[0]
    elif pair.__name__ in ONLY_THE_FIRST:
        assert named[0] == slips[0]
    else:
        assert named in (slips, marked(pair, "# or here"))
