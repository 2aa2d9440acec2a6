"""The yardstick where jax-op-diff is not installed: the same cases, one after another, in one process.

It stores and judges nothing, so it flatters no one but itself.
"""

import sys

import jax
import numpy as np

from opdiff.engine.kinds.selection import plan
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.program import OpProgram
from opdiff.settings import Limits, RunnerSpec, Selection, Suite

mode, ops, dtypes = sys.argv[1], *(tuple(names.split(",")) for names in sys.argv[2:])
if mode == "compare":
    from opdiff.runners.torch_runner import TorchRunner

    torch_runner = TorchRunner(RunnerSpec("torch"))
for case in plan(Selection(Suite.GRID, ops=ops, dtypes=dtypes), BUILT_IN, Limits(10**6, 2**30, 0, 0)):
    op = BUILT_IN[case.op]
    inputs = op.inputs(case, 42)
    try:
        np.asarray(jax.jit(op.bind(op.jax, case))(*(array[0] for array in inputs)))
    except (jax.errors.JaxRuntimeError, TypeError, NotImplementedError) as error:
        print(case.id, "has no kernel:", error)
    if mode == "compare":
        torch_runner.run(OpProgram(op, case), inputs)
