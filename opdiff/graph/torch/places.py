"""Where an ATen op comes from: the user's line, PyTorch's function that it called, and its module."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from opdiff.graph import Place
from opdiff.graph.source import ModelSource

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, _TORCH)
_PUBLIC = {"nn/functional.py": "torch.nn.functional", "nn/modules/": "torch.nn", "optim/": "torch.optim"}
_PUBLIC |= {"functional.py": "torch", "nn/utils/": "torch.nn.utils"}
_CONTAINERS = ("Module", "Sequential", "Optimizer", "profile_hook_step")
_COMPILING_THEMSELVES = (f"{_TORCH}_higher_order_ops", f"{_TORCH}nn/attention")
"""These call `torch.compile` only to trace their functions."""


class Places:
    def __init__(self, source: ModelSource, outermost: CodeType) -> None:
        """`outermost` is the function that calls the user's."""
        self._source, self._outermost = source, outermost
        self._module_names: dict[int, str] = {}
        self._modules: list[tuple[str, ExitStack]] = []
        self._forward: dict[int, Place] = {}
        """By autograd's sequence number, where the op that a backward step belongs to was called."""
        self.has_compiled = False
        """Whether an op has run under `torch.compile`."""

    def name(self, module: Any) -> bool:
        """Give its parts their paths, and say whether it is new."""
        if is_new := id(module) not in self._module_names:
            self._module_names |= {
                id(one): name.replace("_orig_mod.", "") or type(one).__name__
                for name, one in module.named_modules()
            }
        return is_new

    @contextmanager
    def following_modules(self, name_weights: Any) -> Iterator[None]:
        def enter(module: Any, _: Any) -> None:
            if self.name(module):
                name_weights("", module)
            self._modules.append((self._module_names[id(module)], restore := ExitStack()))
            # The fused kernel of a recurrent layer has no form in float64. A plain call is held to its steps.
            for backend in (
                (torch.backends.mkldnn, torch.backends.cudnn) if isinstance(module, torch.nn.RNNBase) else ()
            ):
                restore.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False

        def leave(*_: Any) -> None:
            self._modules.pop()[1].close()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def here(self) -> Place:
        """In a backward pass, it is the place of the forward op, unless the user's own code runs."""
        frames, function, frame = list[tuple[str, int, str]](), "", sys._getframe()
        while (frame := frame.f_back) and frame.f_code is not self._outermost:  # type: ignore[assignment]
            code = frame.f_code
            if code.co_name == "_engine_run_backward" and not frames and (forward := self._of_backward()):
                return forward
            if not code.co_filename.startswith(_NOT_THE_USERS):
                frames.append((code.co_filename, frame.f_lineno, code.co_name))
            elif code.co_name == "compile_wrapper" and frame.f_back:
                self.has_compiled |= not frame.f_back.f_code.co_filename.startswith(_COMPILING_THEMSELVES)
            elif not frames:
                function = _public_name(code) or function
        if not frames and (forward := self._of_backward()):  # A GPU's backward pass has a thread of its own.
            return forward
        module = self._modules[-1][0] if self._modules else ""
        is_backward = torch._C._current_autograd_node() is not None
        place = Place(tuple(self._source.stack(frames)), function, module=module, is_backward=is_backward)
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place

    def _of_backward(self) -> Place | None:
        step = torch._C._current_autograd_node()
        forward = None if step is None else self._forward.get(step._sequence_nr())
        return forward and replace(forward, is_backward=True)


def _public_name(code: CodeType) -> str:
    file, name = code.co_filename.removeprefix(_TORCH), code.co_qualname.partition(".")[0]
    module = next((module for start, module in _PUBLIC.items() if file.startswith(start)), "")
    is_public = module and name not in _CONTAINERS and not name.startswith(("_", "<"))
    return f"{module}.{name}" if is_public and hasattr(sys.modules[module], name) else ""
