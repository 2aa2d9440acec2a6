"""The key `framework`, and what follows from it before anything runs."""

import pytest

from opdiff.cli.compose import compose_points
from opdiff.cli.convert import to_settings
from opdiff.engine.cluster.variables import slot_variables
from opdiff.engine.plan.workers import requests_of
from opdiff.errors import Refusal
from opdiff.runners.jax_device import open_device

MODEL, ORIGINAL = "model=net:make", "baseline.model=old:make"


def settings_of(arguments):
    return to_settings(compose_points(arguments.split())[0], [])


@pytest.mark.parametrize(
    ("arguments", "subject", "baseline"),
    [
        ("", "jax:cpu:jit", "torch:cpu:eager"),
        ("framework=PyTorch baseline=jax", "torch:cpu:eager", "jax:cpu:jit"),
        ("framework=torch path=compile", "torch:cpu:compile", "torch:cpu:eager"),
        ("framework=torch backend=gpu baseline.backend=cpu", "torch:gpu:eager", "torch:cpu:eager"),
        (f"{MODEL} mode=accuracy", "jax:cpu:jit", None),
        (f"{MODEL} mode=accuracy framework=torch", "torch:cpu:eager", None),
        (f"{MODEL} mode=accuracy path=compile", "torch:cpu:compile", None),
        (f"{MODEL} mode=record path=Compiled", "torch:cpu:compile", None),
        (f"{MODEL} mode=replay path=compile", "torch:cpu:compile", None),
        (f"{MODEL} {ORIGINAL} path=compile", "torch:cpu:compile", "torch:cpu:eager"),
        (f"{MODEL} {ORIGINAL} framework=torch", "torch:cpu:eager", "torch:cpu:eager"),
        (f"{MODEL} {ORIGINAL} baseline.path=compile", "jax:cpu:jit", "torch:cpu:compile"),
    ],
)
def test_the_runners(arguments, subject, baseline):
    settings = settings_of(arguments)
    assert (settings.subject.label, settings.baseline and settings.baseline.label) == (subject, baseline)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("framework=tf", "framework"),
        ("path=compile", "framework=torch"),
        (f"{MODEL} mode=accuracy framework=jax path=compile", "framework=torch"),
        ("framework=torch path=jit", "framework=jax"),
        ("framework=torch backend=tpu", "Choose backend=cpu or gpu, or framework=jax"),
        ("framework=torch baseline=tf", "baseline=tf"),
        ("framework=torch mode=lowering", "framework=torch"),
        (f"{MODEL} path=compile", "mode=accuracy"),
        (f"{MODEL} framework=torch baseline=jax", "baseline.model="),
    ],
)
def test_refusals_name_the_key(opdiff, arguments, words):
    opdiff(*arguments.split()).refused(words)


@pytest.mark.parametrize(
    ("arguments", "platforms"),
    [
        ("mode=accuracy", ["cpu"]),
        ("baseline.backend=cpu", ["cpu"]),
        ("baseline=jax baseline.backend=cpu", ["cpu", "cpu"]),
        ("baseline=jax", [""]),
        (f"{MODEL} {ORIGINAL}", [""]),
    ],
)
def test_jax_opens_the_gpu_beside_pytorch_only_if_it_may_compute(arguments, platforms):
    workers = requests_of(settings_of(f"framework=torch backend=gpu {arguments}"))
    assert [slot_variables(one.runner, one.runs_jax)["JAX_PLATFORMS"] for one in workers] == platforms


def test_a_gpu_that_jax_cannot_open_leaves_pytorch():
    with pytest.raises(Refusal, match="needs only framework=torch"):
        open_device("gpu")


def test_a_whole_config_from_before_the_key_still_works(opdiff, tmp_path):
    lines = opdiff("--cfg", "job").out.splitlines()
    assert {"framework: jax", "path: jit"} <= set(lines)
    (tmp_path / "old.yaml").write_text("\n".join(one for one in lines if one != "framework: jax"))
    assert "framework: jax" in opdiff("-cd", ".", "-cn", "old", "--show-config").out
