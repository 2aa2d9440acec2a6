"""Errors that are about the device, and so say nothing about the next case or even this one."""

import re

from opdiff.errors import Poisoned, first_line

# A kernel that asks for too much shared memory or VMEM has the same status code, and is at fault.
_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED: .*(Out of memory|Error allocating device buffer|Failed to allocate|OOM when|"
    r"Error loading program|memory space hbm)|^OutOfMemoryError|CUDA_ERROR_OUT_OF_MEMORY|"
    r"CUDA error: out of memory|CU\w+_STATUS_\w*ALLOC\w*_FAILED|DefaultCPUAllocator: can't allocate"
)
# After these, CUDA fails every call until the process ends. XLA gives their names, and PyTorch their texts.
_STICKY = re.compile(
    r"CUDA_ERROR_(ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC|"
    r"HARDWARE_STACK_ERROR|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|ECC_UNCORRECTABLE)|an illegal memory access|"
    r"an illegal instruction was|misaligned address|device-side assert|unspecified launch failure"
)


def raise_if_out_of_memory(error: BaseException) -> None:
    """The task is then tried again, and no op is blamed."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
        raise MemoryError(first_line(error)) from error


def raise_if_poisoned(error: Exception) -> None:
    if _STICKY.search(str(error)):
        raise Poisoned(first_line(error, _STICKY)) from error
