"""Reductions, scans, windows, indexing and ordering: their truths, and what the judge makes of ties."""

import numpy as np
import pytest

from opdiff.cases.case import Case
from opdiff.cases.dtypes import widen
from opdiff.judge.fault import Blame, Cause
from opdiff.judge.truth import Truth
from opdiff.judge.verdict import Status
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec, Tolerance
from opdiff.store.record import Outcome
from tests.verdicts import decide

NAN, INF = np.nan, np.inf
TENS = [10.0, 20.0, 30.0, 40.0]


def case_of(label, inputs="normal"):
    name, _, variant = label.partition("/")
    op = BUILT_IN[name]
    variant = op.variant(variant) if variant else op.variants[0]
    return op, Case(name, variant.name, "float32", (variant.shapes or op.shapes).quick[0], inputs)


def one_draw(values):
    array = np.asarray(values)
    return array.astype({"f": np.float32, "i": np.int32}[array.dtype.kind])[None]


def faults(label, inputs, subject, baseline=None):
    op, case = case_of(label)
    outcomes = [side and Outcome(Status.RECORDED, tuple(map(one_draw, side))) for side in (subject, baseline)]
    verdict = decide(op, case, list(map(one_draw, inputs)), *outcomes, Tolerance())
    return {(fault.cause, fault.blame) for fault in verdict.faults}


def causes(op, case, x, result):
    verdict = decide(op, case, [x], Outcome(Status.RECORDED, (result,)), None, Tolerance())
    return [fault.cause for fault in verdict.faults]


@pytest.mark.parametrize(
    ("label", "operands", "expected"),
    [
        ("reduce_max", [[[0.0, -0.0], [-0.0, -0.0], [1.0, NAN]]], [0.0, -0.0, NAN]),
        ("reduce_min", [[[-0.0, 0.0], [0.0, 0.0], [NAN, -INF]]], [-0.0, 0.0, NAN]),
        ("reduce_xor", [[12, 10, 1]], 7),
        ("cummax", [[-0.0, 0.0, -0.0, NAN, 1.0]], [-0.0, 0.0, 0.0, NAN, NAN]),
        ("cumsum/reverse", [[1.0, 2.0, 4.0]], [7.0, 6.0, 4.0]),
        ("cumlogsumexp", [[-INF, -INF, 3.0, INF, INF]], [-INF, -INF, 3.0, INF, INF]),
        ("argmax", [[[1.0, 3.0, 3.0], [INF, NAN, NAN], [-0.0, 0.0, -1.0]]], [1, 1, 0]),
        ("sort", [[NAN, 0.0, INF, -0.0, -1.0]], [-1.0, 0.0, -0.0, INF, NAN]),
        ("pad/interior", [[1.0, 2.0], 9.0], [1.0, 9.0, 9.0, 2.0, 9.0, 9.0, 9.0]),
        ("pad/negative", [[1.0, 2.0, 3.0, 4.0], 9.0], [2.0, 9.0]),
        ("dynamic_slice", [TENS, 3], [30.0, 40.0]),
        ("dynamic_slice", [TENS, -3], [20.0, 30.0]),
        ("dynamic_slice", [TENS, -5], [10.0, 20.0]),
        ("dynamic_update_slice", [TENS, [1.0, 2.0], 9], [10.0, 20.0, 1.0, 2.0]),
        ("gather", [TENS, [[-1], [2], [4]]], [10.0, 30.0, 40.0]),
        ("gather/fill_or_drop", [TENS, [[-1], [2], [4]]], [NAN, 30.0, NAN]),
        ("gather/dropped_windows", [TENS, [[1], [2]]], [TENS[1:], [NAN] * 3]),
        ("gather/clipped_windows", [TENS, [[2]]], [TENS[1:]]),
        ("scatter_add", [TENS, [[1], [1], [7]], [1.0, 2.0, 4.0]], [10.0, 23.0, 30.0, 44.0]),
        ("scatter_sub/fill_or_drop", [TENS, [[1], [1], [7]], [1.0, 2.0, 4.0]], [10.0, 17.0, 30.0, 40.0]),
        ("scatter_apply", [TENS, [[0], [0], [2]]], [10.0, 20.0, -30.0, 40.0]),
        ("reduce_window/add_valid", [[[1.0, 2.0, 3.0, 4.0], TENS]], [[66.0, 99.0]]),
        ("reduce_window/max_padded", [[[-1.0, -2.0]]], [[-INF] * 3, [-1.0, -1.0, -2.0]]),
        ("reduce_window/add_base_dilated", [[[1.0, 2.0]]], [[1.0, 1.0, 1.0, 2.0]]),
        ("switch", [[[1, 2], [3, 4]], 9], [[3, 4], [1, 2]]),
        ("while_loop", [TENS, 3], 60.0),
    ],
)
def test_the_truth_follows_the_specification(label, operands, expected):
    op, case = case_of(label)
    with np.errstate(all="ignore"):
        answer = op.bind(op.truth, case)(*(widen(np.array(one)) for one in operands))
    first = answer[0] if isinstance(answer, list) else answer
    value = first.value if isinstance(first, Truth) else first
    np.testing.assert_array_equal(value, expected)
    np.testing.assert_array_equal(np.signbit(np.nan_to_num(value)), np.signbit(expected))


