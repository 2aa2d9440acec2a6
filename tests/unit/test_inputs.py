import hashlib
import importlib
import inspect
import math
import pkgutil

import numpy as np
import pytest

import opdiff.cases
from opdiff.cases.aggregates import Factors, Indices, Items, Terms
from opdiff.cases.case import Case, parse_shape
from opdiff.cases.contractions import BlockScales, GroupSizes, WithinRange
from opdiff.cases.dtypes import DTYPES, EVERY_DTYPE, SIGNED_FLOATS, WIDE_FLOATS, widen
from opdiff.cases.inputs import FAMILIES, Operand, Source, families_of, make_inputs
from opdiff.cases.matrices import Band, General, Hermitian, Plain, Triangular
from opdiff.cases.stream import Stream, portable_log
from opdiff.cases.subset import SomeValues
from opdiff.cases.values import POSITIVE, UNIT, Values
from opdiff.names import is_shape


def operands(source, dtype, *shapes):
    return [Operand(dims, DTYPES[dtype], source) for dims in shapes or [(4099,)]]


def drawn(source, family, dtype="float32", *shapes, seed=42):
    return [widen(array) for array in make_inputs(operands(source, dtype, *shapes), family, seed)]


def distinct(*arrays):
    """The different tuples of values, with the two zeros apart and all NaNs alike."""
    return set(
        zip(*(map(repr, array.ravel().tolist()) for array in np.broadcast_arrays(*arrays)), strict=True)
    )


def every_value(dtype):
    return {value for (value,) in distinct(DTYPES[dtype].from_bits(np.arange(2 ** DTYPES[dtype].bits)))}


@pytest.mark.parametrize("dtype", [name for name in EVERY_DTYPE if 1 < DTYPES[name].bits <= 16])
def test_exhaustive_holds_every_value(dtype):
    assert distinct(*drawn(Values(), "exhaustive", dtype)) == {(value,) for value in every_value(dtype)}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "uint4", "float4_e2m1fn"])
def test_exhaustive_holds_every_pair_of_8_bits(dtype):
    assert (
        len(distinct(*drawn(Values(), "exhaustive", dtype, (4099,), (4099,)))) == len(every_value(dtype)) ** 2
    )


@pytest.mark.parametrize(
    ("dtype", "shapes"), [("float32", [(4099,)]), ("float16", [(4099,)] * 2), ("float16", [(7,)])]
)
def test_exhaustive_is_not_offered_where_it_would_be_a_sample(dtype, shapes):
    assert "exhaustive" not in families_of(operands(Values(), dtype, *shapes))


@pytest.mark.parametrize("shapes", [[(4099,)] * 2, [(7,)] * 2, [(67,), ()]])
def test_special_crosses_zeros_infinities_nan_and_subnormals(shapes):
    left, right = drawn(Values(), "special", "float32", *shapes)
    pairs = distinct(left, right.reshape(len(right), -1))
    wanted = [repr(value) for value in (0.0, -0.0, math.inf, -math.inf, math.nan, 2.0**-149, -1.0)]
    assert {(one, other) for one in wanted for other in wanted} <= pairs


def test_normal_is_standard_normal():
    (values,) = drawn(Values(), "normal", "float64", (100_000,))
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.01)
    assert np.mean(np.abs(values) > 2) == pytest.approx(0.0455, abs=0.003)


@pytest.mark.parametrize(
    ("domain", "low", "high"), [(Values().domain, -100, 100), (POSITIVE, 0, 100), (UNIT, -1, 1)]
)
def test_normal_and_uniform_stay_in_the_domain_and_uniform_fills_it(domain, low, high):
    normal, uniform = (drawn(Values(domain), family)[0] for family in ("normal", "uniform"))
    assert low <= normal.min() and normal.max() <= high
    assert np.histogram(uniform, 20, (low, high))[0] == pytest.approx(uniform.size / 20, rel=0.2)


