"""Which errors mean that a framework has no kernel for a case. Any other is a fault.

The type and the status code decide. Words only tell apart what a framework raises under one type.
"""

import dis
import re

import jax

_STATUS = re.compile(r"([A-Z_]+):\s")
REFUSAL = re.compile(
    r"UNIMPLEMENTED: .|failed to legalize operation|[Uu]nsupported|"
    r"not (yet )?(supported|implemented)|does not support"
)
# JAX raises these under Python's own types, so only its whole phrase counts.
_JAX_REFUSES = {
    TypeError: re.compile(r"\w+ does not accept dtype \w+"),
    ValueError: re.compile(
        r"Reverse-mode differentiation does not work for|JVP rule for composite not implemented|"
        r"Betainc(inv)? gradient with respect to a and b not supported|"
        r"The precision '.*' is not supported by dot_general"
    ),
}
# With the GPU plugin but not NVIDIA's libraries, a lowering rule may ask in vain for a library's version.
_NO_CUDA_LIBRARY = re.compile(r"operation cu\w+GetVersion\(.*\) failed")
_TORCH_REFUSES = re.compile(
    r"not (yet )?(implemented|supported)|[Uu]nsupported|(does not|doesn't) support|only supports?|"
    r"Low precision dtypes|not differentiable"
)


def status_of(error: Exception) -> str:
    """XLA's status code, such as `UNIMPLEMENTED`. Empty for an error of Python's."""
    found = _STATUS.match(str(error)) if isinstance(error, jax.errors.JaxRuntimeError) else None
    return found[1] if found else ""


def xla_lacks_kernel(status: str, message: str) -> bool:
    """Some of XLA's passes refuse a type under a general code, or wrap another's refusal in theirs."""
    if status in ("INVALID_ARGUMENT", "UNKNOWN"):
        return REFUSAL.search(message) is not None
    return status == "UNIMPLEMENTED" or (status == "INTERNAL" and "UNIMPLEMENTED: " in message)


def jax_lacks_kernel(error: Exception) -> bool:
    if type(error) is RuntimeError and _NO_CUDA_LIBRARY.search(str(error)):
        return True
    if phrase := _JAX_REFUSES.get(type(error)):
        return phrase.match(str(error)) is not None
    return isinstance(error, NotImplementedError) or xla_lacks_kernel(status_of(error), str(error))


def torch_lacks_kernel(error: Exception) -> bool:
    if type(error) is RuntimeError and _comes_from_torch(error):
        return _TORCH_REFUSES.search(str(error)) is not None
    return isinstance(error, NotImplementedError)


def _comes_from_torch(error: Exception) -> bool:
    """From its native code or its Python, and not from a `raise` in an op's twin."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    frame = last.tb_frame
    is_raise = frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not is_raise or frame.f_globals["__name__"].partition(".")[0] == "torch"
