"""A whole model with open sizes, whose inputs and outputs end at unmapped pages."""

from functools import cache

import numpy as np
import pytest

from tests import models
from tests.models import FLOAT, assert_close, expected_outputs, node
from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError
from tunecli.measure.buffers import GuardedBuffer
from tunecli.targets.cpu.host import host_target
from tunecli.workloads.resolve import load_program


def pixels_attend():
    """A convolution, and attention between its pixels."""
    return models.make_model(
        [
            node("Conv", ["image", "filters"], ["maps"], pads=[1, 1, 1, 1]),
            node("Reshape", ["maps", "flat"], ["keys"]),
            node("Transpose", ["keys"], ["tokens"], perm=[0, 2, 1]),
            node("MatMul", ["tokens", "keys"], ["scores"]),
            node("Softmax", ["scores"], ["weights"]),
            node("MatMul", ["weights", "tokens"], ["mixed"]),
            node("MatMul", ["mixed", "classes"], ["y"]),
        ],
        {"image": (FLOAT, ["batch", 3, "height", "width"])},
        {"y": (FLOAT, ["batch", "pixels", 5])},
        filters=(10, 3, 3, 3),
        flat=np.array([0, 10, -1]),
        classes=(10, 5),
    )


@cache
def compiled():
    target, source = host_target(2), pixels_attend().SerializeToString()
    program = load_program(source, None, {"width": "1..70"}, target, open_axes=True)
    return compile_program(program, target, fallback=False)


def test_every_size_stays_within_its_arrays():
    rng = np.random.default_rng(0)
    widths = [*range(1, 19), 31, 32, 33, 47, 48, 49, 63, 64, 65, 70]
    for batch, height, width in [(1 + at % 2, 1 + at % 3, one) for at, one in enumerate(widths)]:
        image = rng.standard_normal((batch, 3, height, width), np.float32)
        fenced = GuardedBuffer.holding(image, tight=True)
        y = GuardedBuffer((batch, height * width, 5), "float32", writable=True, tight=True)
        outputs = compiled().run(None, {"image": fenced.array}, outputs={"y": y.array})
        assert_close(outputs, expected_outputs(pixels_attend(), {"image": image}))
        assert y.damage("y") is None and fenced.damage("image") is None


def test_an_empty_batch_gives_an_empty_output():
    (y,) = compiled().run(None, {"image": np.zeros((0, 3, 2, 4), np.float32)})
    assert y.shape == (0, 8, 5)


def test_open_axes_have_the_files_names_and_a_size_out_of_range_is_refused():
    model = compiled()
    assert [one.shape for one in model.get_inputs() + model.get_outputs()] == [
        ["batch", 3, "height", "width"],
        ["batch", "pixels", 5],
    ]
    with pytest.raises(InputError, match=r"axis 3 of input 'image' .width. is 71 .* from 1 to 70"):
        model.run(None, {"image": np.zeros((1, 3, 2, 71), np.float32)})