def test_wide_reaches_every_binade_of_both_signs():
    (values,) = drawn(Values(), "wide")
    for sign in (1, -1):
        assert set(range(-126, 129)) <= set(np.frexp(values[sign * values > 0])[1].tolist())


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
def test_edges_holds_an_edge_its_neighbours_and_values_at_every_distance(dtype):
    (values,) = drawn(Values(edges=(6.0,)), "edges", dtype)
    steps = (values[np.abs(values - 6) < 2] - 6) / DTYPES[dtype].spacing(np.array(6.0))
    assert set(range(-8, 9)) <= set(steps.tolist())
    for sign in (1, -1):
        assert set(range(1, DTYPES[dtype].precision - 2)) <= set(
            np.frexp(steps[sign * steps > 0])[1].tolist()
        )


def test_complex_edges_lie_on_both_sides_of_the_axes():
    (values,) = drawn(Values(), "edges", "complex64")
    on_the_cut = values[(values.imag == 0) & (values.real < 0)]
    assert set(np.signbit(on_the_cut.imag).tolist()) == {True, False}


def test_structured_operands_are_equal_opposite_and_adjacent():
    left, right = drawn(Values(), "structured", "float32", (4099,), (4099,))
    for related in (left, -left, left + DTYPES["float32"].spacing(left)):
        assert np.mean(right == related) > 0.2


@pytest.mark.parametrize("source", [Items(), Terms(), Factors()], ids=repr)
def test_one_nan_is_planted_at_both_ends_and_between(source):
    (draws,) = drawn(source, "structured" if source == Items() else "special")
    places = {int(row.argmax()) for row in np.isnan(draws) if row.sum() == 1}
    assert {0, 2049, 4098} <= places


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize("family", ["normal", "uniform", "wide", "structured"])
def test_terms_are_finite_and_sum_without_overflow(dtype, family):
    (terms,) = drawn(Terms(), family, dtype)
    left, right = drawn(Terms(degree=2), family, dtype, (100,), (100,))
    assert max(np.abs(terms).sum(-1).max(), np.abs(left * right).sum(-1).max()) < DTYPES[dtype].largest


def test_structured_terms_cancel_and_have_an_offset():
    (draws,) = drawn(Terms(), "structured", "float32", (4096,))
    assert any(math.fsum(draw) == 0 and len(set(draw)) > 100 for draw in draws)
    assert any(draw.mean() > 1000 * draw.std() for draw in draws)


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
def test_no_partial_product_of_factors_leaves_the_normal_range(dtype):
    sizes = np.abs(np.cumprod(drawn(Factors(), "normal", dtype)[0]))
    assert DTYPES[dtype].smallest_normal < sizes.min() and sizes.max() < DTYPES[dtype].largest


def test_indices_repeat_and_stray_only_in_structured_and_only_if_allowed():
    def kinds(source, family):
        (draws,) = drawn(source, family, "int32", (5,))
        return any(len(set(draw)) < 5 for draw in draws), bool(((draws < 0) | (draws >= 9)).any())

    assert kinds(Indices(9), "normal") == (False, False)
    assert kinds(Indices(9), "structured") == (True, True)
    assert kinds(Indices(9, may_stray=False), "structured") == (True, False)
    assert kinds(Indices(9, may_repeat=False), "structured") == (False, True)


@pytest.mark.parametrize("source", [Values(), Items(), Terms(), Factors()], ids=repr)
@pytest.mark.parametrize("dims", [(), (0,), (1,), (3, 0), (2, 1, 3)], ids=str)
def test_every_family_has_the_operands_shape_and_dtype(source, dims):
    for dtype in EVERY_DTYPE if source in (Values(), Items()) else (*SIGNED_FLOATS, "complex64", "int4"):
        pair = operands(source, dtype, dims, dims)
        for family in families_of(pair):
            left, right = make_inputs(pair, family, 42)
            assert (
                (left.shape, left.dtype)
                == (right.shape, right.dtype)
                == ((len(left), *dims), DTYPES[dtype].numpy)
            )


