import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.errors import UsageError
from tunecli.graph.loading.inputs.binding import bind_shapes
from tunecli.graph.loading.inputs.flags import parse_dims, parse_input_shapes, size_range

TOKENS = {"ids": ("batch", "length"), "mask": ("batch", "length")}


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:[1,2] b:[3]", {"a": (1, 2), "b": (3,)}),
        (" a : [ 1 , 2 ] ,b:[3,];\tc:[]\r\n", {"a": (1, 2), "b": (3,), "c": ()}),
        ("gpu_0/in-put.1:0:[1,3]", {"gpu_0/in-put.1:0": (1, 3)}),
        ("'my input':[2] x[0]:[4]", {"my input": (2,), "x[0]": (4,)}),
    ],
)
def test_shapes_are_read(text, shapes):
    assert parse_input_shapes(text) == shapes


@pytest.mark.parametrize(
    "text",
    [
        *("", "a", "a:[1,2", "a:1,2]", "a[1]", ":[1]", "a:[1] b", "a:[1,,2]", "a:[-1,3]", "a:[?]"),
        *("a:[1.5]", "a:[1] a:[1]", "a:[1 2]", "a:(1,2)", "a:[[1]]", "a:[1 b:[2]", "a:[1]b:[2]x"),
    ],
)
def test_nothing_unreadable_is_dropped(text):
    with pytest.raises(UsageError, match="--input-shapes"):
        parse_input_shapes(text)


def test_dims_are_read():
    assert parse_dims(["batch=1", " n + m = 12 ", "batch=1"]) == {"batch": 1, "n + m": 12}
    ranges = parse_dims(["a= 1 .. 512", "b=32,1, 8", "c=4..4", "d=any:9,4,9"])
    assert ranges == {"a": "1..512", "b": "1,8,32", "c": 4, "d": "any:4,9,9"}


@pytest.mark.parametrize(
    "texts",
    [
        ["batch"],
        ["=1"],
        ["b="],
        ["b=-1"],
        ["b=x"],
        ["b=1", "b=2"],
        *([f"b={sizes}"] for sizes in ("9..1", "1..", "1..2..3", "1,,2", "1..9999999999")),
    ],
)
def test_bad_dims_are_refused(texts):
    with pytest.raises(UsageError, match="--dim"):
        parse_dims(texts)


@given(st.text("ab:[],;= 019-'\n\x1f\u0663\u00b2", max_size=24) | st.text(max_size=12))
def test_any_text_gives_shapes_or_a_clear_error(text):
    with contextlib.suppress(UsageError):
        assert all(size >= 0 for shape in parse_input_shapes(text).values() for size in shape)
    with contextlib.suppress(UsageError):
        assert all(size_range(size).least >= 0 for size in parse_dims([text]).values())


@pytest.mark.parametrize(
    ("shapes", "dims"),
    [({}, {"batch": 2, "LENGTH": 5}), ({"ids": (2, 5)}, {}), ({"MASK": [2, 5]}, {"batch": 2})],
)
def test_a_symbol_is_bound_in_every_input(shapes, dims):
    assert bind_shapes(TOKENS, shapes, dims) == {"ids": (2, 5), "mask": (2, 5)}


@pytest.mark.parametrize(
    ("declared", "shapes", "dims", "message"),
    [
        (TOKENS, {}, {"batch": 1}, r"Axis 1 of the input 'ids'.*--dim length=N or --input-shapes"),
        ({"x": (None, 3)}, {}, {}, r"Axis 0 of the input 'x'.*--input-shapes \"x:\[N,3\]\""),
        ({"x": ("my batch",)}, {}, {}, "--dim 'my batch=N'"),
        ({"x": ("?", 3)}, {}, {}, "--dim x:0=N"),
        ({"x": None}, {}, {}, "'x' has no shape.*--input-shapes"),
        (TOKENS, {"idz": (1, 2)}, {}, "Did you mean 'ids'"),
        (TOKENS, {}, {"lenght": 2}, "Did you mean 'length'"),
        (TOKENS, {"ids": (1, 2, 3)}, {}, "3 axes, but it has 2"),
        (TOKENS, {"ids": (1, 2)}, {"batch": 4}, "Make them agree"),
        (TOKENS, {"ids": (1, -2)}, {}, "Axis 1 of input 'ids'"),
        (TOKENS, {"ids": (1, 2.5)}, {}, "whole number"),
        (TOKENS, {"ids": (0, 4)}, {}, "at least 1"),
        (TOKENS, {}, {"batch": 0, "length": 4}, "at least 1"),
    ],
)
def test_a_binding_error_names_the_cause(declared, shapes, dims, message):
    with pytest.raises(UsageError, match=message):
        bind_shapes(declared, shapes, dims)


def test_a_decoder_may_start_with_an_empty_cache():
    declared = {"ids": (1, "new"), "keys": (1, 4, "past", 8)}
    assert bind_shapes(declared, {}, {"new": 3, "past": 0})["keys"] == (1, 4, 0, 8)


def test_overriding_a_fixed_size_warns(caplog):
    assert bind_shapes({"x": (1, 3)}, {"x": (8, 3)}, {}) == {"x": (8, 3)}
    assert "fixes the input 'x' at [1, 3]" in caplog.text


def test_a_placeholder_names_every_axis_that_has_it():
    declared = {"x": ("?", "?"), "y": ("?",)}
    assert bind_shapes(declared, {}, {"?": 2, "x:1": 5}) == {"x": (2, 5), "y": (2,)}


@pytest.mark.parametrize(
    ("name", "size"),
    [("n + m", 10), ("((n - 1)//2) + 1", 4), ("floor(n/2)*m", 9), ("Max(1, m - n)", 1)],
)
def test_an_expression_follows_from_the_other_axes(name, size):
    assert bind_shapes({"x": (name,), "y": ("n", "m")}, {}, {"n": 7, "m": 3})["x"] == (size,)
