"""What a call changes in the user's objects, so that it can be put back and the call repeated."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch

from opdiff.graph.reach import attributes_of


@contextmanager
def left_as_found(objects: Sequence[Any]) -> Iterator[None]:
    """It restores attributes, containers, gradients and random states, but no tensor's elements."""
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(cards), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for value in objects:
            for restore in _restorers(value):
                undo.callback(restore)
        yield


def finish_lazy_modules(objects: Sequence[Any], call: Callable[[], Any]) -> bool:
    """A lazy module makes its weights and changes its class in its first call, which cannot be undone."""
    if is_lazy := any(map(torch.nn.parameter.is_lazy, objects)):
        call()
    return is_lazy


def _restorers(value: Any) -> Iterator[Callable[[], Any]]:
    if isinstance(value, torch.Tensor):
        if value.is_leaf and not value.is_inference():
            yield partial(_restore_tensor, value, value.detach(), value.grad, value.requires_grad)
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, CellType):
        with suppress(ValueError):  # It is empty.
            yield partial(setattr, value, "cell_contents", value.cell_contents)
    elif isinstance(value, list | deque):
        yield partial(_restore_list, value, list(value))
    else:
        for held in (value, attributes_of(value)):
            if isinstance(held, dict):
                yield partial(_restore_dict, held, dict(held))


def _restore_tensor(tensor: Any, data: Any, grad: Any, requires_grad: bool) -> None:
    if tensor.layout is torch.strided and not (tensor.is_set_to(data) and tensor.dtype == data.dtype):
        tensor.data = data
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad).grad = grad


def _restore_list(held: Any, items: list[Any]) -> None:
    if list(map(id, held)) != list(map(id, items)):
        held.clear()
        held.extend(items)


def _restore_dict(held: dict[Any, Any], items: dict[Any, Any]) -> None:
    # A change that is none would still make `torch.compile` compile again.
    if list(map(id, held.values())) != list(map(id, items.values())):
        held.clear()
        held.update(items)
