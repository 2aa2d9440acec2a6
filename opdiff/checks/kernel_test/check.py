"""One function against its reference, on every trial in each dtype."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np

from opdiff.cases.dtypes import DType, dtype_of
from opdiff.checks.kernel_test import words
from opdiff.checks.kernel_test.arguments import Arguments, named_dtypes, pytorch
from opdiff.checks.kernel_test.frameworks import kernel_of, reference_of
from opdiff.checks.kernel_test.inputs import Source, Trial, trials, trials_of_terms
from opdiff.checks.kernel_test.kernel import Kernel
from opdiff.checks.kernel_test.outcomes import ByAutodiff, ByDifferences, Gradients, Results, Sides
from opdiff.checks.kernel_test.reference import Reference


def first_failure(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    dtypes: Any,
    grad: bool,
    seed: int,
) -> str | None:
    """The message of the first check that fails."""
    for name, function in (("fn", fn), ("reference", reference)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed cannot be {seed!r}. It takes a whole number of at least 0.")
    arguments = Arguments(args, torch.shared_weights(fn, reference) if (torch := pytorch()) else {})
    if grad and not arguments.differentiated:
        raise ValueError("grad=True needs a float tensor that requires a gradient, and none does.")
    if grad and torch and (unshared := torch.unshared_weights(fn, reference)):
        raise ValueError(
            f"grad=True cannot check the gradient of fn.{unshared[0]}, since the reference is no module with "
            "that parameter. Pass the weights as arguments with torch.func.functional_call, or freeze them "
            "with requires_grad_(False)."
        )
    casts: Sequence[DType | None] = [None] if dtypes is None else named_dtypes(dtypes)
    wide = reference_of(reference, arguments)
    for cast in casts:
        with np.errstate(all="ignore"):
            kernel = kernel_of(fn, arguments, cast)
            wide.refuse_unless_wide(kernel.framework)
            failure = _failure(kernel, wide.beside(kernel.dtypes), arguments, grad, seed)
        if failure:
            label = " and ".join(dict.fromkeys(dtype.name for dtype in kernel.dtypes))
            keywords = f"seed={seed}" + (f", dtypes={kernel.dtype_text.format(cast.name)}" if cast else "")
            return f"in {label}, {failure}\n  To repeat it, pass the same arguments with {keywords}."
    return None


def _failure(kernel: Kernel, reference: Reference, arguments: Arguments, grad: bool, seed: int) -> str | None:
    # Apart, so that a seed gives the same results with and without the gradient.
    for_inputs, for_results, for_gradients = np.random.default_rng(seed).spawn(3)
    sources = [Source(*pair, for_inputs) for pair in zip(arguments.examples, kernel.dtypes, strict=True)]
    example = kernel.result([source.example for source in sources])
    if mismatch := _other_structure(example, reference.example):
        return mismatch
    sides = Sides(kernel, reference, arguments.names, [source.plain for source in sources], _named(example))
    if grad and not any(dtype_of(one).is_inexact for one in sides.outputs.values()):
        raise ValueError("grad=True needs a float result, and fn returns none.")
    hard = list(trials(sources, arguments.names))
    # A term that is left out shows in its own element of a gradient, so only the results need these.
    of_terms = trials_of_terms(sources, arguments.names)
    results = Results(sides, for_results)
    failure = _on_trials(results, chain(hard, of_terms), arguments.names, results.required)
    if failure := failure or next((words.leaning(*one) for one in results.leaning()), None):
        return failure + words.coarser(
            sides.outputs, sides.output_dtypes, sides.asked_dtypes, kernel.framework
        )
    if not grad:
        return None
    gradients = (ByAutodiff if reference.has_autodiff else ByDifferences)(sides, for_gradients)
    pairs = zip(gradients.required, arguments.places, strict=True)
    wanted = [what for what, at in pairs if at in arguments.differentiated]
    return _on_trials(gradients, hard, arguments.names, wanted)


def _on_trials(
    check: Results | Gradients, hard: Iterable[Trial], names: Sequence[str], required: Sequence[str]
) -> str | None:
    checked: Counter[str] = Counter()
    for trial in hard:
        for what, comparison, worst in check.outcomes(trial):
            if what in required and not comparison.passed:
                return words.mismatch(what, trial, names, comparison, worst())
            checked[what] += comparison.checked
    if unchecked := [what for what in required if not checked[what]]:
        return (
            f"{unchecked[0]} could not be checked: on no input was the reference finite, within the "
            "dtype's range and stable under rounding."
        )
    return None


def _named(result: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(result)
    return {f"the result{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}


def _unnamed(result: Any) -> Any:
    """With each named tuple as a plain one."""
    return jax.tree.map(
        lambda one: tuple(map(_unnamed, one)) if isinstance(one, tuple) else one,
        result,
        is_leaf=lambda one: isinstance(one, tuple),
    )


def _other_structure(result: Any, truth: Any) -> str | None:
    actuals, truths = _named(result), _named(truth)
    # By paths, so that a list may stand for a tuple. So may a named tuple, but not for one of other names.
    if list(actuals) not in (list(truths), list(_named(_unnamed(truth)))) and list(truths) != list(
        _named(_unnamed(result))
    ):
        ours, theirs = jax.tree.structure(result), jax.tree.structure(truth)
        return f"fn and the reference return different trees: {ours} and {theirs}."
    for (name, actual), wanted in zip(actuals.items(), truths.values(), strict=True):
        if actual.shape != wanted.shape:
            return f"{name} has shape {actual.shape}, and the reference's has shape {wanted.shape}."
    return None if any(one.size for one in actuals.values()) else "fn returns no values to check."
