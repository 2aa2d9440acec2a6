"""These tests need a real chip. Each starts opdiff as a process, so this one never opens it."""

import os

import pytest

from opdiff.engine.cluster.session import has_local_device
from tests.runs import Command

CHIP = os.environ.get("OPDIFF_TEST_CHIP", "gpu").lower()
"""`gpu` or `tpu`. With `cpu`, the tests rehearse on this machine's CPU."""


@pytest.fixture(autouse=True)
def chip():
    if CHIP not in ("gpu", "tpu", "cpu"):
        pytest.exit(f"OPDIFF_TEST_CHIP is gpu, tpu or cpu, not {CHIP}.")
    if not has_local_device(CHIP.upper()):
        pytest.skip(f"NOT RUN: this machine has no {CHIP.upper()}")
    return CHIP


@pytest.fixture
def on(tmp_path):
    def run(backend, *arguments, **environment):
        # The other tests hold JAX to the CPU, and these must not inherit that.
        environment = {"JAX_PLATFORMS": "", **environment}
        command = Command(
            tmp_path, f"backend={backend}", "investigate=0", *arguments, environment=environment
        )
        return command.finish(seconds=3600)

    return run
