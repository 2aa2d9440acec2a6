"""One command: its jobs on one Ray session, their reports, and the exit code."""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from opdiff.engine.cluster.pool import OpenPool, Pool
from opdiff.engine.cluster.session import check_local_devices, open_session
from opdiff.engine.index.resolve import refuse_typos
from opdiff.engine.kinds.indexing import index_for
from opdiff.engine.kinds.kind import Captured
from opdiff.engine.lowering.model import compile_model
from opdiff.engine.lowering.run import LoweringRun
from opdiff.engine.plan.jobs import Job, group_jobs
from opdiff.engine.plan.workers import requests_of
from opdiff.engine.plan.workload import Workload, kinds_for, open_workload
from opdiff.engine.sweep.folders import check_writable, claimed
from opdiff.engine.sweep.journal import FOLDER_NAME, Journal
from opdiff.engine.sweep.known_entries import accept, check_acceptable, entries_of
from opdiff.engine.sweep.run import JobRun
from opdiff.engine.sweep.stored_report import stored_reviews
from opdiff.engine.worker.process import require
from opdiff.engine.worker.task import Task
from opdiff.engine.worker.watch import progress_in, redirected_output
from opdiff.errors import ExitCode, Refusal, Unfinished
from opdiff.report.console import summarise
from opdiff.report.files import EVIDENCE, LOG_NAME, REPORT_NAMES, REPRO, write_reports
from opdiff.report.review import Review
from opdiff.runners import options
from opdiff.scratch import scratch_folder
from opdiff.settings import Mode, Settings
from opdiff.store.merge import PREVIOUS_NAME
from opdiff.store.reader import DUMP_NAME
from opdiff.terminal import Terminal


def run_command(points: Sequence[Settings], terminal: Terminal, server: Path | None) -> ExitCode:
    """`points` are the settings of each point of a multirun, or just one."""
    with ExitStack() as stack:
        return _Command(group_jobs(points), terminal, server, stack).run()


