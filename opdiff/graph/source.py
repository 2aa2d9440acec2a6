"""Loading the user's function, and finding the user's lines in a traceback."""

import errno
import importlib
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np

import opdiff
from opdiff.cases import DTYPES
from opdiff.cases.memory import aligned_copy
from opdiff.errors import Poisoned, Refusal, first_line
from opdiff.graph.place import users_frame
from opdiff.loading import import_first_from, is_installed
from opdiff.runners.device_errors import raise_if_out_of_memory
from opdiff.runners.options import reset_options

_OURS = Path(opdiff.__file__).parent
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_EXAMPLES, _STANDARD = f"{_OURS / 'examples'}{os.sep}", sysconfig.get_path("stdlib")
_NO_CARD = re.compile("No CUDA GPUs|not compiled with CUDA|no NVIDIA driver")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class ModelSource:
    """A file travels with the task, since a node of a cluster need not have it."""

    place: str
    function: str
    folder: str
    code: bytes | None = None
    title: str = "the model"
    """What a message calls it."""

    @classmethod
    def named(cls, typed: str, key: str = "model") -> Self:
        title = "the model" if key == "model" else "the original"
        place, _, function = (part.strip() for part in typed.rpartition(":"))
        if not (place and function.isidentifier()):
            raise Refusal(f'{key} cannot be "{typed}". It takes package.module:function or file.py:function.')
        if not place.lower().endswith(".py"):
            return cls(place, function, os.getcwd(), title=title)
        path = Path(place).expanduser().absolute()
        try:
            return cls(str(path), function, os.getcwd(), path.read_bytes(), title)
        except OSError as error:
            raise Refusal(f"the model file {place} cannot be read: {error.strerror}.") from error

    def load(self) -> tuple[Any, tuple[Any, ...]]:
        """The function and its example arguments."""
        with self.blamed("cannot be imported"):
            make = getattr(self._module(), self.function)
        with self.blamed("raised"):
            made = make()
        reset_options()
        if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
            raise Refusal(f"{self.function}() returned {type(made).__name__}. It must return (fn, args).")
        if not isinstance(made[1], tuple | list):
            raise Refusal(
                f"{self.function}() returned args of type {type(made[1]).__name__}. They must be a tuple."
            )
        return made[0], tuple(made[1])

    def load_aligned(self) -> tuple[Any, tuple[Any, ...]]:
        """Load it, and put its NumPy arguments where XLA on a CPU needs no copy of them."""
        function, arguments = self.load()
        if not any(isinstance(one, np.ndarray) for one in jax.tree.leaves(arguments)):
            return function, arguments  # Unflattening would sort the keys of its dictionaries.
        leaves, structure = jax.tree.flatten(arguments)
        del arguments  # So that each weight is freed as its copy is made.
        for at in range(len(leaves)):
            if isinstance(leaves[at], np.ndarray) and leaves[at].dtype.name in DTYPES:
                leaves[at] = aligned_copy(leaves[at], leaves[at].dtype)
        return function, jax.tree.unflatten(structure, leaves)

    def _module(self) -> ModuleType:
        if self.code is None:
            import_first_from(self.folder)
            return importlib.import_module(self.place)
        import_first_from(os.path.dirname(self.place))
        name = f"opdiff_{self.title.split()[-1]}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = self.place
        exec(compile(self.code, self.place, "exec"), vars(module))
        return module

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise_if_out_of_memory(error)
            # Equations are judged and stored as the model runs. These are no fault of the model's.
            if isinstance(error, Poisoned) or (isinstance(error, OSError) and error.errno in _NO_ROOM):
                raise
            # opdiff's tracer lies between the user's line and the op that raised.
            frames = [one for one in traceback.extract_tb(error.__traceback__) if not _is_ours(one.filename)]
            line = users_frame(
                self.stack((one.filename, one.lineno or 0, one.name) for one in reversed(frames))
            )
            where = f" at {line}" if line else ""
            reason = str(error) if isinstance(error, Refusal) else first_line(error)
            if self.place and _NO_CARD.search(reason):
                key = "backend" if self.title == ModelSource.title else "baseline.backend"
                reason = f"{reason.rstrip('.')}. Its worker only sees a GPU with {key}=gpu."
            raise self.refusal(f"{what}{where}: {reason}") from error

    def refusal(self, what: str) -> Refusal:
        return Refusal(f"{self.title} {what}")

    def stack(self, frames: Iterable[tuple[str, int, str]]) -> list[str]:
        """The frames as text, innermost first, without JAX's and up to where opdiff called the model."""
        lines = []
        for file, line, function in frames:
            if _is_ours(file):
                break
            standard = file.startswith((_STANDARD, "<frozen")) and not is_installed(file)
            if not (file.startswith(_JAX) or standard):
                lines.append(f"{file.removeprefix(self.folder + os.sep)}:{line} ({function})")
        return lines


def named_values(function: Any, arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The arguments by their parameters' names, and then what the function holds, which may be weights."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [
            one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        ]
    yield from ((names[at] if at < len(names) else f"args[{at}]", one) for at, one in enumerate(arguments))
    yield "", getattr(function, "__self__", function)
    if isinstance(function, partial):
        yield from function.keywords.items()
        yield from named_values(function.func, function.args)
    with suppress(TypeError, ValueError):
        held = inspect.getclosurevars(inspect.unwrap(function))
        yield from {**held.globals, **held.nonlocals}.items()


def _is_ours(file: str) -> bool:
    return file.startswith(f"{_OURS}{os.sep}") and not file.startswith(_EXAMPLES)
