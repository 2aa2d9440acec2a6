"""Collectives give the same answer on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from opdiff.cases.case import Case
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec, Tolerance
from tests.verdicts import decide

COLLECTIVES = [name for name, op in BUILT_IN.items() if op.category == "collective"]


def verdict_on(devices, name, monkeypatch):
    held = jax.local_devices()[:devices]
    monkeypatch.setattr(jax, "local_devices", lambda: held)
    op = BUILT_IN[name]
    case = Case(name, "default", op.quick_dtypes[0], "8x8x5", "normal")
    inputs = op.inputs(case, 42)
    return decide(
        op, case, inputs, JaxRunner(RunnerSpec()).run(OpProgram(op, case), inputs), None, Tolerance()
    )


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, axis_name):
    """For slices of one row or none."""
    rows, sizes, offsets = (
        lax.all_to_all(one, axis_name, 0, 0, tiled=True)
        for one in (operand[input_offsets], send_sizes, output_offsets)
    )
    received = output.at[jnp.where(sizes == 1, offsets, len(output))].set(rows, mode="drop")
    return jnp.where((sizes == recv_sizes).all(), received, jnp.nan)


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_the_result_does_not_depend_on_the_device_count(name, devices, monkeypatch):
    # XLA's CPU backend has neither of these, so they run as their documentation describes them.
    monkeypatch.setattr(lax, "ragged_all_to_all", ragged_all_to_all)
    monkeypatch.setattr(lax, "pbroadcast", lambda x, axis, source: lax.all_gather(x, axis)[source])
    assert verdict_on(devices, name, monkeypatch).status in ("exact", "close")


def test_a_count_that_cannot_share_the_ranks_is_unsupported(monkeypatch):
    verdict = verdict_on(3, "psum", monkeypatch)
    assert verdict.status == "unsupported"
    assert "3 devices" in verdict.note


def test_a_wrong_result_on_one_device_is_caught(monkeypatch):
    gather = lax.all_gather

    def faulty(x, axis, tiled):
        return gather(x, axis, tiled=tiled) + (lax.axis_index(axis) == 2)

    monkeypatch.setattr(lax, "all_gather", faulty)
    assert verdict_on(4, "all_gather", monkeypatch).status == "diff"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("psum", [28] * 8),
        ("pmean", [3.5] * 8),
        ("pmax", [7] * 8),
        ("ppermute", [7, 0, 1, 2, 3, 4, 5, 6]),
        ("pshuffle", [1, 2, 3, 4, 5, 6, 7, 0]),
    ],
)
def test_truths_match_values_derived_by_hand(name, expected):
    answer = BUILT_IN[name].truth(np.arange(8.0))
    assert getattr(answer, "value", answer).tolist() == expected
