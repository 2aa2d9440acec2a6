"""The next attempt at a task that did not end."""

from dataclasses import replace

from opdiff.engine.worker.task import Attempt
from opdiff.engine.worker.watch import Death
from opdiff.errors import Unfinished
from opdiff.judge import Status
from opdiff.store import Outcome


def after_death(attempt: Attempt, death: Death, retries: int) -> Attempt:
    """The next attempt, which skips the fatal call if the evidence names one."""
    call = (death.case_id, death.stage)
    if call in attempt.failed_calls:  # Skipping it did not help, and would not the next time.
        return after_loss(attempt, f"{death.case_id} {death.reason or 'ended its process'} again", retries)
    if death.case_id and death.status:
        limit = f" (timeout={attempt.task.timeout:g} s)" if death.status is Status.TIMEOUT else ""
        return _without(attempt, call, Outcome(death.status, reason=death.reason + limit))
    # A kernel that calls exit() looks like a kill from outside, but only it does so at one case every time.
    deaths = attempt.suspect_deaths + 1 if death.case_id and attempt.suspect == call else 1
    if deaths >= max(retries, 2):
        reason = f"ended its process in {deaths} attempts in a row, with no signal caught"
        return _without(attempt, call, Outcome(Status.CRASH, reason=reason))
    return replace(
        after_loss(attempt, "its worker was killed", max(retries, 2)), suspect=call, suspect_deaths=deaths
    )


def after_loss(attempt: Attempt, cause: str, retries: int) -> Attempt:
    """The next attempt, unchanged. A lost node or a lack of memory blames no op."""
    if attempt.losses >= retries:
        first = attempt.task.cases[0].id
        raise Unfinished(
            f"the batch that starts with {first} failed {retries + 1} times, last because {cause}"
        )
    return Attempt(attempt.task, attempt.failed_calls, is_retry=True, losses=attempt.losses + 1)


def _without(attempt: Attempt, call: tuple[str, str], outcome: Outcome) -> Attempt:
    return Attempt(attempt.task, {**attempt.failed_calls, call: outcome}, attempt.is_retry)
