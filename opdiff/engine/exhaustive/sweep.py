"""One range of an exhaustive float32 sweep, in constant memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from opdiff.cases import Array
from opdiff.cases.memory import aligned_empty, bits_of
from opdiff.cases.points import special_values
from opdiff.cases.ranges import BINADE_PATTERNS, DEVICE_BLOCK, HOST_BLOCK, Range
from opdiff.engine.exhaustive.constant_screen import ConstantScreen, constant_truth
from opdiff.engine.exhaustive.device_screen import DeviceScreen
from opdiff.engine.exhaustive.screen import FLOAT32, MARGIN, safe_ulp, screen
from opdiff.engine.kinds.outcomes import decide
from opdiff.judge import Question, Status, Truth, Verdict
from opdiff.judge.case import judge
from opdiff.judge.combine import combine
from opdiff.judge.profile import ErrorProfile
from opdiff.ops.record import Op
from opdiff.store import Outcome

Run = Callable[[Sequence[Array]], Outcome]
NOTHING_DEFINED = "the op has no defined result on any of these inputs"
_OFFSETS = np.arange(HOST_BLOCK, dtype=np.uint32)


class RangeSweep:
    """`runs` calls the subject, and then the baseline if there is one."""

    def __init__(self, op: Op, case: Range, runs: Sequence[Run], question: Question) -> None:
        self._op, self._case, self._runs, self._question = op, case, list(runs), question
        self._expectation = op.expectation(case.whole)
        self.profiles = [ErrorProfile() for _ in runs]
        self._bits = aligned_empty((case.block,), _OFFSETS.dtype)
        self._verdicts: list[Verdict] = []
        self._doubtful: list[list[Array]] = []
        self._exact, self._is_defined = True, False
        self._has_nan = [False] * len(runs)
        typical = self._truth(np.ones(1, np.float32))
        self._safe = safe_ulp(typical.rule or self._expectation.rule, question)
        self._bounds = typical.bounds
        is_real = np.asarray(typical.value).dtype == np.float64
        self._keeps_float32 = is_real and typical.dtype in (None, "float32")

    def verdict(self) -> Verdict:
        with np.errstate(all="ignore"):
            # One small call first: a kernel that is missing or raises is judged as in any other case.
            inputs = (np.ones((1, 1), np.float32),)
            subject, *others = outcomes = [run(inputs) for run in self._runs]
            baseline = others[0] if others else None
            trial = decide(inputs, subject, baseline, None)
            if trial.status is not Status.RECORDED:
                return trial
            if outcomes[-1].status is Status.UNSUPPORTED:
                del self._runs[1:], self.profiles[1:], self._has_nan[1:]
            self._sweep(self._device_screen(subject))
        if not (self._is_defined or any(one.faults for one in self._verdicts)):
            return Verdict.not_checked(NOTHING_DEFINED)
        clean = Verdict(Status.EXACT if self._exact else Status.CLOSE, note=trial.note)
        figures = {"all_close": True, "torch_missing": trial.figures.get("torch_missing", False)}
        for side, has_nan in zip(("jax", "torch"), self._has_nan, strict=False):
            figures[f"{side}_has_nan"] = has_nan
        for side, profile in zip(("subject", "baseline"), self.profiles, strict=False):
            if profile.binades:
                figures[f"{side}_ulp"] = max(profile.binades.values())[0]
        return combine([replace(clean, figures=figures), *self._verdicts])

    def _device_screen(self, trial: Outcome) -> DeviceScreen | None:
        usable = self._keeps_float32 and trial.outputs[0].dtype == np.float32 and "float64" in self._op.dtypes
        if self._case.block != DEVICE_BLOCK or len(self._runs) > 1 or not usable or self._op.stages_itself:
            return None
        return _device_screen(self._op, self._case, self._safe, self._bounds)

    def _sweep(self, device: DeviceScreen | None) -> None:
        for binade, starts in groupby(self._case.block_starts(), lambda start: start // BINADE_PATTERNS):
            truth = constant_truth(self._truth, binade) if self._op.monotonic else None
            constant = None if truth is None else ConstantScreen(truth, self._safe)
            for start in starts:
                if device is None or not self._screen_on_device(device, start):
                    self._screen_on_host(start, constant)
            self._judge_doubtful()

    def _truth(self, x: Array) -> Truth:
        assert self._expectation.truth is not None
        with np.errstate(all="ignore"):
            answer = self._expectation.truth(x.astype(np.float64))
        return answer if isinstance(answer, Truth) else Truth(answer)

    def _screen_on_host(self, start: int, constant: ConstantScreen | None) -> None:
        x = self._patterns(start)
        whole = [_only_output(run((x[None],))) for run in self._runs]
        for at in range(0, len(x), HOST_BLOCK):
            inputs, *results = (array[at : at + HOST_BLOCK] for array in (x, *whole))
            if constant and constant.passes(results, start + at, self.profiles):
                self._note(constant.truth, [result[:1] for result in results])
                continue
            truth = self._truth(inputs)
            places = screen(results, truth, self._safe, start + at, self.profiles)
            self._note(truth, results)
            self._doubt([array[places] for array in (inputs, *results)])
        if len(whole) == 1:
            self._exact = not self.profiles[0].beyond[1]

    def _patterns(self, start: int) -> Array:
        """The block's inputs. They overwrite those of the last block, which are still in the cache."""
        for at in range(0, self._case.block, HOST_BLOCK):
            np.add(_OFFSETS, np.uint32(start + at), out=self._bits[at : at + HOST_BLOCK])
        return self._bits.view(np.float32)

    def _note(self, truth: Truth, results: Sequence[Array]) -> None:
        """What the row says of a block besides its errors."""
        only_torch = all(self._question.in_torch[: len(results)])
        undefined = truth.undefined | truth.disputed if only_torch else truth.undefined
        self._is_defined = self._is_defined or not np.all(undefined)
        for side, result in enumerate(results):
            self._has_nan[side] = self._has_nan[side] or bool(np.isnan(result).any())
        if len(results) == 2 and self._exact:
            apart = bits_of(results[0]) != bits_of(results[1])
            self._exact = not (apart & ~(np.isnan(results[0]) & np.isnan(results[1]))).any()

    def _screen_on_device(self, device: DeviceScreen, start: int) -> bool:
        """False if the device's reference is not the truth on this block's sample."""
        screened = device(start, self._edge_places(start))
        truth = self._truth((screened.sample + start).astype(np.uint32).view(np.float32))
        if np.any(truth.undefined) or not _agree(screened.sample_reference, np.asarray(truth.value)):
            return False
        profile, self._is_defined = self.profiles[0], True
        profile.beyond += screened.beyond
        if screened.beyond[0]:
            profile.note_worst(screened.worst_ulp, start + screened.worst)
        self._exact = not profile.beyond[1]
        self._has_nan[0] |= bool(
            np.isnan(screened.sample_reference).any() or np.isnan(screened.results).any()
        )
        inputs = (screened.doubtful + start).astype(np.uint32).view(np.float32)
        for at in range(0, len(inputs), HOST_BLOCK):
            self._doubt([inputs[at : at + HOST_BLOCK], screened.results[at : at + HOST_BLOCK]])
        return True

    def _edge_places(self, start: int) -> Array:
        """Where this block has edges and special values. The host always judges those."""
        values = FLOAT32.narrow(np.array([*self._expectation.edges, *special_values(FLOAT32)]))
        places = values.view(np.uint32).astype(np.int64) - start
        # Always as many, so that the device compiles once.
        return np.resize([0, *places[(places >= 0) & (places < self._case.block)]], len(values) + 1)

    def _doubt(self, columns: list[Array]) -> None:
        """Keep these inputs and results for the judge."""
        if len(columns[0]):
            self._doubtful.append(columns)
        if sum(len(one[0]) for one in self._doubtful) >= HOST_BLOCK:
            self._judge_doubtful()

    def _judge_doubtful(self) -> None:
        if not self._doubtful:
            return
        x, *results = (np.concatenate(column)[None] for column in zip(*self._doubtful, strict=True))
        self._doubtful.clear()
        outputs = [[result] for result in results]
        verdict = judge(self._expectation, [x], outputs, self._question, keep_errors=True)
        for profile, errors in zip(self.profiles, verdict.errors, strict=False):
            profile.add(errors, x[0].view(np.uint32))
        # Distances between the sides would describe the doubtful elements alone.
        kept = Verdict(verdict.status, verdict.faults, {"all_close": not verdict.faults})
        self._verdicts = [combine([*self._verdicts, kept])]


_screens: dict[tuple[str, ...], DeviceScreen] = {}


def _device_screen(op: Op, case: Range, safe: float, bounds: tuple[float, float] | None) -> DeviceScreen:
    """The last one is kept, since an op's ranges follow each other."""
    assert op.jax is not None
    key = (*case.whole.program, str(safe))
    if key not in _screens:
        _screens.clear()
        _screens[key] = DeviceScreen(op.bind(op.jax, case.whole), case.block, safe, bounds)
    return _screens[key]


def _only_output(outcome: Outcome) -> Array:
    if outcome.status is not Status.RECORDED:
        raise RuntimeError(outcome.reason)
    return np.asarray(outcome.outputs[0][0])


def _agree(reference: Array, truth: Array) -> bool:
    near = np.abs(reference - truth) <= MARGIN / 4 * FLOAT32.spacing(truth)
    overflow = np.minimum(np.abs(reference), np.abs(truth)) >= 2.0**128
    same_sign = np.signbit(reference) == np.signbit(truth)
    return bool((((near | overflow) & same_sign) | (np.isnan(reference) & np.isnan(truth))).all())
