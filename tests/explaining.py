"""Calling `explain` and `assert_matches` on small programs, and reading their answers."""

import inspect
from pathlib import Path

import jax
import numpy as np
import torch

import opdiff
from opdiff.testing import assert_matches


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def in_torch(*args):
    """The same numbers as float32 tensors."""
    return jax.tree.map(lambda one: torch.tensor(np.asarray(one, np.float32)), args)


def rows(fn, *args, **options):
    return opdiff.explain(fn, *args, **options).to_pylist()


def places(found, column="source"):
    return [Path(row[column] or "").name for row in found]


def at(function, mark="here"):
    """The `file:line` of the line in `function` that ends in `# mark`."""
    lines, first = inspect.getsourcelines(function)
    (line,) = (n for n, text in enumerate(lines, first) if text.rstrip().endswith(f"# {mark}"))
    return f"{Path(inspect.getsourcefile(function)).name}:{line}"


def matches(*args, **options):
    try:
        assert_matches(*args, **options)
    except AssertionError:
        return False
    return True
