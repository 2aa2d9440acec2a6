"""A program as a graph, and the interpreter that runs it. `jax` and `torch` in here are its front ends."""

from opdiff.graph.control import Branch, Call, Control, Loop, Scan, While
from opdiff.graph.graph import Graph, Node, Output
from opdiff.graph.interpreter import Change, Evaluation
from opdiff.graph.loops import LoopWatch
from opdiff.graph.op import UNWRITTEN, Function, Given, Op, Role, is_float, wide_dtype, widened
from opdiff.graph.place import Place, source_of, users_frame
from opdiff.graph.program import Differences, Point, Program, Slopes
from opdiff.graph.shadow import ShadowRun
from opdiff.graph.step import SUMS, Step
from opdiff.graph.trace import Trace, TracedNode, roundoff_of
from opdiff.graph.value import FROM_INPUT, History, Maker, Value
