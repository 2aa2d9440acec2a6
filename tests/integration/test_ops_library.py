"""The library's functions that only a newer JAX has, and their truths where SciPy's own are wrong."""

import mpmath
import numpy as np
import pytest

from opdiff.cases import Case
from opdiff.judge.truth import as_truths
from opdiff.ops.catalogue import BUILT_IN

SPECIAL = "jax.scipy.special."
NEWER = [
    *(SPECIAL + name for name in ("betaincinv", "gammaincinv", "gammainccinv", "erfcinv", "ndtri_exp")),
    *(SPECIAL + name for name in ("cosm1", "jn", "yn", "iv", "kn")),
    "jnp.minmax",
    "jnp.top_k",
]


def truth_at(name, variant, *operands):
    op = BUILT_IN[SPECIAL + name]
    truth = op.bind(op.truth, Case(op.name, variant, "float32", "1", "normal"))
    with np.errstate(all="ignore"):
        (answer,) = as_truths(truth(*(np.array([one], np.float64) for one in operands)))
    return answer


@pytest.mark.parametrize(("variant", "order"), [("order_0", 0), ("default", 1), ("order_5", 5)])
@pytest.mark.parametrize("x", [0.5, 1e6, 2e9, 1e17, 1e30])
def test_a_bessel_function_keeps_its_phase(variant, order, x):
    for name, exact, at in ("jn", mpmath.besselj, x), ("jn", mpmath.besselj, -x), ("yn", mpmath.bessely, x):
        assert truth_at(name, variant, at).value == pytest.approx(float(exact(order, at)), rel=1e-12, abs=0)


def test_cosm1_does_not_cancel_beside_two_pi():
    x = float(np.float32(2 * np.pi))
    with mpmath.workprec(200):
        exact = float(mpmath.cos(x) - 1)
    assert truth_at("cosm1", "default", x).value == pytest.approx(exact, rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("name", "operands", "right"),
    [
        ("gammaincinv", (1, 0.75), np.log(4)),
        ("gammainccinv", (1, 2.0**-100), 100 * np.log(2)),
        ("gammainccinv", (3, 0), np.inf),
        ("gammaincinv", (2.0**-9, -(2.0**-9)), np.nan),
        ("betaincinv", (2, 1, 0.25), 0.5),
        ("betaincinv", (1e-8, 1e-24, 1e-21), 0),
    ],
)
def test_a_quantile_has_a_truth(name, operands, right):
    truth = truth_at(name, "default", *operands)
    assert not truth.undefined and truth.value == pytest.approx(right, rel=1e-14, abs=0, nan_ok=True)


def test_a_quantile_that_scipy_does_not_find_is_no_truth():
    truth = truth_at("betaincinv", "default", 1.0000197887420654, 0.9999987483024597, 1.2010765064665918e-17)
    assert truth.undefined or truth.value == pytest.approx(1.2020e-17, rel=1e-4, abs=0)


def test_a_newer_function_runs_where_jax_has_it_and_is_unsupported_elsewhere(opdiff):
    choice = "mode=accuracy", "inputs=normal", "variants=default", "dtypes=float32"
    rows = opdiff(f"ops={','.join(NEWER)}", *choice).rows
    assert {row["op_name"]: row["status"] == "unsupported" for row in rows} == {
        name: BUILT_IN[name].jax is None for name in NEWER
    }
    assert [row["case_id"] for row in rows if row["error_msg"] or row["unchecked"]] == []


@pytest.mark.skipif(BUILT_IN[SPECIAL + "kn"].jax is None, reason="this JAX has no kn")
def test_a_twin_without_a_derivative_is_not_blamed_for_it(opdiff):
    rows = opdiff(f"ops={SPECIAL}kn", "inputs=normal", "variants=default", "transforms=grad,jvp").rows
    assert len(rows) == 2 and {row["torch_missing"] for row in rows} == {"True"}
