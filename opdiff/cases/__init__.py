"""Dtypes as data, the case, and the input families."""

from opdiff.cases.aggregates import Factors, Indices, Items, Terms
from opdiff.cases.case import NO_TRANSFORM, WHOLE_MODEL, Case, Dims
from opdiff.cases.dtypes import DTYPES, Array, DType, dtype_of, widen
from opdiff.cases.inputs import Operand
from opdiff.cases.memory import identical, in_pieces
from opdiff.cases.values import POSITIVE, UNIT, Domain, Values
