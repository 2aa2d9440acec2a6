"""An equation that is cut into tiles gets the verdict of the whole."""

import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax import lax

from opdiff.cases import memory
from opdiff.cases.dtypes import DTYPES
from opdiff.checks.kernel.equation import Kernel
from opdiff.checks.kernel.facts import Facts
from opdiff.graph.jax.op import EquationOp
from opdiff.graph.primitives import tiles
from opdiff.judge import output
from opdiff.judge.question import Question, WhatChanged
from opdiff.report.words import cell

EQUATIONS = {
    "matmul": (lambda x, y: x @ y, [(11, 9), (9, 37)]),
    "batched": (lambda x, y: lax.dot_general(x, y, ((0, 3), (2, 1))), [(4, 7, 3), (5, 3, 6, 4)]),
    "two_batch_axes": (
        lambda x, y: lax.dot_general(x, y, ((1, 0), ((3, 0), (1, 2)))),
        [(3, 4, 9, 2), (4, 2, 3)],
    ),
    "broadcast": (lax.mul, [(13, 1, 5), (1, 7, 5)]),
    "scalar": (lax.add, [(), (301,)]),
    "exp": (lax.exp, [(17, 19)]),
    "reduce": (lambda x: lax.reduce_sum(x, (1,)), [(9, 5, 11)]),
    "reduce_all": (lambda x: lax.reduce_max(x, (0, 1)), [(19, 11)]),
    "running": (lambda x: lax.cumsum_p.bind(x, axis=1, reverse=True), [(9, 50)]),
    "transpose": (lambda x: x.T, [(9, 21)]),
    "split": (lambda x: lax.split(x, (3, 18), 1), [(9, 21)]),
    "rerun": (lambda x, y: lax.conv(x, y, (1,), "SAME"), [(2, 3, 40), (4, 3, 3)]),
}


def cut_small(patch):
    patch.setattr(tiles, "_MOST_READ", 60)
    patch.setattr(tiles, "_MOST_WRITTEN", 20)
    patch.setattr(memory, "_PIECE", 50)


def equation(name, dtype):
    function, shapes = EQUATIONS[name]
    normal = np.random.default_rng(0).standard_normal
    operands = [np.asarray(normal(shape), DTYPES[dtype].numpy) for shape in shapes]
    with jax.enable_x64(dtype == "float64"):
        (only,) = jax.make_jaxpr(function)(*operands).eqns
    program = EquationOp(only)
    outputs = [one[None] for one in program.real(operands)]
    reruns = [] if program.expectation() else program.rerun(operands)
    facts = Facts(program.name, 1, params=program.params, outputs=[one.dtype.name for one in outputs])
    return Kernel(facts, [one[None] for one in reruns]), [one[None] for one in operands], outputs


def spoilt(outputs):
    *others, last = (one.copy() for one in outputs)
    last.flat[last.size // 3] *= 2
    last.flat[last.size // 2] = np.nan
    last.flat[last.size * 4 // 5] += 1000
    return [*others, last]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in EQUATIONS),
        ("matmul", "bfloat16"),
        ("matmul", "float64"),
        ("exp", "float64"),
    ],
)
def test_tiles_give_the_faults_and_figures_of_the_whole(name, dtype, monkeypatch):
    kernel, inputs, right = equation(name, dtype)
    # A float64 figure covers only the sample on MPFR, so the whole is sampled as fully as its tiles.
    monkeypatch.setattr(output, "SPREAD_SAMPLE", right[0].size)
    contests = [[spoilt(right)], [right, spoilt(right)], [right], [right, right]]
    wholes = [kernel.judge(inputs, results, WhatChanged()) for results in contests]
    assert [bool(one.faults) for one in wholes] == [True, True, False, False]
    cut_small(monkeypatch)
    assert tiles.is_large(inputs, right)
    for results, whole in zip(contests, wholes, strict=True):
        cut = kernel.judge(inputs, results, WhatChanged())
        assert (cut.status, cut.note, len(cut.faults)) == (whole.status, whole.note, len(whole.faults))
        for ours, theirs in zip(cut.faults, whole.faults, strict=True):
            # The last digits of a truth depend on the order of its sum, and `bits_kept` is the worst tile's.
            ours, theirs = (cell(replace(one, true_value=None, bits_kept=None)) for one in (ours, theirs))
            assert ours == pytest.approx(theirs)
        shared = whole.figures.keys() - {"mpfr_sample"} if whole.faults else {"all_close", "subject_ulp"}
        assert {key: cut.figures[key] for key in shared} == pytest.approx(
            {key: whole.figures[key] for key in shared}
        )
        if whole.faults and dtype != "float64":
            assert [one and one["histogram"] for one in cut.curves] == [
                one and one["histogram"] for one in whole.curves
            ]


def test_a_kernel_that_keeps_subnormals_in_one_tile_is_not_excused_in_another():
    x, y = np.ones((2, 1, 600_000), np.float32)
    x[0, [0, -1]], y[0, [0, -1]] = 1e-30, (1e-10, 1e-15)
    product = x * y
    product[0, -1] = 0
    verdict = Kernel(Facts("mul", 1, outputs=["float32"]), []).judge([x, y], [[product]], Question())
    assert [(fault.cause, fault.place) for fault in verdict.faults] == [("accuracy", 599_999)]


def test_a_large_sort_that_takes_subnormals_for_equal_has_that_cause():
    x = np.arange(300_000, dtype=np.float32)[None]
    x[0, :2] = 2e-39, 1e-39
    kernel = Kernel(Facts("sort", 1, outputs=["float32"]), [np.sort(x).astype(np.float64)])
    assert [fault.cause for fault in kernel.judge([x], [[x]], Question()).faults] == ["subnormal"]


def test_a_large_dot_with_cut_operands_says_how_many_bits_it_kept():
    normal = np.random.default_rng(0).standard_normal
    x, weights = normal((1, 2, 256), np.float32), normal((1, 256, 20_000), np.float32)
    cut = [one.astype(DTYPES["bfloat16"].numpy).astype(np.float32) for one in (x, weights)]
    facts = Facts("dot_general", 1, params={"dimension_numbers": [[[1], [0]], [[], []]]}, outputs=["float32"])
    (fault,) = Kernel(facts, []).judge([x, weights], [[cut[0] @ cut[1]]], Question()).faults
    assert (fault.cause, fault.bits_kept, cell(fault)["worst_input"]) == (
        "accuracy",
        8,
        "2x256 values; 256x20000 values",
    )


def test_a_formula_is_found_alike_in_tiles(opdiff, monkeypatch, tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax.numpy as jnp, numpy as np\n"
        "def net(x, w):\n"
        "    mean = x.mean(-1, keepdims=True)\n"
        "    return (x - mean) / jnp.sqrt((x * x).mean(-1, keepdims=True) - mean * mean) @ w\n"
        "def make():\n"
        "    normal = np.random.default_rng(0).standard_normal\n"
        "    return net, (jnp.bfloat16(normal((60, 8)) + 6), jnp.bfloat16(normal((8, 3))))\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))

    def outcome():
        run = opdiff("mode=accuracy", "model=net.py:make")
        told = ("op_name", "verdict", "cause", "source", "worst_input", "subject_value", "detail")
        return [row["status"] for row in run.rows], [[one[key] for key in told] for one in run.findings]

    whole = outcome()
    cut_small(monkeypatch)
    assert ["sub", "formula"] in [one[:2] for one in whole[1]] and outcome() == whole
