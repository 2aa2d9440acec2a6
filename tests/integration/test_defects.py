"""Publicly reported defects and conventions, reached through the ordinary input families."""

from importlib.metadata import version

import pytest

PINNED = version("jax") == "0.10.2" and version("torch").startswith("2.13.")
pinned = pytest.mark.skipif(
    not PINNED, reason="JAX 0.10.2 and PyTorch 2.13 have these defects; later ones may not"
)


@pinned
@pytest.mark.parametrize(
    "finding",
    [
        "lgamma default float32 accuracy subject",
        "exp2 default float32 accuracy subject",
        "erf default float32 range subject",
        "reduce_max default float32 nan subject",
        "div scalar_rhs float32 accuracy subject",
        "sqrt default complex64 zero_sign subject",
        "sinh default float32 inf baseline",
        "max default float32 zero_sign baseline",
    ],
)
def test_a_defect_is_found_with_its_blame(opdiff, finding):
    op, variant, dtype, cause, blame = finding.split()
    assert (op, cause, blame) in opdiff(f"ops={op}", f"variants={variant}", f"dtypes={dtype}").verdicts


@pytest.mark.parametrize(
    ("cases", "reason"),
    [
        ("log/default/float32/4099/special", "flushes subnormal"),
        ("convert_element_type/to_float8_e4m3fn/float32/4099/*", "overflows float8_e4m3fn"),
        ("convert_element_type/to_int32/float32/4099/*", "to an integer is undefined"),
        ("div/default/int32/4099/zero_divisor", "divided by zero"),
    ],
)
def test_a_convention_is_reported_once_as_known(opdiff, cases, reason):
    run = opdiff(f"cases={cases}", "fail_on=diff")
    assert run.code == 0
    assert [one["known"] for one in run.findings if reason in one["reason"]] == ["True"]


@pytest.mark.parametrize(
    "choice",
    [
        "ops=[add,log,reduce_sum,cumsum] dtypes=[float32,bfloat16]",
        "ops=[dot,eigh,svd,qr] dtypes=float32",
        "ops=shift_* dtypes=[int32,uint32]",
    ],
)
def test_healthy_ops_stay_quiet(opdiff, choice):
    run = opdiff(*choice.split(), "fail_on=diff")
    assert run.code == 0, run.out
    assert "unsupported" not in {row["status"] for row in run.rows}
