"""What the console says first and last, and the example that it picks."""

from importlib.metadata import version

import numpy as np
import pytest

from opdiff.cases import DTYPES
from opdiff.judge import Question, Reach, Rule
from opdiff.judge.case import judge
from opdiff.judge.expectation import Expectation


@pytest.mark.skipif(version("jax") != "0.10.2", reason="JAX 0.10.2 has these defects")
def test_many_findings_fit_forty_lines_and_name_what_ordinary_inputs_reach(opdiff):
    ops = "standardize,div,exp2,reduce_max,reduce_min,igamma,igammac,polygamma,zeta,lgamma,sinh,cosh,sqrt,pow"
    run = opdiff(f"ops={ops}", "dtypes=f32")
    lines = run.out.splitlines()
    assert len(lines) <= 40 < len(run.findings)
    assert lines[0].startswith("subject: JAX 0.10.2 on ") and lines[1].startswith("baseline: PyTorch ")
    told = {line.split()[0].partition("/")[0]: line for line in lines[3:] if "wrong " in line}
    assert "one NaN" in told["reduce_max"] and next(iter(told)).startswith("reduce_")
    assert all(" ordinary " in told[op] for op in ("standardize", "div", "exp2"))
    assert lines[-4].startswith("JAX is wrong in ") and "precision_report.html" in lines[-3]


def test_a_run_that_judged_nothing_says_so(opdiff):
    assert "Nothing was judged" in opdiff("mode=record", "ops=neg").out
    replay = opdiff("mode=replay").out
    assert replay.startswith("now: JAX") and "in the dump: JAX" in replay and "No finding in the" in replay


@pytest.mark.parametrize(
    ("inputs", "reach", "shown"),
    [
        ([np.inf, 1e30, 2.0], Reach.ORDINARY, 2.0),
        ([np.inf, 1e30, 2e30], Reach.EXTREME, 2e30),
        ([np.inf, -0.0, np.inf], Reach.SPECIAL, np.inf),
    ],
)
def test_the_example_is_the_tamest_and_the_size_the_largest(inputs, reach, shown):
    x, result = np.float32([inputs]), np.float32([[9, 2, 3]])
    one = Expectation(DTYPES["float32"], Rule.ELEMENTWISE, np.ones_like, pointwise=True)
    (fault,) = judge(one, [x], [[result]], Question(shows_tamest=True)).faults
    assert (fault.reach, fault.inputs, fault.ulp) == (reach, (np.float32(shown),), 8 * 2**23)
