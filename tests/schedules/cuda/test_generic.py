"""Generic tasks in the emulator, with every way of dealing their points to threads."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from tests.cuda_harness import HOPPER, check_kernel, real_gpu, render_ptx
from tests.models import FLOAT, INT64, make_model, node, program_of
from tunecli.measure.cuda import CudaDevice
from tunecli.schedules.cuda.render import render_cuda
from tunecli.schedules.registry import space_for
from tunecli.targets.cuda.devices import matching_gpus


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


LONG_ROWS = {
    "softmax": lambda: lowered("Softmax", [3, 8201]),
    "across rows": lambda: lowered("LogSoftmax", [8195, 3], axis=0),
    "layer norm": lambda: lowered("LayerNormalization", [2, 8200], np.ones(8200, np.float32)),
    "max of all": lambda: lowered("ReduceMax", [33001], dtype=TensorProto.DOUBLE),
    "argmax": lambda: lowered("ArgMax", [5, 8193], axis=1, result=INT64),
}


def check_splits(case, target, device=None):
    (task,) = LONG_ROWS[case]()
    space = space_for(task, target)
    split = space.families["cuda_generic"].knobs["split"][-1]
    assert split > 1
    for team in (2, 64):
        config = {**space[0], "threads": 128, "team": team, "split": split}
        assert check_kernel(task, config, target, device=device)


@pytest.mark.parametrize("case", LONG_ROWS)
def test_rows_that_are_split_among_blocks_match_the_reference(case):
    check_splits(case, HOPPER)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LONG_ROWS)
def test_rows_that_are_split_among_blocks_match_the_reference_on_a_gpu(case):
    target = real_gpu()
    check_splits(case, target, CudaDevice(target, matching_gpus(target)[0]))


def test_by_default_one_long_row_is_split_and_many_short_ones_are_not():
    def grids(shape):
        (task,) = lowered("Softmax", shape)
        return render_cuda(task, space_for(task, HOPPER).defaults[0], HOPPER).launches.grids

    assert all(grid.parts >= 16 for grid in grids([1, 1 << 20]))
    assert [grid.parts for grid in grids([512, 1000])] == [1]


def test_a_reduction_counts_past_32_bits_though_its_operands_are_small():
    nodes = [node("Mul", ["a", "b"], ["c"]), node("ReduceL1", ["c"], ["y"])]
    inputs = {"a": (FLOAT, [1 << 16, 1]), "b": (FLOAT, [1, 1 << 16])}
    (step,) = program_of(make_model(nodes, inputs, {"y": (FLOAT, [1, 1])}), HOPPER).steps
    ptx = render_ptx(step.task, space_for(step.task, HOPPER).defaults[0], HOPPER)
    assert re.search(r"setp\.\w+\.[usb]64", ptx)
