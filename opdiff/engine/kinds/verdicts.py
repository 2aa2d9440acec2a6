"""Verdicts on disk. Every kernel runs each time, but the same bits need not be judged again."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opdiff.cache import entry_path, recall, remember
from opdiff.cases import Array, dtype_of
from opdiff.engine.kinds.outcomes import Judge
from opdiff.judge import Verdict


def cached(judge: Judge, folder: Path, key: str) -> Judge:
    """`folder` and `key` must stand for all that `judge` depends on, apart from its arrays."""

    def judge_once(inputs: Sequence[Array], results: Sequence[Sequence[Array]]) -> Verdict:
        path = entry_path(folder, repr((key, [list(map(_digest, one)) for one in (inputs, *results)])))
        if not (verdict := recall(path)):
            remember(path, verdict := judge(inputs, results))
        return verdict

    return judge_once


def _digest(array: Array) -> tuple[str, tuple[int, ...], str]:
    bits = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return dtype_of(array).name, array.shape, hashlib.sha256(bits.data).hexdigest()
