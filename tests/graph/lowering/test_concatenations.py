"""A pointwise convolution reads the parts of a concatenation where they lie."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, compiled, model, program_of, sample
from tests.kernel_harness import assert_matches_reference, host_targets
from tunecli.compiler.compile import compile_program
from tunecli.graph.precision.layers import Layers
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.epilogue import Epilogue
from tunecli.schedules.registry import space_for


def block(parts):
    body = f"""
        wide = Conv(x, first)
        a, b = Split<axis=1, num_outputs=2>(wide)
        c = Conv(x, second)
        d = Relu(b)
        joined = Concat<axis=1>({parts})
        [fuse] z = Conv(joined, last)
        y = Tanh(z)"""
    proto, rng = model("float[n,8,h,5] x", body), np.random.default_rng(0)
    for name, shape in {"first": (32, 8), "second": (32, 8), "last": (19, 64)}.items():
        weight = rng.normal(0, 0.2, (*shape, 1, 1)).astype("f")
        proto.graph.initializer.append(numpy_helper.from_array(weight, name))
    return proto


@pytest.mark.parametrize(("parts", "computed"), [("b, c, a", 0), ("a, d, c", 1)])
def test_only_the_parts_that_are_computed_take_a_kernel(parts, computed):
    proto = block(parts)
    kinds = [step.task.kind for step in program_of(proto).kernels()]
    assert kinds[1:-1] == ["conv", "conv", *["generic"] * computed, "concat_matmul"]
    with compiled(proto) as runnable:
        for feed in (sample(proto, n=1, h=1), sample(proto, n=3, h=13)):
            assert_same(runnable.run(None, feed), run_peer(proto, feed))


def test_the_layer_can_still_be_narrowed():
    proto, target = block("a, d, c"), host_targets()[0]
    program = Layers(program_of(proto), target).program({"fuse": "int16"})
    assert "int16" in [step.task.precision for step in program.kernels()]
    feed = sample(proto, n=2, h=3)
    (y,) = compile_program(program, target).run(None, feed)
    np.testing.assert_allclose(y, run_peer(proto, feed)[0], atol=2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_any_config_matches_the_reference(seed):
    task = ConcatMatmul(37, (48, 96, 48), (50, 96, 144), 41, Epilogue(True, "after", "relu"))
    target, rng = host_targets()[seed % len(host_targets())], np.random.default_rng(seed)
    space = space_for(task, target)
    while space.rejects(config := space.sample(rng)):
        pass
    assert_matches_reference(task, config, target)
