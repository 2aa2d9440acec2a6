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
    always_here = bool(death.case_id) and (not assignment.failures or assignment.suspect == culprit)
    if always_here and assignment.failures >= max(retries, 1):
        reason = f"ended its process in each of {assignment.failures + 1} attempts, with no signal caught"
        return _without(assignment, culprit, Outcome(Status.CRASH, reason=reason))
    again = after_loss(assignment, "its worker was killed", max(retries, 1))
    return replace(again, suspect=culprit if always_here else None)


def after_loss(assignment: Assignment, cause: str, retries: int) -> Assignment:
    """The same batch again. A lost node or a lack of memory blames no op."""
    if assignment.failures >= retries:
        first = assignment.batch.cases[0].id
        raise Unfinished(
            f"the batch that starts with {first} failed {retries + 1} times, last because {cause}"
        )
    return replace(assignment, failures=assignment.failures + 1, suspect=None)


def _without(assignment: Assignment, culprit: tuple[str, str], outcome: Outcome) -> Assignment:
    batch = assignment.batch
    return Assignment(replace(batch, casualties={**batch.casualties, culprit: outcome}), assignment.stored)
