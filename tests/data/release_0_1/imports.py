"""What the built-in families import to make their records. A plugin may use any of it."""

from opdiff.cases.aggregates import Indices, Items, Terms
from opdiff.cases.case import Case, Dims
from opdiff.cases.contractions import BlockScales, GroupSizes, PAIRED_TERMS, WithinRange
from opdiff.cases.dtypes import Array, BOOL, COMPLEX, DTYPES, DType, EVERY_DTYPE, FLOATS, INEXACT, INTEGERS, Kind, NUMBERS, REALS, SIGNED, SIGNED_FLOATS, WIDE_FLOATS, join_parts, map_parts, widen
from opdiff.cases.inputs import Operand, Source
from opdiff.cases.matrices import Band, General, Hermitian, Plain, Triangular, adjoint, squared_norms
from opdiff.cases.stream import LN2, portable_log
from opdiff.cases.subset import SomeValues
from opdiff.cases.values import Domain, POSITIVE, UNIT, Values
from opdiff.judge.truth import COMPOSITE_ROUNDINGS, Rule, Truth, magnitudes
from opdiff.ops import complex_truth, folds, pointwise, special_math, thresholds
from opdiff.ops.complex_truth import ComplexFunction
from opdiff.ops.contraction import KERNEL_DTYPES, SUMMABLE, contract, precision, refuse_widening, sum_of_products, widening
from opdiff.ops.convolution import Geometry, Pads, channels_first, dilated, named_pads, torch_pad
from opdiff.ops.extrema import chosen, maximum, minimum
from opdiff.ops.folds import Fold, KERNEL_DTYPES, ORDERED, SUMMABLE, along, greatest, least, total
from opdiff.ops.movement import BLOCK, SIZES, UNGRIDDED, also, mover
from opdiff.ops.pointwise import ANY, BROADCASTS, WITH_COMPLEX, binary, pointwise, secondary, unary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.residuals import Checks, GRID_MATRICES, LAPACK_DTYPES, MAIN_DTYPES, MATRIX_DTYPES, RECTANGULAR, SMALL_SQUARE, SQUARE, by_residual, in_double, is_permutation, mismatch, norm, orthogonality, reflections, relative, singular_values
from opdiff.ops.shapes import BINARY, COLUMNS, DEGENERATE, GRID_ARRAYS, LAST_AXIS, LONG_AND_SHORT, Shapes, UNARY, has_last_axis, one_array
from opdiff.ops.threefry import random_bits
