"""Small graphs from either front end."""

import os

import numpy as np
import torch

from opdiff.graph.jax.traced import Traced
from opdiff.graph.source import ModelSource
from opdiff.graph.torch.geometry import Geometry
from opdiff.graph.torch.program import Taped
from opdiff.settings import Limits

LIMITS = Limits(cases=1000, case_bytes=1 << 20, given_model_bytes=1 << 20, cache_bytes=0)
SOURCE = ModelSource("", "", os.getcwd())


def jax_graph(fn, *args):
    return Traced.of(SOURCE, fn, args).graph()


def torch_graph(fn, *args):
    """NumPy arrays among the arguments become tensors."""
    tensors = tuple(as_tensor(one) if isinstance(one, np.ndarray) else one for one in args)
    return Taped(SOURCE, fn, tensors, others=(), compiles=False).graph()


def as_tensor(array):
    return Geometry.of(torch.empty(array.shape)).tensor(array, copies=True)