@pytest.mark.parametrize("family", ["normal", "uniform", "wide", "structured"])
def test_a_float32_sum_passes_in_any_order(family):
    op, case = case_of("reduce_sum", family)
    (x,) = op.inputs(case, 42)
    for ordered in (x, x[:, ::-1], np.sort(x)):
        for total in (np.cumsum(ordered, -1)[:, -1], ordered.sum(-1)):
            assert not causes(op, case, x, total)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("reduce_sum", lambda x: x.sum(-1)),
        ("reduce_prod", lambda x: x.prod(-1)),
        ("cumsum", lambda x: x.cumsum(-1)),
        ("cumlogsumexp", lambda x: np.logaddexp.accumulate(x, -1)),
    ],
)
def test_operands_cut_to_half_precision_fail(name, function):
    op, case = BUILT_IN[name], Case(name, "default", "float32", "33x7", "normal")
    (x,) = op.inputs(case, 42)
    assert not causes(op, case, x, function(x))
    assert causes(op, case, x, function(x.astype(np.float16).astype(np.float32))) == [Cause.ACCURACY]


def test_a_long_maximum_that_loses_a_nan_is_caught():
    op, case = case_of("reduce_max", "structured")
    (x,) = op.inputs(case, 42)
    assert causes(op, case, x, np.nanmax(x, -1)) == [Cause.NAN]


TIED = [[7.0, 9.0, 7.0, 1.0, 7.0, 8.0, 7.0]]
BEST = [9.0, 8.0, 7.0, 7.0, 7.0]
WRONG = {(Cause.VALUE, Blame.SUBJECT)}


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([1, 5, 0, 2, 4], set()),
        ([1, 5, 6, 4, 0], set()),
        ([1, 5, 0, 0, 2], WRONG),
        ([1, 5, 0, 2, 3], WRONG),
        ([1, 5, 0, 2, 7], WRONG),
    ],
)
@pytest.mark.parametrize("label", ["top_k", "approx_max_k", "approx_max_k/full_recall"])
def test_any_tied_index_will_do_but_each_only_once(label, indices, expected):
    assert faults(label, TIED, [BEST, indices]) == expected


def test_top_k_is_held_to_its_promise_of_lower_indices_first():
    values = [*BEST, 7.0, 1.0]
    assert not faults("top_k/ties", TIED, [values, [1, 5, 0, 2, 4, 6, 3]])
    assert faults("top_k/ties", TIED, [values, [1, 5, 2, 0, 4, 6, 3]]) == WRONG


def test_the_rank_of_a_nan_in_top_k_blames_no_one():
    assert faults("top_k/one", [[1.0, NAN]], [[1.0], [0]], [[NAN], [1]]) == {(Cause.NAN, Blame.NEITHER)}


def test_an_approximate_top_k_may_miss_any_element_but_the_best():
    without_second = [[9.0, 7.0, 7.0, 7.0, 7.0], [1, 0, 2, 4, 6]]
    assert not faults("approx_max_k", TIED, without_second)
    assert faults("approx_max_k/full_recall", TIED, without_second) == WRONG
    assert faults("approx_max_k", TIED, [[8.0, 7.0, 7.0, 7.0, 7.0], [5, 0, 2, 4, 6]]) == WRONG


def test_only_a_stable_sort_must_keep_equal_keys_in_order():
    zeros, swapped = [[0.0, -0.0]], [[-0.0, 0.0]]
    assert not faults("sort/unstable", zeros, swapped)
    assert faults("sort", zeros, swapped) == {(Cause.ZERO_SIGN, Blame.SUBJECT)}
    assert faults("sort_key_val", [[1.0, 1.0], [5.0, 6.0]], [[1.0, 1.0], [6.0, 5.0]]) == WRONG


def test_a_repeated_scatter_index_blames_no_one_and_excuses_nothing_else():
    inputs = [TENS, [[1], [1], [3]], [1.0, 2.0, 4.0]]
    first, last = [[10.0, 1.0, 30.0, 4.0]], [[10.0, 2.0, 30.0, 4.0]]
    assert faults("scatter", inputs, first, last) == {(Cause.VALUE, Blame.NEITHER)}
    assert faults("scatter", inputs, [[10.0, 2.0, 30.0, 40.0]], last) == WRONG


@pytest.mark.parametrize(
    "label",
    [
        *(f"gather/{variant}" for variant in ("rows", "points", "batched", "dropped_windows")),
        *(f"scatter_add/{variant}" for variant in ("rows", "points", "batched", "clipped_windows")),
        *(f"reduce_window/add_{variant}" for variant in ("same", "padded", "dilated", "base_dilated")),
    ],
)
def test_jax_and_the_truth_read_a_layout_alike(label):
    op, case = case_of(label, "structured")
    inputs = op.inputs(case, 42)
    verdict = decide(
        op, case, inputs, JaxRunner(RunnerSpec()).run(OpProgram(op, case), inputs), None, Tolerance()
    )
    assert verdict.status in (Status.EXACT, Status.CLOSE)
