"""Whether the kernel of a model's equation is right on the inputs that it got."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.kernel.large import Tile, judge_in_tiles, tiles_from_answer, tiles_from_operands
from opdiff.graph.primitives import residuals, truths
from opdiff.graph.primitives.sums import scale_and_terms, sum_of, window_terms
from opdiff.graph.primitives.tiles import Box, is_large
from opdiff.judge import Diagnosis, Question, Rule, Status, Truth, Verdict
from opdiff.judge.apart import all_identical, norm_apart
from opdiff.judge.charted import charted
from opdiff.judge.expectation import Expectation

_MARGIN = 4
Results = Sequence[Sequence[Array]]


@dataclass(frozen=True)
class Kernel:
    facts: Facts
    references: Sequence[Array]
    """Of a rerun in float64, for a primitive that has no other truth."""

    def judge(self, inputs: Sequence[Array], results: Results, question: Question) -> Verdict:
        operands, facts = [one[0, ...] for one in inputs], self.facts
        if facts.params.get("keepdims"):
            axes = tuple(1 + axis for axis in facts.params["axes"])
            results = [[one.squeeze(axes) for one in side] for side in results]
        by_residual = (
            None if self.references else residuals.expectation_of(facts.primitive, facts.params, operands)
        )
        if not (self.references or by_residual or truths.has_unique_result(facts.primitive)):
            return _by_bits_alone(results)
        alike = len({tuple((one.shape, one.dtype) for one in side) for side in results}) == 1
        if by_residual:
            verdict = charted(by_residual, inputs, results, question)
        elif not (alike and is_large(operands, results[0])):
            verdict = charted(self._expectation(operands), inputs, results, question)
        elif self._is_faithful_move(operands, results):
            verdict = Verdict(Status.EXACT, figures={"all_close": True, "subject_ulp": 0.0})
        else:
            verdict = judge_in_tiles(self._tiles(operands, results), operands, results, question)
        if verdict.faults and self._is_as_near_as_its_body(results):
            verdict = replace(
                verdict, status=Status.CLOSE, faults=(), figures={**verdict.figures, "all_close": True}
            )
        faults = tuple(replace(fault, diagnosis=Diagnosis.KERNEL) for fault in verdict.faults)
        is_rerun = self.references and not sum_of(facts.primitive, facts.params, operands, self.references[0])
        note = verdict.note or ("judged by a rerun in float64" if is_rerun else "")
        return replace(verdict, faults=faults, note=note)

    def _is_as_near_as_its_body(self, results: Results) -> bool:
        """A kernel may lose what its body loses op by op. The lines of the body answer for that."""
        return bool(self.facts.body_errors) and all(
            norm_apart(output, reference) <= _MARGIN * error
            for side in results
            for output, reference, error in zip(side, self.references, self.facts.body_errors, strict=True)
        )

    def _expectation(self, operands: Sequence[Array]) -> Expectation:
        facts, dtype = self.facts, DTYPES[self.facts.outputs[0]]
        if self.references:
            return self._fixed([truth_of(()) for _, truth_of in self._reruns(operands)])
        known = truths.expectation_of(facts.primitive, facts.params, operands, dtype)
        return known or Expectation(dtype, Rule.ELEMENTWISE, None)

    def _fixed(self, answers: list[Truth]) -> Expectation:
        return Expectation(DTYPES[self.facts.outputs[0]], Rule.EXACT, lambda *_: answers)

    def _reruns(self, operands: Sequence[Array]) -> Iterator[tuple[Array, Callable[[Box], Truth]]]:
        """Each output in float64, with the truth of any part of it."""
        facts = self.facts
        for draws, name in zip(self.references, facts.outputs, strict=True):
            reference = draws[0, ...]
            function = sum_of(facts.primitive, facts.params, operands, reference)
            # In float32 the bound of a rerun is tight enough, and the sizes of the terms would cost more.
            if function and DTYPES[name].real.bits < 32:
                yield reference, partial(_part_of_sum, reference, *scale_and_terms(function, operands), name)
            else:
                terms = window_terms(facts.primitive, facts.params, operands)
                # A scatter that applies a function computes, unlike the catalogue's.
                primitive = (
                    "" if facts.primitive == "scatter" and "update_jaxpr" in facts.params else facts.primitive
                )
                yield reference, truths.rerun_truth(primitive, reference, DTYPES[name], terms)

    def _moved(self, operands: Sequence[Array]) -> list[Array]:
        """The right results of a move. There are none for one of random keys, which is rerun."""
        if self.references or self.facts.primitive not in truths.MOVES:
            return []
        return truths.moved(self.facts.primitive, self.facts.params, operands)

    def _is_faithful_move(self, operands: Sequence[Array], results: Results) -> bool:
        moved = [one[None] for one in self._moved(operands)]
        return bool(moved) and all(all_identical(moved, side) for side in results)

    def _tiles(self, operands: Sequence[Array], results: Results) -> list[Iterator[Tile]]:
        def held_to(answer: Array, truth_of: Callable[[Box], Truth]) -> Iterator[Tile]:
            return tiles_from_answer(answer, lambda box: self._fixed([truth_of(box)]), operands)

        if self.references:
            return [held_to(*rerun) for rerun in self._reruns(operands)]
        if moved := self._moved(operands):
            return [held_to(one, partial(_part_of, one)) for one in moved]
        if (expectation := self._expectation(operands)).truth is None:
            return [tiles_from_answer(one[0, ...], lambda _: expectation, operands) for one in results[0]]
        axes = truths.axes_of(self.facts.primitive, self.facts.params, operands)
        return [tiles_from_operands(expectation, results[0][0].shape[1:], operands, axes)]


def _part_of(answer: Array, box: Box) -> Truth:
    return Truth(np.asarray(answer[box]))


def _part_of_sum(reference: Array, scale: Array, terms: Array, dtype: str, box: Box) -> Truth:
    return Truth(reference[box], scale[box], terms[box], rule=Rule.SUM, dtype=dtype)


def _by_bits_alone(results: Results) -> Verdict:
    if results[1:] and all_identical(*results):
        return Verdict(Status.EXACT, figures={"all_close": True})
    return Verdict.not_checked("its result is not unique, and opdiff has no rule for it")
