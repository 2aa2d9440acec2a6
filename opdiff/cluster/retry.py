"""What to make of a batch that did not end."""

from dataclasses import replace

from opdiff.cluster.crew import Assignment
from opdiff.errors import Unfinished
from opdiff.judge.verdict import Status
from opdiff.store.record import Outcome
from opdiff.work.watch import Death


def after_death(assignment: Assignment, death: Death, retries: int) -> Assignment:
    """The batch again, without the call that killed its worker if the evidence names one."""
    culprit = (death.case_id, death.side)
    if death.case_id and death.status:
        limit = f" (timeout={assignment.batch.post.timeout:g} s)" if death.status is Status.TIMEOUT else ""
        return _without(assignment, culprit, Outcome(death.status, reason=death.reason + limit))
    # A kernel that calls exit() looks like a kill from outside, but only it does so at one case every time.
    strikes = assignment.strikes + 1 if death.case_id and assignment.suspect == culprit else 1
    if strikes >= max(retries, 2):
        reason = f"ended its process in {strikes} attempts in a row, with no signal caught"
        return _without(assignment, culprit, Outcome(Status.CRASH, reason=reason))
    again = after_loss(assignment, "its worker was killed", max(retries, 2))
    return replace(again, suspect=culprit, strikes=strikes)


def after_loss(assignment: Assignment, cause: str, retries: int) -> Assignment:
    """The same batch again. A lost node or a lack of memory blames no op."""
    if assignment.failures >= retries:
        first = assignment.batch.cases[0].id
        raise Unfinished(
            f"the batch that starts with {first} failed {retries + 1} times, last because {cause}"
        )
    return Assignment(replace(assignment.batch, is_retry=True), assignment.stored, assignment.failures + 1)


def _without(assignment: Assignment, culprit: tuple[str, str], outcome: Outcome) -> Assignment:
    batch = assignment.batch
    return Assignment(replace(batch, casualties={**batch.casualties, culprit: outcome}), assignment.stored)
