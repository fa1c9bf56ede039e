"""Products of two activations that need no kernel of their own."""

import pytest

from tests.graph.import_harness import Sketch, run_peer, tasks, work
from tests.graph.lowering.running import assert_same, generated
from tunecli.ops.matmul import BatchMatmul


def test_a_gated_layer_multiplies_in_its_epilogue():
    m = Sketch()
    x = m.input(5, 16)
    gate = m.MatMul(x, m.random(16, 24))
    quick_gelu = m.Mul(gate, m.Sigmoid(m.Mul(gate, 1.702)))
    y = m.Mul(quick_gelu, m.MatMul(x, m.random(16, 24)))
    graph = m.check(y)
    assert not work(graph)
    assert [task.epilogue.name for task in tasks(graph)] == ["", "silu_1.702_mul"]
    assert_same(generated(m.model(y), m.feeds), run_peer(m.model(y), m.feeds))


@pytest.mark.parametrize("after", [lambda m, y: m.Relu(y), lambda m, y: m.Add(y, m.random(24))])
def test_nothing_is_moved_ahead_of_that_product(after):
    m = Sketch()
    y = m.Mul(m.MatMul(m.input(5, 16), m.random(16, 24)), m.input(5, 24))
    assert work(m.check(after(m, y))).total() == 1


@pytest.mark.parametrize(("side", "moved"), [(10, True), (3, False)])
def test_a_channel_gate_scales_the_weights_where_they_are_the_smaller(side, moved):
    m = Sketch()
    x = m.input(2, 20, side, side)
    gated = m.Mul(m.Sigmoid(m.GlobalAveragePool(x)), x)
    y = m.Add(m.Conv(gated, m.random(6, 20, 1, 1), m.random(6)), m.input(2, 6, side, side))
    (task,) = tasks(m.check(y))
    assert isinstance(task, BatchMatmul) == moved and task.epilogue.name == "bias_add"
    assert_same(generated(m.model(y), m.feeds), run_peer(m.model(y), m.feeds))
