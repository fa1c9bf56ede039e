"""ONNX Runtime's forms of the layers that carry a state, against ONNX Runtime."""

import numpy as np
import pytest

from tests.graph.import_harness import Sketch, check_calls
from tests.graph.loading.test_microsoft import ms


def calls(m):
    def shape(axes, length):
        return [length if axis == "length" else axis for axis in axes]

    return [
        {name: m.random(*shape(axes, length)) / 4 for name, axes in m.axes.items()}
        for length in (1, 9)
    ]


@pytest.mark.parametrize(
    ("axes", "state", "settings"),
    [
        ((2, 6, "length"), (2, 6, 3), {"activation": "silu"}),
        ((2, 6, "length"), None, {}),
        ((2, "length", 2, 3), (2, 6, 2, 3), {"channels_last": 1, "dilation": 2}),
    ],
)
def test_a_causal_convolution_goes_on_from_its_state(axes, state, settings):
    m = Sketch()
    x, past = (m.feed(m.random(1), shape) if shape else "" for shape in (axes, state))
    inputs = x, m.random(6, 1, 4), m.random(6) if state else "", past
    check_calls(m.model(*ms(m, "CausalConvWithState", *inputs, outputs=2, **settings)), calls(m))


@pytest.mark.parametrize(
    ("rule", "heads", "decays"),
    [
        ("gated_delta", (2, 2, 4), 4),
        ("gated", (4, 2, 2), 2 * 8),
        ("delta", (2, 2, 2), 2),
        ("linear", (2, 1, 2), 0),
    ],
)
def test_linear_attention_goes_on_from_its_state(rule, heads, decays):
    m = Sketch()
    widths = 8 * heads[0], 8 * heads[1], 4 * heads[2], decays, heads[2] * ("delta" in rule)
    q, k, v, decay, beta = (m.feed(m.random(1), (2, "length", n)) if n else "" for n in widths)
    past = m.feed(np.zeros((2, heads[2], 8, 4), np.float32)) if decays else ""
    settings = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    outputs = ms(m, "LinearAttention", q, k, v, past, decay, beta, outputs=2, **settings)
    check_calls(m.model(*outputs), calls(m))
