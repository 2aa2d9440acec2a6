"""Functions of jax.numpy that count or weigh the values in bins."""

from opdiff.cases import Array, Case, Indices, Operand, Terms
from opdiff.judge import Rule, Truth
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.families.moves import ITEMS, move, typed
from opdiff.ops.library.table import Call, Meaning, function

_LENGTH = 16


def _counts(counts: Array) -> Truth:
    """Counts may come as floats, which may be too narrow to hold them."""
    return Truth(counts * 1.0, rule=Rule.ELEMENTWISE, any_dtype=True)


def _histogram_operands(case: Case, call: str = "") -> list[Operand]:
    sources = (ITEMS, Terms()) if call == "weights" else (ITEMS,)
    return [Operand(case.dims[0], case.dtype, one) for one in sources]


_BINS = Meaning(
    "JAX makes 10 bins, and PyTorch 100",
    "bins=100",
    # The first ten counts, which both have.
    Call(lambda f, x: f(x)[0][:10], truth=lambda f, x: _counts(f(x)[0]), shapes=("67",)),
    Call(lambda f, x: f(x, 100)[0][:10], truth=lambda f, x: _counts(f(x, 100)[0][:10])),
)
# Every edge is exact in every dtype, so no value's bin depends on a rounding.
_RANGE = (-2.0, 2.0)
_WEIGHTS = Call(
    lambda f, x, w: f(x, 8, _RANGE, weights=w)[0],
    lambda f, x, w: f(x, 8, range=_RANGE, weight=w)[0],
    shapes=("12",),
)
_GRID = {"bins": (4, 2), "range": (_RANGE, _RANGE)}

OPS = (
    function(
        "jnp.bincount",
        "bincount",
        Call(
            lambda f, w, i: f(i, w, length=_LENGTH),
            lambda f, w, i: f(i, w, _LENGTH).to(w.dtype),
            lambda f, w, i: f(i, w, _LENGTH),
        ),
        operands=typed(Terms(), (Indices(_LENGTH, may_stray=False), "int32")),
        shapes=("24",),
    ),
    function(
        "jnp.histogram",
        "histogram",
        Call(lambda f, x: f(x, 8, range=_RANGE)[0], truth=lambda f, x: _counts(f(x, 8, _RANGE)[0])),
        operands=_histogram_operands,
        shapes=("4099",),
        calls={"weights": _WEIGHTS},
        meanings=[_BINS],
    ),
    move(
        "histogram2d",
        None,
        Call(lambda f, x, y: f(x, y, **_GRID)[0], truth=lambda f, x, y: _counts(f(x, y, **_GRID)[0])),
        operands=(ITEMS, ITEMS),
        shapes=("4099",),
    ),
    move(
        "histogramdd",
        "histogramdd",
        Call(
            lambda f, x: f(x, **_GRID)[0],
            lambda f, x: f(x, (4, 2), range=_RANGE * 2)[0],
            lambda f, x: _counts(f(x, **_GRID)[0]),
        ),
        shapes=("4099x2",),
    ),
    # NumPy refuses a range that is not finite.
    function(
        "jnp.histogram_bin_edges",
        None,
        shapes=("19",),
        bound=Bound.BY_NORM,
        families=("uniform", "wide", "structured"),
    ),
)
