"""Lowered models on a GPU: calibrated scales that a call overrules, and weights in blocks."""

import numpy as np
import pytest

from tests.graph.import_harness import Sketch, run_peer
from tests.graph.loading.test_microsoft import ms
from tests.graph.lowering.running import program_of
from tests.graph.precision.test_blockwise import MICROSOFT, random_bytes
from tests.graph.precision.test_layers import Case
from tunecli.compiler.compile import compile_program
from tunecli.graph.precision.layers import Layers


def relative_error(got, wanted):
    return np.sqrt(
        np.nansum(np.square(np.float64(got) - wanted)) / np.nansum(np.square(np.float64(wanted)))
    )


def test_calibrated_convolutions_follow_inputs_unlike_the_samples(any_gpu):
    m = Sketch()
    y = m.Relu(m.Conv(m.input(2, 3, 9, 9), m.random(12, 3, 3, 3) / 5, m.random(12), pads=[1] * 4))
    case = Case(m, y := m.Conv(y, m.random(8, 6, 3, 3) / 7, group=2, strides=[2, 2]))
    proto, ((name, x),) = m.model(y), case.unseen.items()
    layers = Layers(program_of(proto, any_gpu), any_gpu)
    program = layers.program(dict.fromkeys(layers.formats, "int8"), case.calibration)
    assert [task.formats.rescaled for task in program.tasks()] == [("x",)] * 2
    holed = np.where(np.arange(x.size).reshape(x.shape) == 10, np.nan, x)
    with compile_program(program, any_gpu) as model:
        for unlike in (x, 4 * x, 1e6 * x, x / 50, holed):
            (got,), (wanted,) = model.run(None, {name: unlike}), run_peer(proto, {name: unlike})
            np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
            assert relative_error(got, wanted) < 0.06
    assert 0 < np.isnan(got).mean() < 0.2


def half(m, *shape):
    return m.random(*shape).astype(np.float16)


def test_a_float16_skip_norm_and_its_block_weights_need_no_casts(any_gpu):
    m = Sketch()

    def linear(x):
        settings = {"K": 64, "N": 64, "bits": 4, "block_size": 32, **MICROSOFT}
        return m.MatMulNBits(x, random_bytes(m, 64, 2, 16), half(m, 64, 2) / 32, **settings)

    x = m.feed(half(m, 1, 1, 64))
    y, *_, total = ms(m, "SkipSimplifiedLayerNormalization", linear(x), x, half(m, 64), outputs=4)
    m.nodes[-1].output[1:3] = "", ""
    proto = m.model(m.Add(linear(y), total))
    program = program_of(proto, any_gpu)
    assert [step.task.kind for step in program.steps] == [
        "blockwise_matmul",
        "fused_blockwise_matmul",
    ]
    with compile_program(program, any_gpu) as model:
        assert relative_error(model.run(None, m.feeds)[0], run_peer(proto, m.feeds)[0]) < 3e-3


@pytest.mark.parametrize(("name", "most"), [("int4", 0.15), ("int8_blocks", 0.015)])
def test_a_float16_model_takes_weights_in_blocks(any_gpu, name, most):
    m = Sketch()
    proto = m.model(m.MatMul(m.feed(half(m, 2, 128)), half(m, 128, 64)))
    layers = Layers(program_of(proto, any_gpu), any_gpu)
    with compile_program(layers.program(dict.fromkeys(layers.formats, name)), any_gpu) as model:
        assert model.artifact.weights.nbytes < 0.7 * 2 * 128 * 64
        assert relative_error(model.run(None, m.feeds)[0], run_peer(proto, m.feeds)[0]) < most
