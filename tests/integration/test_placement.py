"""The rules of placement and retry, without a cluster."""

import pytest

from opdiff.cases.case import Case
from opdiff.engine.cluster.nodes import capacity
from opdiff.engine.cluster.retry import after_death, after_loss
from opdiff.engine.kinds.task import JudgeTask
from opdiff.engine.worker.task import Attempt
from opdiff.engine.worker.watch import Death
from opdiff.errors import Refusal, Unfinished
from opdiff.judge.verdict import Status
from opdiff.settings import Backend

CASE = Case("neg", "default", "float32", "7", "normal")


def node(topology="2x2", alive=True, **resources):
    labels = {"ray.io/tpu-topology": topology}
    return {"Alive": alive, "Resources": resources, "Labels": labels, "NodeManagerHostname": "host"}


def test_chips_are_counted_node_by_node():
    nodes = [node(TPU=4), node(TPU=1), node(TPU=1), node(TPU=4, alive=False), node(GPU=8)]
    assert [capacity(nodes, Backend("tpu", "TPU", "tpu", chips)) for chips in (1, 2, 4, 8)] == [6, 2, 1, 0]


def test_a_multi_host_slice_is_refused_unless_another_type_is_chosen():
    nodes = [node("4x4", TPU=4), node("2x4", **{"TPU": 8, "accelerator_type:TPU-V6E": 1})]
    with pytest.raises(Refusal, match="multi-host"):
        capacity(nodes, Backend("tpu", "TPU", "tpu"))
    assert capacity(nodes, Backend("tpu", "TPU", "tpu", accelerator_type="TPU-V6E")) == 8


def killed_at(case_id):
    return Death(case_id, "subject", None, "", "")


def test_a_process_that_always_vanishes_at_one_case_is_a_crash():
    attempt = Attempt(JudgeTask(None, 1, (CASE,), None, None, None))
    for _ in range(2):
        attempt = after_death(attempt, killed_at(CASE.id), retries=3)
        assert not attempt.failed_calls
    failed_calls = after_death(attempt, killed_at(CASE.id), retries=3).failed_calls
    assert failed_calls[CASE.id, "subject"].status is Status.CRASH


@pytest.mark.parametrize(
    "fail",
    [
        lambda attempt, number: after_death(attempt, killed_at(f"case {number}"), 3),
        lambda attempt, number: after_loss(attempt, "of a lack of memory", 3),
    ],
)
def test_kills_and_losses_blame_no_op_and_end_the_run_at_last(fail):
    attempt = Attempt(JudgeTask(None, 1, (CASE,), None, None, None))
    for number in range(3):
        attempt = fail(attempt, number)
        assert not attempt.failed_calls
    with pytest.raises(Unfinished, match="failed 4 times"):
        fail(attempt, 3)


def test_a_call_that_kills_its_worker_although_it_is_skipped_ends_the_run_at_last():
    attempt = Attempt(JudgeTask(None, 1, (CASE,), None, None, None))
    death = Death(CASE.id, "subject", Status.CRASH, "killed its process", "")
    with pytest.raises(Unfinished, match="killed its process again"):
        for _ in range(5):
            attempt = after_death(attempt, death, retries=3)
