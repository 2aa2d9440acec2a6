"""What GPUs and TPUs do differently, imitated on the CPU: the documented is no finding, and more is."""

import itertools
import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

from opdiff.errors import DeviceBusy, Refusal
from opdiff.runners import jax_device
from opdiff.runners.base import failure
from opdiff.runners.device_errors import raise_if_out_of_memory
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.missing_kernels import jax_lacks_kernel
from opdiff.runners.torch_runner import TorchRunner
from tests.imitation import imitated

DOCUMENTED = {
    "gpu": {"div": 2, "sqrt": 2, "reciprocal": 1},
    "tpu": {"div": 3.5, "sqrt": 3, "reciprocal": 1.5},
}
APPROXIMATED = ("mode=accuracy", "ops=[div,sqrt,reciprocal]", "variants=default", "inputs=[normal,uniform]")
CLEAN = "model=opdiff.examples.transformer:clean"


def known(run):
    return {(one["op_name"], one["cause"]) for one in run.findings if one["known"] == "True"}


@pytest.mark.parametrize("chip", DOCUMENTED)
def test_approximate_division_and_roots_are_known_up_to_their_bounds(opdiff, chip):
    with imitated(chip, **DOCUMENTED[chip]) as on_chip:
        run = opdiff(*APPROXIMATED, *on_chip, "dtypes=[f32,bf16,f16]", "fail_on=diff")
    assert run.code == 0 and {("div", "accuracy"), ("sqrt", "accuracy")} <= known(run)
    with imitated(chip, **{name: ulp + 1 for name, ulp in DOCUMENTED[chip].items()}) as on_chip:
        run = opdiff(*APPROXIMATED, *on_chip, "dtypes=f32")
    assert run.verdicts == {(name, "accuracy", "subject") for name in DOCUMENTED[chip]}


def test_a_cpu_has_no_such_excuse(opdiff):
    with imitated("cpu", sqrt=2) as on_chip:
        assert opdiff(*APPROXIMATED, *on_chip, "dtypes=f32").verdicts == {("sqrt", "accuracy", "subject")}


@pytest.mark.parametrize("chip", DOCUMENTED)
def test_the_bounds_hold_in_a_model(opdiff, chip):
    with imitated(chip, **DOCUMENTED[chip]) as on_chip:
        run = opdiff("mode=accuracy", CLEAN, *on_chip, "fail_on=diff")
    assert run.code == 0 and ("div", "accuracy") in known(run)


def test_a_model_s_division_past_the_bound_is_found(opdiff):
    with imitated("gpu", div=4) as on_chip:
        assert opdiff("mode=accuracy", CLEAN, *on_chip).verdicts == {("div", "accuracy", "subject")}


IN_FLOAT64 = ("ops=[add,sub,mul,div,exp,log,sqrt,floor,eq,max,reduce_sum,dot,sort,cholesky]", "dtypes=f64")


def test_a_tpu_s_float64_is_known(opdiff):
    on_cpu = opdiff(*IN_FLOAT64).verdicts
    with imitated("tpu", pair_bits=49) as on_chip:
        run = opdiff(*IN_FLOAT64, *on_chip, "dump=false")
        assert run.verdicts <= on_cpu
        assert {"add", "exp", "sort", "dot"} <= {
            row["op_name"] for row in run.rows if row["status"] == "known"
        }
        replay = opdiff("mode=replay", *on_chip)
    assert {blame for *_, blame in replay.verdicts} <= {"baseline"} and ("*", "accuracy") in known(replay)


@pytest.mark.parametrize(("chip", "bits"), [("tpu", 40), ("gpu", 49)])
def test_fewer_bits_or_another_chip_are_a_finding(opdiff, chip, bits):
    with imitated(chip, pair_bits=bits) as on_chip:
        run = opdiff("mode=accuracy", "ops=[mul,exp,reduce_sum]", "dtypes=f64", "inputs=normal", *on_chip)
    assert {("mul", "accuracy", "subject"), ("exp", "accuracy", "subject")} <= run.verdicts


def test_a_scatter_whose_order_varies_where_positions_repeat_is_unstable(opdiff, monkeypatch):
    call, calls = JaxRunner._call, itertools.count()

    def in_any_order(runner, program, operands):
        x, positions, updates = operands
        order = np.random.default_rng(next(calls)).permutation(len(positions))
        return call(runner, program, [x, positions[order], updates[order]])

    choice = ("mode=accuracy", "ops=scatter_add", "variants=rows", "dtypes=f32")
    assert not opdiff(*choice).verdicts
    monkeypatch.setattr(JaxRunner, "_call", in_any_order)
    assert ("scatter_add", "unstable") in {(one["op_name"], one["cause"]) for one in opdiff(*choice).findings}


