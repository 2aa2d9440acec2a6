"""A PyTorch model on CUDA."""

import pytest

MODELS = "model=tests.models.in_torch"


@pytest.fixture
def model(chip):
    if chip == "tpu":
        pytest.skip("NOT RUN: PyTorch does not run on a TPU here")
    return f"{MODELS}:{'on_a_card' if chip == 'gpu' else 'clean'}"


@pytest.mark.parametrize("path", ["eager", "compile"])
def test_a_right_model_stays_on_its_device_and_is_quiet(on, chip, model, path):
    run = on(chip, "mode=accuracy", model, f"path={path}", "fail_on=diff")
    assert run.code == 0 and {row["subject"] for row in run.rows} == {f"torch:{chip}:{path}"}


def test_it_is_replayed_on_the_cpu_without_its_source(on, chip, model):
    on(chip, "mode=record", model)
    run = on("cpu", "mode=replay", "trust_programs=true", "fail_on=diff")
    assert run.code == 0 and {row["baseline"] for row in run.rows} == {f"torch:{chip}:eager"}


def test_a_mistake_is_named_across_devices(on, chip, model):
    run = on("cpu", f"{MODELS}:wider_epsilon", f"baseline.{model}", f"baseline.backend={chip}")
    assert [(one["module"], one["baseline"]) for one in run.findings] == [("norm", f"torch:{chip}:eager")]