def test_an_empty_operand_has_only_normal():
    assert families_of(operands(Values(), "float32", (0,))) == ("normal",)


def test_operands_and_seeds_have_their_own_values():
    left, right = drawn(Values(), "normal", "float32", (64,), (64,))
    (reseeded,) = drawn(Values(), "normal", "float32", (64,), seed=43)
    assert len({left.tobytes(), right.tobytes(), reseeded.tobytes()}) == 3


def test_shared_arrays_cannot_be_written_to():
    (array,) = make_inputs(operands(Values(), "float32"), "normal", 42)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


def test_the_portable_logarithm_is_accurate():
    values = Stream("log").binades((1000,), -1000, 1000)
    np.testing.assert_allclose(portable_log(values), np.log(values), rtol=1e-14)


def test_shapes_and_case_ids_read_as_they_are_written():
    assert parse_shape("4x8__scalar") == ((4, 8), ())
    assert not any(map(is_shape, ["", "4x", "4_8", "-1", "4x8__"]))
    assert Case("exp", "default", "float32", "4x8", "wide").id == "exp/default/float32/4x8/wide"


NUMBERS = ("float64", "float32", "bfloat16", "float8_e4m3fn", "complex64", "int32", "uint4")
SOLVABLE = ("float64", "float32", "complex128")
# A source, its dtypes, and the shapes of its operands.
SAMPLES = {
    "Values": (Values(edges=(2.0, 88.5)), (*NUMBERS, "bool"), [(523,)]),
    "Values, two": (Values(POSITIVE), NUMBERS, [(523,), (523,)]),
    "Values, broadcast": (Values(UNIT), NUMBERS, [(67,), ()]),
    "SomeValues": (SomeValues(besides_normal=("wide",)), NUMBERS, [(67,)]),
    "Items": (Items(), (*NUMBERS, "bool"), [(5, 19)]),
    "Terms": (Terms(degree=2), NUMBERS, [(5, 19), (19, 3)]),
    "Factors": (Factors(), NUMBERS, [(5, 19)]),
    "Indices": (Indices(9), ("int32", "int64"), [(5,)]),
    "WithinRange": (WithinRange("float16"), ("float32",), [(5, 19)]),
    "GroupSizes": (GroupSizes(19), ("int32",), [(4,)]),
    "BlockScales": (BlockScales(), ("float8_e8m0fnu",), [(5, 3)]),
    "General": (General(), SOLVABLE, [(2, 7, 5)]),
    "Hermitian": (Hermitian(definite=True, only="lower"), SOLVABLE, [(2, 5, 5)]),
    "Triangular": (Triangular(), SOLVABLE, [(2, 5, 5)]),
    "Band": (Band(0), SOLVABLE, [(2, 9)]),
    "Plain": (Plain(), SOLVABLE, [(5, 3)]),
}


