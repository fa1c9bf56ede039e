import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.graph.import_harness import Sketch, interpret, tasks, work
from tunecli.graph.loading.load import load_graph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(m, op_type, whole, lengths="", **settings):
    ways, rows = 1 + (settings.get("direction") == "bidirectional"), 3 * GATES[op_type]
    inputs = [m.input(4, 2, 5), m.random(ways, rows, 5) / 2, m.random(ways, rows, 3) / 2]
    if whole:
        inputs += [m.random(ways, 2 * rows), lengths, m.input(ways, 2, 3)]
        inputs += [m.input(ways, 2, 3), m.random(ways, 9)] if op_type == "LSTM" else []
    return getattr(m, op_type)(*inputs, hidden_size=3, outputs=2 + (op_type == "LSTM"), **settings)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "settings"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})],
)
def test_a_recurrence_becomes_matmuls(op_type, settings, direction, whole):
    m = Sketch()
    graph = m.check(*recurrent(m, op_type, whole, direction=direction, **settings))
    assert tasks(graph)
    assert op_type not in work(graph)


def test_each_direction_has_its_own_activation():
    m = Sketch()
    m.check(*recurrent(m, "RNN", True, direction="bidirectional", activations=["Relu", "Tanh"]))


def test_the_batch_may_come_first():
    m = Sketch()
    model = m.model(*recurrent(m, "LSTM", False, layout=1))
    expected = ReferenceEvaluator(model).run(None, m.feeds)
    for got, wanted in zip(interpret(load_graph(model), m.feeds), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize("op_type", GATES)
def test_sequences_of_unequal_length_and_clipped_gates(op_type):
    m = Sketch()
    lengths = m.feed(np.int32([4, 2]))
    m.check(*recurrent(m, op_type, True, lengths, direction="bidirectional", clip=0.5))


def test_coupled_gates_and_activations_with_parameters():
    m = Sketch()
    functions = {
        "activations": ["HardSigmoid", "Tanh", "LeakyRelu"],
        "activation_alpha": [0.3, 0.1],
    }
    m.check(*recurrent(m, "LSTM", True, input_forget=1, activation_beta=[0.4], **functions))
