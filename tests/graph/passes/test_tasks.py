import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.graph.import_harness import Sketch, check_calls, tasks, work
from tunecli.ops.conv import Conv
from tunecli.targets.target import CudaTarget

AXES = st.lists(
    st.tuples(*(st.integers(*span) for span in ((1, 6), (1, 4), (1, 3), (1, 2), (0, 3), (0, 3)))),
    min_size=1,
    max_size=3,
)
PADDING = st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


def names(graph):
    return [task.name for task in tasks(graph)]


@settings(max_examples=40)
@given(AXES, st.integers(1, 2), PADDING)
def test_convolutions(axes, groups, auto_pad):
    sizes, kernel, strides, dilations, before, after = zip(*axes, strict=True)
    m = Sketch()
    window = {"pads": before + after, "dilations": dilations} if auto_pad == "NOTSET" else {}
    x = m.input(2, 2 * groups, *(size + 2 * taps for size, taps in zip(sizes, kernel, strict=True)))
    weight, bias = m.random(3 * groups, 2, *kernel), m.random(3 * groups)
    graph = m.check(
        m.Conv(x, weight, bias, group=groups, strides=strides, auto_pad=auto_pad, **window)
    )
    assert len(graph.nodes) == len(tasks(graph)) == 1


@settings(max_examples=120)
@given(AXES, st.integers(1, 2), PADDING, st.booleans())
def test_a_transposed_convolution_is_ordinary_tasks(axes, groups, auto_pad, extra):
    sizes, kernel, strides, dilations, before, after = zip(*axes, strict=True)
    assume(all((n - 1) * s + (k - 1) * d + 1 > b + a for n, k, s, d, b, a in axes))
    m = Sketch()
    window = {"pads": before + after} if auto_pad == "NOTSET" else {"auto_pad": auto_pad}
    if not auto_pad.startswith("SAME"):
        window["output_padding"] = [extra * (stride - 1) for stride in strides]
    x, weight = m.input(2, 2 * groups, *sizes), m.random(2 * groups, 3, *kernel)
    y = m.ConvTranspose(
        x,
        weight,
        m.random(3 * groups),
        group=groups,
        strides=strides,
        dilations=dilations,
        **window,
    )
    graph = m.check(m.Relu(y))
    if all(s == 1 or (k % s == 0 and d == 1) for _, k, s, d, _, _ in axes):
        assert [(type(task), task.epilogue.name) for task in tasks(graph)] == [(Conv, "bias_relu")]
        assert not work(graph)
    else:
        assert {type(task) for task in tasks(graph)} == {Conv}
        assert work(graph).keys() <= {"Concat", "Add", "Relu"}


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (3, 2, 3)])
def test_a_transposed_convolution_keeps_a_nan_within_its_reach(kernel, stride, dilation):
    m = Sketch()
    x = m.random(1, 4, 6, 7)
    x[0, 1, 2, 2], x[0, 0, 4, 5] = np.nan, np.inf
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [1, 0, 1, 1]}
    y = m.ConvTranspose(m.feed(x, (1, 4, "h", "w")), m.random(4, 3, kernel, kernel), **window)
    check_calls(m.model(y), [m.feeds])


@pytest.mark.parametrize("size", [8, 9, 10])
def test_a_transposed_convolution_with_an_output_shape(size):
    m = Sketch()
    y = m.ConvTranspose(m.input(1, 2, 4), m.random(2, 3, 3), strides=[2], output_shape=[size])
    assert work(m.check(y)) == {"Concat": 1}


@pytest.mark.parametrize(
    ("a", "b", "constant", "name"),
    [
        ((2, 3, 4), (4, 5), "b", "matmul_6x4x5"),
        ((3, 4), (1, 1, 4, 5), "b", "matmul_3x4x5"),
        ((4,), (4, 5), "b", "matmul_1x4x5"),
        ((3, 4), (4,), "b", "matmul_3x4x1"),
        ((3, 4), (2, 4, 1), "a", "matmul_2x4x3"),
        ((3, 4), (2, 4, 5), "a", "batch_matmul_2x3x4x5"),
        ((2, 3, 4), (2, 4, 5), "b", "batch_matmul_2x3x4x5"),
        ((2, 1, 3, 4), (6, 4, 5), "", "batch_matmul_2x6x3x4x5"),
        ((4,), (4,), "", "batch_matmul_1x4x1"),
    ],
)
def test_matmul_forms(a, b, constant, name):
    m = Sketch()
    left = m.random(*a) if constant == "a" else m.input(*a)
    right = m.random(*b) if constant == "b" else m.input(*b)
    assert names(m.check(m.MatMul(left, right))) == [name]