def hashes(name):
    """The start of the SHA-256 of each family's bits, over all of a sample's dtypes."""
    source, dtypes, shapes = SAMPLES[name]
    digests = {}
    for dtype in dtypes:
        sample = operands(source, dtype, *shapes)
        for family in families_of(sample):
            for array in make_inputs(sample, family, seed=42):
                digests.setdefault(family, hashlib.sha256()).update(array.tobytes())
    return {family: digest.hexdigest()[:16] for family, digest in digests.items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_same_seed_gives_the_same_bits_on_every_machine(name):
    assert hashes(name) == PINNED[name]


def test_every_source_and_family_is_pinned():
    modules = pkgutil.iter_modules(opdiff.cases.__path__, "opdiff.cases.")
    members = [one for module in modules for one in vars(importlib.import_module(module.name)).values()]
    sources = {one for one in members if inspect.isclass(one) and issubclass(one, Source)}
    assert {one for one in sources if not inspect.isabstract(one)} == {
        type(one) for one, _, _ in SAMPLES.values()
    }
    assert set(PINNED["Values"]) == set(FAMILIES)


PINNED = {
    "SomeValues": {"normal": "18d21d2586d53499", "wide": "1d1c8de97b47d853"},
    "Values": {
        "normal": "293030c355fff97d",
        "uniform": "c17ce8218d62042c",
        "wide": "88c8a0881ee0da3b",
        "special": "fc3abafd08ec9aeb",
        "edges": "679ec04a151b991f",
        "structured": "62039eafda2ba126",
        "exhaustive": "bff345d630ad61eb",
    },
    "Values, two": {
        "normal": "d5a984e3abcae729",
        "uniform": "0a55e76fc383396b",
        "wide": "df46a29c87729ff4",
        "special": "42d5a8500fc56d3e",
        "edges": "85b8578b1176b445",
        "structured": "e096246aa255a6c9",
        "exhaustive": "767dda8dba550b90",
    },
    "Values, broadcast": {
        "normal": "a8e4508df76c8c98",
        "uniform": "38c4f6f574e9c7b6",
        "wide": "d2f9480f9a4ce700",
        "special": "89e123d1ccbb948f",
        "edges": "a1ace62b47b5ca67",
        "structured": "6a4a622255368e92",
        "exhaustive": "e7287ec8f36e3d6e",
    },
    "Items": {
        "normal": "d1da86c184b26b73",
        "uniform": "1702e8adc095d21f",
        "wide": "d4fc355c0667666f",
        "special": "6a36414bca14508c",
        "structured": "560800acd28b2909",
    },
    "Terms": {
        "normal": "2699139f89648044",
        "uniform": "bc119defa83ca1c9",
        "wide": "404a82f16791e66a",
        "special": "2245f860777b930d",
        "structured": "c36a66fbecaafe39",
    },
    "Factors": {
        "normal": "260635dd87ce536f",
        "special": "38d7358fa4167a4d",
        "structured": "597366eab84a2bf3",
        "uniform": "0016faa74711367d",
        "wide": "f7ed983533cb545c",
    },
    "Indices": {"normal": "d7603187d1aa3dba", "structured": "4a0c0f905d6cde20"},
    "WithinRange": {
        "normal": "d16e9af4bfa122c4",
        "uniform": "9e3af3af68d56229",
        "wide": "0e9026792d9bb0bf",
        "special": "bbf20768798a8366",
        "structured": "f2d1fac9f01aebe8",
    },
    "GroupSizes": {"normal": "aa170c86128c306a", "structured": "8e419a88fcdfcf37"},
    "BlockScales": {"normal": "091dbd75c856c7b6"},
    "General": {
        "normal": "09aae6c3aaa9f180",
        "uniform": "f6ff2bf7fd27effc",
        "wide": "9baa1b88592e2339",
        "special": "511f7627f606e44e",
        "edges": "8e0e45a871d4652e",
        "structured": "784bf68a80ac50f4",
    },
    "Hermitian": {
        "normal": "5d7dcb95a6cdec00",
        "uniform": "b0b364f8737b2d1e",
        "wide": "c4965b0506184271",
        "special": "44059819405409ff",
        "edges": "a32336a8eedca4fe",
        "structured": "ccdd734c5e97ffb1",
    },
    "Triangular": {
        "normal": "186d8fad2fc547de",
        "uniform": "70ca4b6f1fae18bc",
        "wide": "56ae42958130cfc8",
        "special": "09842cce8cadc4d2",
        "edges": "705f21915b9e33a0",
        "structured": "6f6644b526656593",
    },
    "Band": {
        "normal": "dfb683ad20cefc0b",
        "uniform": "74f10667a42e0a96",
        "wide": "0249d108f1b8ce87",
        "special": "a9d618bef3f116f3",
        "edges": "876370047519b717",
        "structured": "09880d4f610ee043",
    },
    "Plain": {"normal": "f3198bf9854bb8db", "uniform": "53918de5294d3b0c"},
}
