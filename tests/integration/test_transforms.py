"""Derivatives, vmap and chains."""

import math

import gmpy2
import numpy as np
import pytest

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES, widen
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.transforms.calculus import weight_index
from opdiff.ops.transforms.slopes import slope
from opdiff.ops.transforms.transformed import transformed
from tests.runs import PLANTED


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "x", "order", "expected"),
    [
        (lambda x: 1 / (1 + gmpy2.exp(-x)), 20.0, 1, math.exp(-20) / (1 + math.exp(-20)) ** 2),
        (gmpy2.tanh, 40.0, 1, 4 * math.exp(-80)),
        (gmpy2.sin, 1e30, 1, math.cos(1e30)),
        (gmpy2.cos, 1e-30, 1, -1e-30),
        (gmpy2.log, 1e-15, 2, -1e30),
        (gmpy2.acosh, 1 + 2.0**-52, 1, 2.0**25.5),
        (gmpy2.cos, 0.0, 1, 0.0),
        (abs, 0.0, 1, None),
        (lambda x: gmpy2.mpfr(gmpy2.sign(x)), 0.0, 1, None),
        (gmpy2.cbrt, 0.0, 1, None),
        (gmpy2.sqrt, 0.0, 1, None),
    ],
)
def test_true_slopes_equal_their_formulas(function, x, order, expected, dtype):
    found = slope(function, gmpy2.mpfr(x), 1, order, DTYPES[dtype])
    assert (
        found is None
        if expected is None
        else float(found) == pytest.approx(expected, 1e-14, DTYPES[dtype].smallest)
    )


def test_the_true_gradient_of_a_dot_equals_its_formula():
    op = transformed(BUILT_IN["dot"], "grad")
    case = Case("dot", "default", "float32", op.variants[0].shapes.quick[0], "normal", "grad")
    left, right, weights = (widen(one[0]) for one in op.inputs(case, 42))
    cotangent = weights[weight_index((left @ right).shape)]
    truths = op.expectation(case).truth(left, right, weights)
    for truth, expected in zip(truths, (cotangent @ right.T, left.T @ cotangent), strict=True):
        np.testing.assert_allclose(truth.value, expected, atol=1e-7)


def test_a_formula_that_both_frameworks_share_is_blamed_on_both(opdiff):
    run = opdiff("transforms=grad", "ops=[logistic,abs]", "dtypes=f32", "inputs=[uniform,edges]")
    assert ("logistic", "accuracy", "both") in run.verdicts and "abs" not in {one[0] for one in run.verdicts}
    (kink,) = (one for one in run.findings if "abs at 0" in one["reason"])
    assert (float(kink["worst_input"]), kink["subject_value"], kink["baseline_value"]) == (0, "1.0", "0.0")


def test_a_wrong_rule_is_found_in_each_mode(opdiff):
    run = opdiff(PLANTED, "ops=[wrong_slope,healthy]", "transforms=[none,jvp,grad]", "inputs=normal")
    assert {(one["op_name"], one["transform"], one["blame"]) for one in run.findings} == {
        ("wrong_slope", "jvp", "subject"),
        ("wrong_slope", "grad", "subject"),
    }


@pytest.mark.parametrize(
    "choice",
    [
        "ops=[exp,mul,abs] dtypes=[f64,c64] transforms=[jvp,grad,grad2]",
        "ops=[softmax,cumsum,sort,layer_norm] variants=default dtypes=bf16 transforms=[jvp,grad]",
        "ops=[sin,reduce_sum] variants=default dtypes=f32 transforms=*vmap",
    ],
)
def test_healthy_transforms_stay_quiet(opdiff, choice):
    run = opdiff(*choice.split(), "inputs=normal", "fail_on=diff")
    assert run.code == 0, run.out
    assert not any(row["status"] == "unsupported" or row["torch_missing"] == "True" for row in run.rows)


def test_vmap_is_held_to_its_rows_and_to_other_batch_sizes(opdiff):
    run = opdiff(
        PLANTED, "ops=[batch_dependent,wrong_in_a_batch,off_by_20]", "transforms=vmap", "inputs=normal"
    )
    assert run.verdicts == {
        ("batch_dependent", "unstable", "subject"),
        ("wrong_in_a_batch", "accuracy", "subject"),
    }
    assert {(row["baseline"], row["notes"]) for row in run.rows} == {
        ("jax:cpu:jit", "the baseline runs row by row")
    }


def test_transformed_cases_replay_and_run_by_id(opdiff):
    ids = ["exp/default/float32/67/normal/grad_vmap", "cumsum/default/float32/33x7/normal/jvp"]
    opdiff("mode=jax-only", f"cases={','.join(ids)}")
    assert {row["case_id"]: row["status"] for row in opdiff("mode=replay").rows} == dict.fromkeys(
        ids, "exact"
    )


def test_a_fused_multiply_add_is_one_convention(opdiff):
    run = opdiff("ops=difference_of_squares", "dtypes=f32", "inputs=structured")
    assert {row["baseline"] for row in run.rows} == {"jax:cpu:eager"} and not run.verdicts
    (fused,) = (one for one in run.findings if "fuses a multiply" in one["reason"])
    assert float(fused["subject_value"]) != 0 == float(fused["baseline_value"])
