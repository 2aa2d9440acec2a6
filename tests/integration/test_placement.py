"""The rules of placement and retry, without a cluster."""

import pytest

from opdiff.cases.case import Case
from opdiff.cluster.crew import Assignment
from opdiff.cluster.nodes import capacity
from opdiff.cluster.retry import after_death, after_loss
from opdiff.errors import Refusal, Unfinished
from opdiff.judge.verdict import Status
from opdiff.settings import Backend
from opdiff.work.order import Batch
from opdiff.work.watch import Death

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
    assignment = Assignment(Batch(None, (CASE,)))
    for _ in range(2):
        assignment = after_death(assignment, killed_at(CASE.id), retries=3)
        assert not assignment.batch.casualties
    casualties = after_death(assignment, killed_at(CASE.id), retries=3).batch.casualties
    assert casualties[CASE.id, "subject"].status is Status.CRASH


@pytest.mark.parametrize(
    "fail",
    [
        lambda assignment, attempt: after_death(assignment, killed_at(f"case {attempt}"), 3),
        lambda assignment, attempt: after_loss(assignment, "of a lack of memory", 3),
    ],
)
def test_kills_and_losses_blame_no_op_and_end_the_run_at_last(fail):
    assignment = Assignment(Batch(None, (CASE,)))
    for attempt in range(3):
        assignment = fail(assignment, attempt)
        assert not assignment.batch.casualties
    with pytest.raises(Unfinished, match="failed 4 times"):
        fail(assignment, 3)
