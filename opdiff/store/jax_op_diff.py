"""Reading the dumps of jax-op-diff, which have a group for each case and no checksums."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.store.hdf5 import Hdf5File

FORMAT = "jax-op-diff-h5-v1"
_OPERAND_ORDER = ("input_lo", "input_x", "input_input", "input_y", "input_kernel", "input_hi")


@dataclass(frozen=True)
class TheirCase:
    op: str
    category: str
    dtype: str
    inputs: tuple[Array, ...]
    output: Array


class JaxOpDiffDump(Hdf5File):
    def cases(self) -> Iterator[TheirCase]:
        with self.reading():
            for group in self.file.values():
                names = [name for name in _OPERAND_ORDER if name in group]
                op, category, dtype = (str(group.attrs[key]) for key in ("op_name", "category", "dtype"))
                yield TheirCase(
                    op,
                    category,
                    dtype,
                    tuple(_array(group[name]) for name in names),
                    _array(group["jax_output"]),
                )


def _array(dataset: Any) -> Array:
    array = np.asarray(dataset[()])
    if "original_dtype" not in dataset.attrs:
        return array.astype(DTYPES[array.dtype.name].numpy)
    shape = [int(length) for length in dataset.attrs["original_shape"]]
    return array.view(DTYPES[dataset.attrs["original_dtype"]].numpy).reshape(shape)