def test_a_twin_that_does_not_raise_on_a_zero_divisor_is_no_finding(opdiff, monkeypatch):
    outputs = TorchRunner._outputs

    def as_on_a_gpu(runner, program, inputs):
        left, right = inputs
        (result,) = outputs(runner, program, [left, right + (right == 0)])
        result[right == 0] = 77
        return (result,)

    monkeypatch.setattr(TorchRunner, "_outputs", as_on_a_gpu)
    run = opdiff("ops=[div,rem]", "dtypes=int32", "inputs=zero_divisor", "fail_on=diff")
    assert run.code == 0 and all(row["error_msg"] == "" for row in run.rows)


def test_a_twin_without_operands_computes_on_the_runner_s_device():
    runner = TorchRunner(SimpleNamespace(backend=SimpleNamespace(platform="cpu"), path="eager"))
    runner._device, seen = torch.device("meta"), []

    def twin():
        seen.append(torch.arange(3).device.type)
        return torch.zeros(1, device="cpu")

    runner.function = lambda _: twin
    runner._outputs(SimpleNamespace(derivative=None, rows_per_call=0), [])
    assert seen == ["meta"]


@pytest.mark.parametrize(
    "message",
    [
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.",
        "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 16.00G.",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 4.00GiB (4294967296B) on device ordinal 0",
    ],
)
def test_a_full_device_ends_the_run_and_blames_no_op(opdiff, monkeypatch, message):
    def full(*_):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(JaxRunner, "_outputs", full)
    run = opdiff("mode=accuracy", "ops=neg", "dtypes=f32")
    assert run.code == 3 and message in run.err and "Traceback" not in run.err
    assert not (run.folder / "output/reports/findings.csv").exists()


def test_a_kernel_that_wants_too_much_shared_memory_is_at_fault():
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded")
    raise_if_out_of_memory(error)
    assert failure(error, jax_lacks_kernel(error)).status == "error"


def test_without_workers_a_poisoned_device_stops_the_run(opdiff, monkeypatch):
    def poisoned(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: a message that no list has")

    for method in ("_outputs", "_touch_device"):
        monkeypatch.setattr(JaxRunner, method, poisoned)
    run = opdiff("mode=accuracy", "ops=neg", "dtypes=f32")
    assert run.code == 3 and "left its device unusable" in run.err


@pytest.mark.parametrize(
    "message",
    [
        "UNIMPLEMENTED: \nWhile rewriting computation\nf64 is not supported by this pass",
        "INTERNAL: during context [hlo verifier]:\n\nUNIMPLEMENTED: f64 is not supported by this pass",
    ],
)
def test_a_refusal_keeps_its_reason_from_a_later_line(message):
    error = jax.errors.JaxRuntimeError(message)
    outcome = failure(error, jax_lacks_kernel(error))
    assert outcome.status == "unsupported" and "f64 is not supported by this pass" in outcome.reason


def devices_without_a_gpu(logged=None, raised="Unknown backend cuda"):
    cpus = jax.devices("cpu")

    def devices(platform=None):
        if platform:
            raise RuntimeError(raised)
        if logged:
            logging.getLogger("jax._src.xla_bridge").error("plugin", exc_info=RuntimeError(logged))
        return cpus

    return devices


@pytest.mark.parametrize(
    ("plugins", "trouble", "words"),
    [
        ([], {}, r"no GPU plugin.*\[gpu\]"),
        (["cuda"], {"logged": "Unable to load cuDNN"}, "plugin did not load.*Unable to load cuDNN"),
        (["cuda"], {"raised": "Backend 'cuda' failed to initialize: old driver"}, "old driver"),
        (["cuda"], {}, "sees no card"),
    ],
)
def test_a_gpu_that_does_not_open_says_why(monkeypatch, plugins, trouble, words):
    monkeypatch.setattr(jax, "devices", devices_without_a_gpu(**trouble))
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: plugins)
    with pytest.raises(Refusal, match=words) as refusal:
        jax_device.open_device("gpu")
    assert not isinstance(refusal.value, DeviceBusy)