class _Command:
    def __init__(
        self, jobs: Sequence[Job], terminal: Terminal, server: Path | None, stack: ExitStack
    ) -> None:
        self._jobs, self._terminal, self._server, self._stack = jobs, terminal, server, stack
        self._shared = jobs[0].settings
        self._finished: list[tuple[Job, Review]] = []
        self._journals: list[Journal] = []
        self._codes = [ExitCode.FINISHED]
        self._open_pool: OpenPool | None = None
        self._session = stack.enter_context(ExitStack())
        self._log = stack.enter_context(scratch_folder()) / LOG_NAME
        self._set_aside = options.set_aside()
        self._known = {job.settings.known: entries_of(job.settings) for job in jobs}

    def run(self) -> ExitCode:
        for job in self._jobs:
            refuse_typos(job.settings, job.selections, index_for(job.settings).names)
            _check_destinations(job)
        if self._shared.accept:
            check_acceptable(self._shared.accept)
        folders = [folder for job in self._jobs for folder in (job.shard_dir, job.settings.report_dir)]
        self._stack.enter_context(claimed(folders))
        try:
            with self._session:
                for job in self._jobs:
                    self._attempt(job)
        except (KeyboardInterrupt, OSError):
            self._keep_log()
            raise
        self._report()
        return max(self._codes)

    def _attempt(self, job: Job) -> None:
        """A job that fails does not stop the others."""
        try:
            self._run(job)
        except (Refusal, Unfinished) as problem:
            self._fail(job, problem)

    def _fail(self, job: Job, problem: Refusal | Unfinished) -> None:
        self._terminal.problem(f"job {job.label} failed: {problem.line}" if job.label else problem.line)
        self._codes.append(problem.exit_code)

    def _run(self, job: Job) -> None:
        settings = job.settings
        if settings.mode is Mode.REPORT:
            reviews = stored_reviews(settings.report_dir, self._known[settings.known], not settings.known)
            self._finished += [(job, review) for review in reviews]
            return
        runners = [settings.subject, *([settings.baseline] if settings.baseline else [])]
        check_local_devices(settings.cluster, [runner.backend for runner in runners])
        if settings.cluster.name != "attach":
            _require_extras(settings)
        with ExitStack() as stack:
            self._finished.append((job, self._review(job, stack)))

    def _review(self, job: Job, stack: ExitStack) -> Review:
        settings, known = job.settings, self._known[job.settings.known]
        if settings.mode is Mode.LOWERING and settings.model:
            return compile_model(job, known, self._connect())
        workload, pool = self._workload(job, stack)
        for refusal in workload.empty_selections:
            self._fail(job, refusal)
        if settings.mode is Mode.LOWERING:
            return LoweringRun(job, workload, known, self._terminal).run(self._connect())
        run = JobRun(job, workload, known, self._terminal, pool)
        review = run.run(self._connect())
        self._journals.append(run.journal)
        return review

    def _workload(self, job: Job, stack: ExitStack) -> tuple[Workload, Pool | None]:
        """With the pool of a capture that has judged its cases, which the job goes on with."""
        *_, request = requests_of(job.settings).values()
        tasks = (kind.capture_task(job.settings, request) for kind in reversed(kinds_for(job.settings)))
        if task := next(filter(None, tasks), None):
            return self._captured(job, task, stack)
        stored = stack.enter_context(open_workload(job))
        if not (task := stored.recapture_task(request)):
            return stored, None
        workload, pool = self._captured(job, task, stack)
        return replace(workload, recorded=stored.recorded), pool

    def _captured(self, job: Job, task: Task[Captured], stack: ExitStack) -> tuple[Workload, Pool | None]:
        inbox = stack.enter_context(scratch_folder(job.shard_dir))
        held = stack.enter_context(ExitStack())
        pool = held.enter_context(self._connect()([task.worker], inbox))
        pool.start()
        with self._terminal.activity("capturing the model", partial(progress_in, inbox)):
            (captured,) = pool.run([task])
        if not (is_judged := captured.rows is not None):
            held.close()  # The job's own workers need the device and the memory.
        return stack.enter_context(open_workload(job, captured)), pool if is_judged else None

    def _connect(self) -> OpenPool:
        """Start or join Ray. This waits until a job has passed every check that needs no cluster."""
        if self._open_pool is None:
            if self._set_aside:
                self._terminal.notice(f"set aside for this run: {', '.join(self._set_aside)}")
            if self._shared.cluster.name != "attach":
                options.check_xla_flags()
            elif "XLA_FLAGS" in os.environ:
                self._terminal.notice("XLA_FLAGS is set aside: each node of a cluster has its own")
            if self._shared.cluster.name != "inline":
                self._session.enter_context(_output_to(self._log))
            self._open_pool = self._session.enter_context(open_session(self._shared.cluster, self._server))
        return self._open_pool

    def _keep_log(self) -> None:
        for folder in {job.settings.report_dir for job in self._jobs} if self._open_pool else ():
            with suppress(OSError):  # On a full disk, the log is the least of it.
                shutil.copyfile(self._log, folder / LOG_NAME)

    def _report(self) -> None:
        by_folder = defaultdict(list)
        for job, review in self._finished:
            by_folder[job.settings.report_dir].append(review)
            self._codes.append(ExitCode.FINDINGS if review.fails(job.settings.fail_on) else ExitCode.FINISHED)
        if self._finished or ExitCode.UNFINISHED in self._codes:
            self._keep_log()
        for folder, reviews in by_folder.items():
            write_reports(folder, reviews)
        if self._shared.accept and self._finished:
            read = [one for entries in self._known.values() for one in entries]
            new, earlier = accept(self._shared.accept, [review for _, review in self._finished], read)
            self._terminal.notice(f"wrote {new} new and {earlier} earlier entries to {self._shared.accept}")
        for journal in self._journals if ExitCode.UNFINISHED not in self._codes else ():
            journal.discard()
        for _, review in self._finished:
            summarise(review, self._terminal)
        for folder in by_folder:
            self._terminal.say(f"reports: {folder}")


def _require_extras(settings: Settings) -> None:
    # An original imports PyTorch itself if it needs it.
    for runner in () if settings.baseline_model else (settings.subject, settings.baseline):
        if runner and runner.framework != "jax":
            require(runner.framework)
    if settings.mode is Mode.LOWERING and settings.lowering.tpu:
        require("tpu")
    if settings.mode is Mode.LOWERING and settings.lowering.gpu:
        require("gpu-compiler")


def _check_destinations(job: Job) -> None:
    settings = job.settings
    check_writable(settings.report_dir, REPORT_NAMES, (EVIDENCE, REPRO))
    check_writable(job.shard_dir, (DUMP_NAME, PREVIOUS_NAME) if settings.dump else (), [FOLDER_NAME])
    if settings.mode is Mode.LOWERING:
        check_writable(settings.lowering.dir)


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    logger = logging.getLogger("opdiff")
    with path.open("a", buffering=1) as file, redirected_output(file.fileno()):
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
