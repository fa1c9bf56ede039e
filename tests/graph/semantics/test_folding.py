import numpy as np
import onnx
import pytest

import tunecli
from tests.graph.import_harness import Sketch, run_peer

WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
CASES = {
    "average": lambda m, x: m.AveragePool(
        x, pads=[1] * 4, ceil_mode=1, count_include_pad=1, **WINDOW
    ),
    "max": lambda m, x: m.MaxPool(x, auto_pad="SAME_LOWER", **WINDOW),
    "resize": lambda m, x: m.Resize(x, "", np.float32([1, 1, 1.5, 0.7])),
}


@pytest.mark.parametrize("case", CASES)
def test_a_constant_input_does_not_change_the_answer(case, tmp_path):
    m = Sketch()
    model = m.model(m.Add(CASES[case](m, m.random(1, 2, 6, 8)), m.input(1)))
    onnx.save(model, tmp_path / "model.onnx")
    with tunecli.compile(tmp_path / "model.onnx", library=False, fallback=False) as compiled:
        (got,) = compiled.run(None, m.feeds)
    np.testing.assert_allclose(got, run_peer(model, m.feeds)[0], atol=1e-6)
