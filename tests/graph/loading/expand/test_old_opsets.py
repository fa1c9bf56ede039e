"""Each operator on both sides of the opsets in which it changed."""

import numpy as np
import pytest

from tests.graph.import_harness import Sketch, compiled, interpret
from tunecli.errors import UnsupportedError
from tunecli.graph.loading.load import load_graph
from tunecli.graph.semantics.protos import NEWEST_OPSET


def check(m, *outputs):
    assert {node.opset for node in m.check(*outputs).nodes} <= {NEWEST_OPSET}


@pytest.mark.parametrize("opset", [9, 12, 13])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_took_all_the_trailing_axes(opset, op_type):
    m = Sketch(opset)
    apply, x = getattr(m, op_type), m.input(2, 3, 4)
    folded = apply(m.random(2, 3, 4))
    check(m, apply(x), apply(x, axis=0), apply(x, axis=2), apply(m.input(2, 3, 1)), folded)


@pytest.mark.parametrize(
    ("op_type", "since", "settings"),
    [
        ("Clip", 11, {"min": -0.5, "max": 0.25}),
        ("Clip", 11, {"min": 0.0}),
        ("Pad", 11, {"pads": [0, 1, 2, 1, 0, 0], "value": 3.0}),
        ("Slice", 10, {"starts": [1, -3], "ends": [9, -1], "axes": [0, 2]}),
        ("Squeeze", 13, {"axes": [1]}),
        ("Squeeze", 13, {}),
        ("Unsqueeze", 13, {"axes": [0, 4]}),
        ("ReduceSum", 13, {"axes": [0, 2]}),
        ("ReduceSum", 13, {}),
        ("Dropout", 12, {"ratio": 0.3}),
        *(
            (f"Reduce{name}", 18, {"axes": [-1]})
            for name in ("L1", "L2", "LogSumExp", "Max", "Mean")
        ),
        *((f"Reduce{name}", 18, {"axes": [0]}) for name in ("Min", "Prod", "SumSquare")),
    ],
)
def test_attributes_became_inputs(op_type, since, settings):
    old, new = Sketch(since - 1), Sketch(since)
    check(old, getattr(old, op_type)(old.input(3, 1, 4), **settings))
    check(new, getattr(new, op_type)(new.input(3, 1, 4), *settings.values()))


def scales(*factors):
    return np.float32([1, 1, *factors])


def norm_parameters(m, size):
    return m.random(size), m.random(size), m.random(size), np.abs(m.random(size))


BOXES = np.float32([[0.5, 1, 3, 4]])


@pytest.mark.parametrize(
    ("opsets", "build"),
    [
        ((9, 12), lambda m, x: m.Split(x, axis=1, split=[1, 3], outputs=2)),
        ((13, 18), lambda m, x: m.Split(x, [1, 3], axis=1, outputs=2)),
        ((9, 17), lambda m, x: m.Split(x, axis=1, outputs=2)),
        ((18,), lambda m, x: m.Split(x, axis=2, num_outputs=2, outputs=2)),
        ((9,), lambda m, x: m.TopK(x, k=2, outputs=2)),
        ((10, 11), lambda m, x: m.TopK(x, [2], outputs=2)),
        ((7,), lambda m, x: [m.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5])]),
        (
            (9,),
            lambda m, x: [m.Upsample(x, scales(2, 3), mode=mode) for mode in ("nearest", "linear")],
        ),
        (
            (10,),
            lambda m, x: [
                m.Resize(x, scales(1.5, 0.6), mode=mode) for mode in ("nearest", "linear")
            ],
        ),
        ((11, 13), lambda m, x: [m.Resize(x, np.float32([]), scales(1.6, 0.5))]),
        (
            (11,),
            lambda m, x: [m.Resize(x, np.float32([]), np.float32([]), [1, 4, 7, 3], mode="linear")],
        ),
        ((9, 10), lambda m, x: [m.Scatter(x, [[[[3, 1]]]], m.random(1, 1, 1, 2), axis=3)]),
        ((7, 9, 14, 15), lambda m, x: [m.BatchNormalization(x, *norm_parameters(m, 4))]),
        ((10, 16), lambda m, x: [m.RoiAlign(x, BOXES, [0], output_height=2, sampling_ratio=2)]),
        ((16, 20), lambda m, x: [m.GridSample(x, m.random(1, 2, 2, 2))]),
        ((17, 20), lambda m, x: [m.DFT(m.Reshape(x, [1, 4, 30, 1]))]),
        ((18,), lambda m, x: [m.GroupNormalization(x, m.random(2), m.random(2), num_groups=2)]),
        ((21,), lambda m, x: [m.GroupNormalization(x, m.random(4), m.random(4), num_groups=2)]),
        ((9, 10, 19, 22), lambda m, x: [m.AveragePool(x, kernel_shape=[2, 3], pads=[1, 1, 0, 1])]),
        (
            (9, 11, 13),
            lambda m, x: [m.Gemm(m.Flatten(x, axis=2), m.random(30, 2), m.random(2), beta=2.0)],
        ),
    ],
)
def test_other_changes(opsets, build):
    for opset in opsets:
        m = Sketch(opset)
        m.check(*build(m, m.input(1, 4, 5, 6)))


def test_broadcasting_before_opset_7_starts_at_an_axis():
    m = Sketch(6)
    x, term = m.input(2, 3, 3), np.float32([1, 2, 3])
    graph = load_graph(m.model(m.Add(x, term, broadcast=1, axis=1), m.PRelu(x, term)))
    added, leaked = interpret(graph, m.feeds)
    np.testing.assert_array_equal(added, m.feeds[x] + term[:, None])
    np.testing.assert_array_equal(
        leaked, np.where(m.feeds[x] < 0, m.feeds[x] * term[:, None], m.feeds[x])
    )


def test_an_old_meaning_with_no_equivalent_is_refused():
    m = Sketch(7)
    outputs = m.BatchNormalization(m.input(1, 2), *norm_parameters(m, 2), outputs=5)
    with pytest.raises(UnsupportedError, match="opset 7"):
        load_graph(m.model(*outputs))


def test_batch_norm_may_have_statistics_for_each_position():
    m = Sketch(7)
    parameters = [np.abs(m.random(3, 4, 2)) for _ in range(4)]
    m.check(m.BatchNormalization(m.input(2, 3, 4, 2), *parameters, spatial=0))


def test_bernoulli_gives_one_with_its_input_as_the_probability():
    m = Sketch(15)
    chances = m.feed(np.repeat(np.float32([[0], [0.2], [1]]), 2000, axis=1))
    with compiled(m.model(m.Bernoulli(chances, seed=1.0))) as ours:
        (drawn,) = ours.run(None, m.feeds)
    np.testing.assert_allclose(drawn.mean(axis=1), [0, 0.2, 1], atol=0.04)
