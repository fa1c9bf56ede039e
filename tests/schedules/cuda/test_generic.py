"""Generic tasks in the emulator, with every way of dealing their points to threads."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.cuda_harness import HOPPER, check_kernel
from tests.deploy.models import FLOAT, INT64, make_model, node, program_of
from tunecli.schedules.registry import space_for


def lowered(op_type, shape, *constants, dtype=FLOAT, result=None, **attributes):
    weights = {f"c{number}": np.asarray(value) for number, value in enumerate(constants)}
    nodes = [node(op_type, ["x", *weights], ["y"], **attributes)]
    proto = make_model(nodes, {"x": (dtype, shape)}, {"y": (result or dtype, None)}, **weights)
    return [step.task for step in program_of(proto, HOPPER).steps]


CASES = {
    "softmax along rows": lambda: lowered("Softmax", [5, 131]),
    "softmax across rows": lambda: lowered("Softmax", [2, 67, 11], axis=1),
    "half softmax": lambda: lowered("Softmax", [3, 70], dtype=TensorProto.FLOAT16),
    "layer norm": lambda: lowered("LayerNormalization", [7, 300], np.ones(300, np.float32)),
    "double sum of all": lambda: lowered("ReduceSum", [9, 61], dtype=TensorProto.DOUBLE),
    "argmax": lambda: lowered("ArgMax", [6, 77], axis=1, result=INT64),
    "pool": lambda: lowered("MaxPool", [1, 6, 9, 9], kernel_shape=[3, 3], pads=[1] * 4),
    "scan": lambda: lowered("CumSum", [5, 33], 1),
    "pad": lambda: lowered("Pad", [3, 6], [1, 1, 0, 1]),
    "scatter": lambda: lowered("ScatterND", [4, 8], [[2], [0]], np.ones((2, 8), np.float32)),
    "concat": lambda: lowered("Concat", [70, 8], np.ones((70, 4), np.float32), axis=1),
    "transpose": lambda: lowered("Transpose", [12, 20]),
}


@pytest.mark.parametrize("case", CASES)
def test_teams_and_vectors_match_the_reference(case):
    for task in CASES[case]():
        space = space_for(task, HOPPER)
        knobs = space.families["cuda_generic"].knobs
        teams = {1, knobs["team"][len(knobs["team"]) // 3], knobs["team"][-1]}
        for team in teams:
            config = {**space[0], "threads": 128, "team": team, "unroll": knobs["unroll"][-1]}
            assert check_kernel(task, config, HOPPER)