@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("bias", [(), (5,), (1, 5), (3, 1), (3, 5)])
def test_gemm(flips, bias):
    m = Sketch()
    a, b = m.input(*(3, 4)[:: -1 if flips[0] else 1]), m.random(*(4, 5)[:: -1 if flips[1] else 1])
    graph = m.check(
        m.Gemm(a, b, m.random(*bias), transA=flips[0], transB=flips[1], alpha=0.5, beta=2.0)
    )
    assert names(graph) == ["matmul_3x4x5" + "_bias" * (3 not in bias)]


@pytest.mark.parametrize(
    ("equation", "a", "b", "fused"),
    [
        ("bhid,bhjd->bhij", (2, 3, 4, 5), (2, 3, 6, 5), True),
        ("b i h d, h d o -> o b i", (2, 3, 4, 5), (4, 5, 6), True),
        ("...ij,...jk", (2, 3, 4), (2, 4, 5), True),
        ("...d,de->...e", (2, 3, 4), (4, 5), True),
        ("kj,ji", (3, 4), (4, 5), True),
        ("i,i", (3,), (3,), True),
        ("i,j->ij", (3,), (4,), False),
        ("ii,ij->j", (3, 3), (3, 4), False),
        ("ij,jk->k", (3, 4), (4, 5), False),
        ("...ij,...jk->...ik", (1, 3, 4), (2, 4, 5), False),
    ],
)
def test_einsum(equation, a, b, fused):
    for constant in (False, True):
        m = Sketch()
        graph = m.check(
            m.Einsum(m.random(*a) if constant else m.input(*a), m.input(*b), equation=equation)
        )
        assert len(tasks(graph)) == fused


def test_what_no_task_computes_stays_a_plain_node():
    m = Sketch()
    outputs = (
        m.MatMul(m.feed(np.ones((2, 3), np.int32)), np.ones((3, 2), np.int32)),
        m.MatMul(m.feed(np.ones((2, 3))), np.ones((3, 2))),
        m.MatMul(m.input(2, 0), m.random(0, 3)),
    )
    assert work(m.check(*outputs)) == {"MatMul": 3}


def test_a_bias_that_is_an_input_is_added_afterwards():
    m = Sketch()
    assert names(m.check(m.Conv(m.input(1, 2, 4), m.random(3, 2, 2), m.input(3)))) == [
        "conv1d_4x2_to3_k2"
    ]


@pytest.mark.parametrize(
    ("pads", "settings", "absorbed"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 1], {}, True),
        ([0, 0, 1, 1, 0, 0, 1, 1], {"mode": "reflect"}, False),
        ([0, 0, -1, 1, 0, 0, 1, 1], {}, False),
        ([1, 0, 1, 1, 0, 0, 1, 1], {}, False),
    ],
)
def test_zero_padding_goes_into_the_convolution(pads, settings, absorbed):
    m = Sketch()
    padded = m.Pad(m.input(1, 2, 5, 5), pads, **settings)
    graph = m.check(m.Conv(padded, m.random(3, 2, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"))
    assert work(graph)["Pad"] == (not absorbed)


def test_padding_with_another_value_stays():
    m = Sketch(18)
    assert work(m.check(m.Conv(m.Pad(m.input(1, 2, 5), [1, 1], 2.0, [-1]), m.random(3, 2, 3)))) == {
        "Pad": 1
    }


def test_matmuls_of_one_input_are_merged():
    m = Sketch()
    x = m.input(2, 3, 4)
    q, k, v = (
        m.Add(m.MatMul(x, m.random(4, 5)), m.random(5)),
        m.MatMul(x, m.random(4, 2)),
        m.MatMul(x, m.random(4, 3)),
    )
    gate = m.Relu(m.MatMul(x, m.random(4, 6)))
    assert names(m.check(m.Concat(v, gate, q, k, axis=-1))) == [
        "matmul_6x4x10_bias",
        "matmul_6x4x6_relu",
    ]


def test_float16_is_computed_as_float32_only_on_the_cpu():
    m = Sketch(dtype="float16")
    y = m.MatMul(m.Relu(m.MatMul(m.input(3, 4), m.random(4, 5))), m.random(5, 2))
    graph = m.check(y, tolerance=2e-3)
    assert (names(graph), work(graph)) == (["matmul_3x4x5_relu", "matmul_3x5x2"], {"Cast": 2})
    graph = m.check(y, target=CudaTarget(80), tolerance=2e-3)
    assert (names(graph), work(graph)) == (
        ["matmul_3x4x5_relu_float16", "matmul_3x5x2_float16"],
        {},
    )
