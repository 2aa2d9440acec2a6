"""`path=like_tpu` and `path=like_gpu`."""

import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from opdiff.runners.preview import previewed

SOURCE = """import jax, jax.numpy as jnp, numpy as np
POINTS = (100 + np.random.default_rng(0).standard_normal((32, 16))).astype("f")
WEIGHTS = np.random.default_rng(1).standard_normal((32, 8)).astype("f")
def distances(a, w, precision):
    squares = (a * a).sum(1)
    products = jnp.matmul(a, a.T, precision=precision)
    apart = squares[:, None] + squares[None] - 2 * products
    mixed = jnp.matmul(apart, w, precision=precision)
    return mixed + 1e-9 * (w @ w.T @ w)
def plain():
    return lambda a, w: distances(a, w, None), (POINTS, WEIGHTS)
def highest():
    return lambda a, w: distances(a, w, "highest"), (POINTS, WEIGHTS)
def by_default():
    jax.config.update("jax_default_matmul_precision", "highest")
    return plain()
"""
NOTE = "not a run on the chip"
A, B = np.random.default_rng(0).standard_normal((2, 24, 24)).astype(np.float32)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(SOURCE)


def bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def tf32(x):
    """With ties away from zero."""
    mantissa, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.sign(x) * np.floor(np.abs(mantissa) * 2**11 + 0.5), exponent - 11)


def in_three_passes(a, b):
    return (
        bfloat16(a) @ bfloat16(b)
        + bfloat16(a - bfloat16(a)) @ bfloat16(b)
        + bfloat16(a) @ bfloat16(b - bfloat16(b))
    )


def assert_previewed(function, chip, expected):
    (result,) = jax.jit(previewed(function, chip))(A, B)
    np.testing.assert_allclose(result, expected, rtol=0, atol=6e-6)


@pytest.mark.parametrize(
    ("chip", "precision", "expected"),
    [
        ("tpu", None, bfloat16(A) @ bfloat16(B)),
        ("tpu", "high", in_three_passes(A, B)),
        ("tpu", "highest", A.astype(float) @ B),
        ("gpu", None, tf32(A) @ tf32(B)),
        ("gpu", "high", tf32(A) @ tf32(B)),
        ("gpu", "highest", A.astype(float) @ B),
        ("gpu", "BF16_BF16_F32", bfloat16(A) @ bfloat16(B)),
        ("gpu", "BF16_BF16_F32_X3", in_three_passes(A, B)),
        ("gpu", "F32_F32_F32", A.astype(float) @ B),
        ("tpu", "BF16_BF16_F32_X6", A.astype(float) @ B),
    ],
)
def test_a_dot_is_cut_as_the_chip_cuts_it(chip, precision, expected):
    assert_previewed(lambda a, b: jnp.matmul(a, b, precision=precision), chip, expected)
    with jax.default_matmul_precision(precision):
        assert_previewed(lambda a, b: a @ b, chip, expected)


@jax.custom_vjp
def with_own_rule(a, b):
    return a @ b


with_own_rule.defvjp(lambda a, b: (a @ b, None), lambda _, g: (g, g))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: lax.scan(lambda x, w: (x @ w, None), a, b[None])[0],
        lambda a, b: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] @ b), (0, a))[1],
        lambda a, b: lax.cond(a[0, 0] < 9, jnp.matmul, jnp.add, a, b),
        lambda a, b: jax.checkpoint(jax.jit(with_own_rule))(a, b),
        lambda a, b: jax.vjp(lambda x: x @ b.T, a)[1](a)[0],
        lambda a, b: lax.conv(a[:, :, None], b.T[:, :, None], (1,), "VALID")[:, :, 0],
    ],
    ids=["scan", "while", "cond", "calls", "gradient", "convolution"],
)
def test_no_product_escapes(function):
    assert_previewed(function, "tpu", bfloat16(A) @ bfloat16(B))


@pytest.mark.parametrize("chip", ["tpu", "gpu"])
def test_a_distance_matrix_has_its_matmul_first(opdiff, chip):
    run = opdiff("model=net.py:plain", f"path=like_{chip}", "fail_on=diff")
    assert run.code == 1 and [one["source"] for one in run.findings] == ["net.py:6", "net.py:8"]
    assert 'precision="highest" on 2 of the 3 lines' in " ".join(run.out.split())
    shares = [float(row["share"]) for row in run.rows if row["source"]]
    assert shares[0] > 0.99 and sum(shares) == pytest.approx(1)
    for name in ("precision_report.md", "precision_report.html", "junit.xml"):
        assert NOTE in (run.folder / "output/reports" / name).read_text()
    assert NOTE in " ".join(run.out.split())


@pytest.mark.parametrize("model", ["highest", "by_default"])
def test_it_is_quiet_with_the_highest_precision(opdiff, model):
    run = opdiff(f"model=net.py:{model}", "path=like_tpu", "fail_on=diff")
    assert run.code == 0 and not run.findings


def test_a_preview_s_findings_can_be_accepted(opdiff):
    preview = ("model=net.py:plain", "path=like_gpu", "fail_on=diff")
    opdiff(*preview, "accept=known.yaml")
    assert opdiff(*preview, "known=known.yaml").code == 0
    assert opdiff(*preview, "path=like_tpu", "known=known.yaml").code == 1


def test_a_port_s_dots_are_named(opdiff):
    pair = ("model=opdiff.examples.port:corrected", "baseline.model=opdiff.examples.original:make")
    run = opdiff(*pair, "path=like_tpu")
    assert run.findings and all("bfloat16" in one["detail"] for one in run.findings)
    assert NOTE in " ".join(run.out.split())


def test_the_catalogue_s_products_keep_their_promises_and_a_dump_says_what_made_it(opdiff):
    choice = ("ops=[dot,dot_general,conv,attention]", "dtypes=f32", "inputs=normal")
    run = opdiff("mode=accuracy", "dump=true", "path=like_tpu", *choice)
    assert not run.verdicts and any("rounded to 8 bits" in one["detail"] for one in run.findings)
    replay = opdiff("mode=replay")
    assert {row["baseline"] for row in replay.rows} == {"jax:cpu:like_tpu"}
    assert NOTE in " ".join(replay.out.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["backend=gpu"], "needs backend=cpu"),
        (["model=net.py:plain", "mode=record"], "writes no dump"),
        (["model=net.py:plain", "ops=dot_general"], "previewed whole"),
        (["model=net.py:plain", "baseline=jax", "baseline.path=eager"], "held to jax:cpu:jit"),
    ],
)
def test_what_a_preview_cannot_do_is_refused(opdiff, arguments, words):
    opdiff("path=like_tpu", *arguments).refused(words)
