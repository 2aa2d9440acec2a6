"""Models with one kind of fault each, and clean ones like them. `tests/models` marks each guilty line."""

import linecache

import jax
import numpy as np
import pytest

import opdiff
from opdiff.graph.jax.inside import program_inside
from tests.models import derivative, fusion, inputs, library, lost, matters, names, opaque, structured

FILES = (derivative, fusion, inputs, library, lost, matters, names, opaque, structured)
VERDICTS = {derivative: "derivative", fusion: "fusion", inputs: "input"}
WRONG_RULES = (
    structured.bad_rule_of_a_kernel,
    structured.bad_overflow_in_the_other_branch,
    structured.bad_clipped_cotangent,
)
SAID = {
    inputs.bad_checkpoint: {"detail": "params.layers[1].kernel[3, 1]"},
    inputs.bad_rollout: {"detail": "rollout.reward[4, 1]"},
    inputs.bad_cache_slot: {"detail": "cache.values[5, 2]"},
    library.bad_photon_counts: {"function": "jax.scipy.stats.poisson.logpmf"},
    library.bad_fine_residuals: {"function": "optax.log_cosh"},
    library.bad_pressure_maps: {"function": "flax.linen.GroupNorm"},
    names.bad_nnx_retriever: {"detail": "retrieval.scores", "module": "tower.similarity", "dtype": "float16"},
    names.bad_linen_transcriber: {
        "detail": "features.timing",
        "module": "encoder/clock",
        "dtype": "bfloat16",
    },
    names.bad_equinox_actor: {"detail": "output[1].log_det", "module": "heads[1]"},
}


def makers(prefix):
    return [
        pytest.param(file, make, id=name)
        for file in FILES
        for name, make in vars(file).items()
        if name.startswith(prefix)
    ]


def explained(file, make):
    fn, args = make()
    has_gradient = file in (derivative, structured) and make is not structured.clean_running_sum_kernel
    return opdiff.explain(fn, *args, grad=has_gradient)


@pytest.mark.parametrize(("file", "make"), makers("bad_"))
def test_the_first_finding_is_the_fault(file, make):
    if file is fusion and (jax.__version__, jax.default_backend()) != ("0.10.2", "cpu"):
        pytest.skip("these are rewrites of JAX 0.10.2 on a CPU")
    first = explained(file, make).to_pylist()[0]
    assert first["verdict"] == ("derivative" if make in WRONG_RULES else VERDICTS.get(file, "formula"))
    assert first["blame"] == ("subject" if file is library else "" if file is fusion else "neither")
    if file is not inputs:
        path, _, line = first["source"].rpartition(":")
        assert "# culprit" in linecache.getline(path, int(line))
    assert first["verdict"] == "derivative" or first["share"] > 0.9
    assert bool(first["remedy"]) == (first["verdict"] in ("fusion", "formula"))
    for column, text in SAID.get(make, {}).items():
        assert text in first[column]


@pytest.mark.parametrize(("file", "make"), makers("clean_"))
def test_a_clean_model_is_checked_whole_and_quiet(file, make):
    table = explained(file, make)
    assert not table.to_pylist() and b"Not judged" not in table.schema.metadata[b"notes"]


@pytest.mark.parametrize("make", [structured.clean_collectives, structured.clean_running_sum_kernel])
def test_the_program_inside_computes_what_the_equation_does(make):
    fn, args = make()
    (equation,) = jax.make_jaxpr(fn)(*args).eqns
    inside = program_inside(equation)
    (ours,) = jax.core.eval_jaxpr(inside.jaxpr, inside.consts, *args)
    np.testing.assert_allclose(ours, fn(*args), rtol=1e-6)
