"""Shapes over symbols: what import works out, what it assumes, and what it reads from the data."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

from tests.graph.import_harness import Sketch, check_calls, compiled, run_peer, work
from tunecli.errors import InputError, UsageError
from tunecli.graph.loading.load import load_graph
from tunecli.sizes import MOST_SIZE, substitute, symbols_in, typical

END = 2**63 - 1


def sketch(*axes):
    m = Sketch(18)
    return m, *(m.feed(np.zeros(1, np.float32), one) for one in axes)


def length(m, x, axis=0):
    return m.Gather(m.Shape(x), [axis])


def ranges(graph):
    symbols = symbols_in([graph.shape(name) for name in graph.inputs])
    return {symbol.name: (symbol.least, symbol.most) for symbol in symbols}


def scaled(m, x, factor, rounding):
    size = m.Cast(length(m, x, 2), to=TensorProto.FLOAT)
    return m.Cast(rounding(m.Div(size, factor)), to=TensorProto.INT64)


WINDOW = {"kernel_shape": [3], "strides": [2]}
SHAPES = {
    **{
        f"slice {start}:{end}:{step}": lambda m, x, cut=(start, end, 2, step): m.Slice(
            x, *([number] for number in cut)
        )
        for start, end, step in itertools.product((0, 2, -3), (END, 4, -1, -END), (1, 2, -1, -3))
    },
    "reshape": lambda m, x: m.Reshape(x, [0, -1, 2]),
    "flatten": lambda m, x: m.Flatten(x, axis=2),
    "split": lambda m, x: m.Split(m.Concat(x, x, x, axis=2), axis=2, num_outputs=2, outputs=2)[1],
    "pad": lambda m, x: m.Pad(x, [0, 0, 2, 0, 0, -1]),
    "tile": lambda m, x: m.Tile(x, m.Concat([1, 1], length(m, x, 2), axis=0)),
    "same": lambda m, x: m.Conv(x, m.random(1, 4, 3), auto_pad="SAME_LOWER", **WINDOW),
    "pool": lambda m, x: m.MaxPool(x, pads=[1, 2], ceil_mode=1, **WINDOW),
    "transposed": lambda m, x: m.ConvTranspose(x, m.random(4, 1, 3), output_padding=[1], **WINDOW),
    "resize": lambda m, x: m.Resize(x, "", np.float32([1, 1, 1.5])),
    "third": lambda m, x: m.Resize(m.Tile(x, [1, 1, 3]), "", np.float32([1, 1, 1 / 3])),
    "floor": lambda m, x: m.ConstantOfShape(scaled(m, x, 3.0, m.Floor)),
    "ceil": lambda m, x: m.ConstantOfShape(scaled(m, x, 0.75, m.Ceil)),
    "range": lambda m, x: m.Range(m.Squeeze(length(m, x, 2)), 1, -2),
    "remainder": lambda m, x: m.ConstantOfShape(
        m.Mod(m.Sub([8], m.Mod(length(m, x, 2), [8])), [8])
    ),
    "choice": lambda m, x: m.ConstantOfShape(m.Where(m.Less(m.Shape(x), [5]), [7], m.Shape(x))),
    "einsum": lambda m, x: m.Einsum(x, x, equation="...i,...j->...ij"),
}


@pytest.mark.parametrize("case", SHAPES)
def test_a_shape_follows_from_the_symbols(case):
    m, x = sketch((1, 4, "n"))
    model = m.model(SHAPES[case](m, x))
    graph = load_graph(model, open_axes=True)
    assert not any(node.binds for node in graph.nodes)
    shape = graph.shape(*graph.outputs.values())
    for n in (1, 2, 3, 4, 5, 8, 13):
        (expected,) = run_peer(model, {x: np.zeros((1, 4, n), np.float32)})
        assert substitute(shape, {"n": n}) == expected.shape


def test_axes_that_must_be_equal_become_one_and_a_fixed_one_is_taken_over():
    m, x, y = sketch((None, "?"), (-1, "n"))
    graph = load_graph(m.model(m.MatMul(m.Concat(x, y, axis=0), m.random(6, 2))), open_axes=True)
    assert graph.shape(x)[1] == graph.shape(y)[1] == 6
    assert not graph.conditions
    assert work(graph) == {"Concat": 1, "MatMul": 1}
    graph = load_graph(m.model(m.Concat(x, y, axis=1)), open_axes=True)
    assert graph.shape(x)[0] == graph.shape(y)[0]


def test_placeholders_and_a_repeated_name_do_not_tie_axes_together():
    m, x, y = sketch(("?", "side", "side"), ("?",))
    graph = load_graph(m.model(m.Neg(x), m.Neg(y)), open_axes=True)
    assert list(ranges(graph)) == ["side", "x0:0", "x0:2", "x1:0"]


@pytest.mark.parametrize("name", ["past + new", "past + 1", "total", None])
def test_a_mask_covers_the_past_and_the_new_however_it_is_named(name):
    m, past, new, mask = sketch((1, "past"), (1, "new"), (1, name))
    graph = load_graph(m.model(m.Add(m.Concat(past, new, axis=1), mask)), open_axes=True)
    total = graph.size(past) + graph.size(new)
    assert typical(graph.size(mask)) == typical(total)
    # A mask with a name of its own may also be one element that is broadcast.
    assert (graph.size(mask) == total) == (name in ("past + new", "past + 1"))


def positions():
    m, x = sketch(("n",))
    return m.model(m.Add(x, m.Slice(m.random(20), [0], length(m, x))))


def test_a_table_and_a_window_limit_a_length():
    assert ranges(load_graph(positions(), open_axes=True)) == {"n": (0, 20)}
    m, x = sketch((1, 1, "n"))
    graph = load_graph(m.model(m.Conv(x, m.random(1, 1, 400), strides=[160])), open_axes=True)
    assert ranges(graph) == {"n": (400, MOST_SIZE)}


def test_a_range_is_kept_and_one_beyond_the_model_is_refused():
    graph = load_graph(positions(), dims={"n": "4,9,16"})
    assert [(one.least, one.most, one.typical) for one in symbols_in(graph.shape("x0"))] == [
        (4, 16, 9)
    ]
    with pytest.raises(UsageError, match=r"Use --dim n=1\.\.20"):
        load_graph(positions(), dims={"n": "1..64"})


def test_a_row_is_expanded_to_the_batch_only_in_the_calls_that_give_one():
    m, x, steps = sketch(("batch",), ("steps",))
    model = m.model(m.Add(x, m.Expand(steps, m.Shape(x))))
    check_calls(model, [{x: m.random(3), steps: m.random(count)} for count in (1, 3)])


def test_what_cannot_be_solved_is_checked_in_each_call():
    m, x = sketch((1, 1, "n"))
    half = m.MaxPool(x, kernel_shape=[2], strides=[2])
    with compiled(m.model(m.Add(x, m.Resize(half, "", np.float32([1, 1, 2]))))) as ours:
        with pytest.raises(InputError, match="Add"):
            ours.run(None, {x: m.random(1, 1, 7)})
        assert ours.run(None, {x: m.random(1, 1, 6)})[0].shape == (1, 1, 6)


def test_a_rank_that_depends_on_an_axis_names_the_flag(caplog):
    m, x = sketch(("my batch", 3))
    load_graph(m.model(m.Squeeze(x)), open_axes=True)
    assert "--dim 'my batch=N'" in caplog.text


def test_only_the_sizes_that_depend_on_data_are_read():
    m, x = sketch(("batch", 1, 5))
    count = m.feed(np.array([2]))
    shape = m.Concat(length(m, x), count, [-1], axis=0)
    model = m.model(m.Expand(x, m.Where(m.Equal(shape, [-1]), [1], shape)))
    graph = load_graph(model, open_axes=True)
    assert graph.shape(*graph.outputs.values())[::2] == graph.shape(x)[::2]
    check_calls(model, [{x: m.random(3, 1, 5), count: np.array([n])} for n in (0, 4, -1)])


@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("Reshape", [([4, 6],), ([0, -1],), ([-1, 3],)]),
        ("Slice", [([1], [END]), ([-9], [-1]), ([2], [1])]),
        ("Pad", [([0, 1, 2, 0],), ([1, -2, 0, -1],)]),
    ],
)
def test_operands_may_come_with_the_call(op_type, operands):
    m = Sketch(18)
    x, names = m.input(4, 6), [m.feed(np.array(one)) for one in operands[0]]
    calls = [dict(zip(names, map(np.array, given), strict=True)) for given in operands]
    check_calls(m.model(m.Exp(getattr(m, op_type)(x, *names))), [m.feeds | one for one in calls])


def test_a_recurrence_has_any_length():
    m, x = sketch(("steps", "batch", 5))
    weights = m.random(2, 12, 5) / 2, m.random(2, 12, 3) / 2, m.random(2, 24)
    model = m.model(*m.LSTM(x, *weights, hidden_size=3, direction="bidirectional", outputs=3))
    check_calls(model, [{x: m.random(*sizes, 5)} for sizes in ((1, 1), (1100, 2))])
