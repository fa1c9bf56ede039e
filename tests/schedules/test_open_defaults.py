"""An open task's default does not lean on the size that was guessed for it."""

import pytest

from tests.graph.lowering.running import model, program_of
from tests.kernel_harness import host_targets
from tunecli.schedules.registry import space_for


@pytest.mark.parametrize("rows", [1, 50, 20_000])
def test_the_default_of_an_open_matmul_is_near_the_fixed_one(rows):
    target = host_targets()[0]
    body = "w = ConstantOfShape<value=float[1] {1}>(s) y = MatMul(x, w)"
    (task,) = program_of(model("float[n,300] x, int64[2] s = {300,500}", body)).tasks()
    space, fixed = space_for(task, target), space_for(task.at({"n": rows}), target)
    default = space.defaults[0]
    assert space.current(default) == default
    estimates = [fixed.features(config).estimate_s for config in (default, fixed.defaults[0])]
    assert estimates[0] < 1.5 * estimates[1]
