"""The steps of a compiled GPU program that do not round as IEEE 754 does."""

import re

_INSTRUCTION = re.compile(r"^\s*\{?\s*(?:@!?%\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s", re.M)
_LIBRARY_CALL = re.compile(r'custom_call_target="_*([^"]+)"')


def inexact_steps(ptx: str, hlo: str) -> str:
    """`hlo` is the optimised program, which names the library kernels that the PTX leaves out."""
    parts = {name: set(name.split(".")) for name in _INSTRUCTION.findall(ptx)}
    kinds = {
        "approximate": [name for name, own in parts.items() if own & {"approx", "full"}],
        "flushing": [name for name, own in parts.items() if "ftz" in own],
        "TF32": [name.partition(".")[0] for name, own in parts.items() if own & {"tf32", "kind::tf32"}],
        "not in the PTX": _LIBRARY_CALL.findall(hlo),
    }
    return "; ".join(f"{kind}: {', '.join(sorted(set(names)))}" for kind, names in kinds.items() if names)
