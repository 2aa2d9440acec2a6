"""The public Python API."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import opdiff as api
from opdiff.testing import assert_close


def test_importing_starts_nothing():
    code = "import opdiff, sys; opdiff.run, opdiff.open_dump, opdiff.testing"
    code += "; print(*{'jax', 'ray', 'torch'} & {*sys.modules})"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )


def test_a_refusal_is_raised_with_its_line():
    with pytest.raises(api.Refusal, match='Did you mean "dtypes"'):
        api.run(dtyps="f32")


def test_a_dump_gives_its_arrays(opdiff):
    run = opdiff("mode=jax-only", "cases=neg/default/bfloat16/7/normal")
    with api.open_dump(run.dump.parent) as cases:
        (case,) = cases.values()
        assert cases.provenance["seed"] == 42
    assert case.inputs[0].dtype == ml_dtypes.bfloat16 and (case.outputs[0] == -case.inputs[0]).all()


def test_assert_close_names_cause_error_and_input():
    x = np.float32([1, 2, 3])
    truth = np.exp(x.astype(float))
    assert_close(np.exp(x), truth)
    wrong = (truth.astype("f").view("i") + np.int32([0, 40, 0])).view("f")
    with pytest.raises(
        AssertionError,
        match=r"accuracy: 1 of 3 elements, up to (39|40).* ULP. Worst at index \[1\], input 2.0",
    ):
        assert_close(wrong, truth, inputs=[x])
    assert_close(wrong, truth, max_ulp=41, inputs=[np.ones((3, 2))])


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        (np.float32([np.nan]), [1.0], "nan"),
        (np.float32([0.0]), [-0.0], "zero_sign"),
        (np.float32([0.0]), [1e-40], "subnormal"),
        (np.int32([1]), [2], "value"),
        (np.int8([1]), [257], "accuracy"),
        (np.int32([1]), [1.25], "accuracy"),
        (np.float32([1]), [1 + 1j], "dtype"),
        (np.float32([1]), [[1.0]], "shape"),
    ],
)
def test_assert_close_fails_on_each_cause(actual, expected, cause):
    with pytest.raises(AssertionError, match=f"^{cause}:"):
        assert_close(actual, expected)
