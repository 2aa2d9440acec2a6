"""The text of a script: what it claims, its inputs, its calls and its check."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge import Cause, Fault
from opdiff.runners.literals import assignment, number

_IMPORTS = {
    r"\bbase64\.": "import base64",
    r"\bfaulthandler\.": "import faulthandler",
    r"\bimportlib\.": "import importlib",
    r"\bos\.": "import os",
    r"\brunpy\.": "import runpy",
    r"\bsys\.": "import sys",
    r"\bjax\.|\blax\.|\bjnp\.": "import jax",
    r"\bjnp\.": "import jax.numpy as jnp",
    r"\bml_dtypes\.": "import ml_dtypes",
    r"": "import numpy as np",
    r"\btorch\.": "import torch",
    r"\blax\.": "from jax import lax",
    r"\b(inf|nan)\b": "from numpy import inf, nan",
}
_TEXT = re.compile(r""""[^"\n]*"|'[^'\n]*'""")

# A weight matrix has no place in a bug report.
_MOST_BYTES = 1 << 20


def fits_a_script(operands: Sequence[Array]) -> bool:
    return sum(one.nbytes for one in operands) <= _MOST_BYTES


def element(variable: str, place: int) -> str:
    return f"{variable}.flatten()[{place}].item()"


def against_truth(fault: Fault, dtype: DType, place: int) -> list[str]:
    """Lines that exit while the element is wrong."""
    right, seen = cast(Any, (fault.true_value, fault.wrong_value))
    with np.errstate(all="ignore"):
        nearest = dtype.round(np.array(right))[()] if dtype.is_inexact else right
    if not dtype.is_inexact:
        condition = "got == right"
    elif not np.isfinite(nearest):
        # Any complex infinity will do, unless the fault is that it was another one.
        any_infinity = dtype.is_complex and not np.isinf(seen)
        right, condition = nearest, "np.isinf(got)" if any_infinity else "got == right"
        condition = condition if np.isinf(nearest) else "np.isnan(got)"
    elif fault.cause is Cause.ZERO_SIGN and not dtype.is_complex:
        condition = "np.signbit(got) == np.signbit(right)"
    elif fault.cause is Cause.ZERO_SIGN and seen == nearest:
        condition = "all(np.signbit([got.real, got.imag]) == np.signbit([right.real, right.imag]))"
    elif fault.cause is Cause.RANGE:
        condition = f"{'got - right' if seen > right else 'right - got'} <= {fault.slack!r}"
    else:
        # Python's own `abs` can raise for a complex number.
        condition = f"{'np.abs' if dtype.is_complex else 'abs'}(got - right) <= {fault.slack!r}"
    return [
        f"got, right = {element('result', place)}, {number(right)}",
        *exit_unless(condition, f"{fault.cause}: {{got}}, should be {{right}}"),
    ]


def against_other(fault: Fault, place: int, other: str) -> list[str]:
    same = "got == other or (got != got and other != other)"
    if isinstance(fault.subject_value, complex):
        same = "got == other or (got != got and other != other and np.isinf(got) == np.isinf(other))"
    if fault.cause is Cause.ZERO_SIGN:
        same = "repr(got) == repr(other)"
    return [
        f"got, other = {element('result', place)}, {other}",
        *exit_unless(same, f"{fault.cause}: {{got}} against {{other}}"),
    ]


def against_record(fault: Fault, wrong: Array) -> list[str]:
    """For outputs that are judged by a residual, which takes more than a script to compute."""
    return [
        "# opdiff judged this very output wrong.",
        *assignment("wrong", wrong),
        "got = np.array(result.tolist())",
        *exit_unless(
            "not np.array_equal(got, np.array(wrong.tolist()), equal_nan=True)", f"{fault.cause}: {{got}}"
        ),
    ]


def against_itself(call: str, operands: int, batch: int | None) -> list[str]:
    """The same call again, on the first rows alone if a `batch` is given."""
    return [
        f"first = result[:{batch}]" if batch else "first = result",
        *(f"x{at} = x{at}[:{batch}]" for at in range(operands if batch else 0)),
        "for _ in range(20):",
        f"    {call}",
        "    got = repr(result.tolist()) == repr(first.tolist())",
        *(f"    {line}" for line in exit_unless("got", f"{Cause.UNSTABLE}: the same inputs give other bits")),
    ]


def of_layout(fault: Fault, other: str) -> list[str]:
    """`other` is the variable to compare with, where there is no right dtype or shape."""

    def layout(name: str) -> str:
        if fault.cause is Cause.DTYPE:
            return f'str({name}.dtype).removeprefix("torch.")'
        return f'"x".join(map(str, {name}.shape)) or "scalar"'

    right = layout(other) if other else repr(cast(Any, fault.true_value or [""])[0])
    return [
        f"got, right = {layout('result')}, {right}",
        *exit_unless("got == right", f"{fault.cause}: {{got}} against {{right}}"),
    ]


def exit_unless(condition: str, message: str) -> list[str]:
    return [f"if not ({condition}):", f'    raise SystemExit(f"{message}")']


def option_lines(options: Mapping[str, Any]) -> list[str]:
    return [f"jax.config.update({key!r}, {value!r})" for key, value in options.items()]


def script(
    claim: str, seen_with: str, options: Mapping[str, Any], operands: Sequence[Array], lines: Sequence[str]
) -> str:
    """`claim` and `seen_with` may be any text."""
    body = option_lines(options)
    body += [line for at, operand in enumerate(operands) for line in assignment(f"x{at}", operand)]
    code = _TEXT.sub("", "\n".join([*body, *lines]))
    imports = [statement for pattern, statement in _IMPORTS.items() if re.search(pattern, code)]
    if ".Mesh(" in code or "sys.path" in code:  # A user's model may make a mesh too.
        imports = ["import os", 'os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")', *imports]
    # Escaped, and below the two lines in which a comment can set the file's encoding.
    comments = [
        f"# {line}"
        for text in (claim, f"Seen with {seen_with}.")
        for line in textwrap.wrap(ascii(text)[1:-1], 100)
    ]
    header = ['"""Exits with an error for as long as the defect is there."""', "", *comments]
    return "\n".join([*header, *imports, "", *body, *lines, ""])
