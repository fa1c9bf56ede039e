import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.graph.import_harness import CPU, checked, tasks, work
from tunecli.errors import ModelError, UsageError
from tunecli.graph.pipeline import optimise, prepare
from tunecli.targets.target import CudaTarget
from tunecli.workloads.builtin import builtin_network
from tunecli.workloads.operator_spec import is_spec, parse_spec, spec_graph, spec_network


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" MatMul : M = 3, k=5  n=7,", "matmul_3x5x7"),
        ("batch_matmul:b=2,m=3,k=5,n=7", "batch_matmul_2x3x5x7"),
        ("conv1d:w=9,ci=6,co=8,k=3,dilation=2", "conv1d_9x6_to8_k3_d2"),
        ("conv2d:n=2,h=6,w=7,ci=6,co=6,kh=1,kw=3,stride=2,pad=1,groups=3", None),
        ("conv3d:d=3,h=4,w=5,ci=5,co=3,k=2,dtype=FP32", "conv3d_3x4x5x5_to3_k2"),
    ],
)
def test_a_spec_is_a_model_of_its_one_task(text, name):
    spec, graph = parse_spec(text), spec_graph(text, CPU)
    rng = np.random.default_rng(0)
    feeds = {value: rng.random(graph.shape(value), np.float32) for value in graph.inputs}
    assert tasks(checked(spec_network(spec).model(), feeds)) == [spec.task]
    assert prepare(graph, CPU).tasks() == {spec.task: 1}
    assert name in (None, spec.task.name)
    assert parse_spec(str(spec)) == spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmull:m=1,k=1,n=1", "Did you mean 'matmul'"),
        ("matmul", "needs m, k, n"),
        ("matmul:m=1,k=2", "needs n"),
        ("matmul:m=1,k=2,n=0", "n must be a whole number of at least 1"),
        ("matmul:m=1,k=2,n=1e3", "'1e3'"),
        ("matmul:m=1,m=2", "twice"),
        ("matmul:m=1,k,n=2", "NAME=VALUE"),
        ("matmul:m=1,k=1,n=1,dtype=int8", "float32 or float16"),
        ("matmul:m=1,k=1,n=1,dtype=float16", "--target cuda"),
        ("conv2d:h=5,w=5,ci=4,co=4,k=3,strides=1", "Did you mean 'stride'"),
        ("conv2d:h=5,w=5,ci=4,co=4,k=3,kh=1", "either k or kh"),
        ("conv2d:h=5,w=5,ci=4,co=6,k=3,groups=4", "must divide"),
        ("conv2d:h=5,w=5,ci=4,co=4,k=3,dilation=3", "spans 7"),
    ],
)
def test_a_bad_spec_names_its_fault(text, message):
    assert is_spec(text)
    with pytest.raises(UsageError, match=message):
        spec_graph(text, CPU)


@pytest.mark.parametrize("text", ["model.onnx", "resnet18", "C:\\nets\\a.onnx", "runs/a:b=1.onnx"])
def test_a_path_is_no_spec(text):
    assert not is_spec(text)


def test_cuda_has_float16():
    target = CudaTarget(80)
    graph = spec_graph("matmul:m=2,k=3,n=4,dtype=float16", target)
    assert [task.name for task in tasks(optimise(graph, target))] == ["matmul_2x3x4_float16"]


def test_a_huge_spec_is_refused_before_its_weight_is_made():
    with pytest.raises(ModelError, match="too large for memory"):
        spec_graph("matmul:m=1,k=3000000,n=3000000", CPU)


WORDS = [
    "m",
    "k",
    "n",
    "h",
    "w",
    "ci",
    "co",
    "pad",
    "dtype",
    "=",
    "=",
    ",",
    " ",
    ":",
    "0",
    "3",
    "-",
]


@given(
    st.sampled_from(["matmul:", "conv2d:", ""]),
    st.lists(st.sampled_from(WORDS) | st.text(max_size=2)),
)
def test_any_text_gives_a_spec_or_a_clear_error(start, words):
    with contextlib.suppress(UsageError):
        assert parse_spec(start + "".join(words)).task.flops > 0


def test_a_valid_spec_with_a_few_values_changed_gives_a_spec_or_a_clear_error():
    rng, parsed = np.random.default_rng(0), 0
    valid = {
        "matmul": {"m": 4, "k": 8, "n": 16},
        "conv2d": {"h": 9, "w": 9, "ci": 4, "co": 8, "k": 3, "stride": 1, "pad": 1, "groups": 2},
    }
    values = ["0", "1", "2", "7", "-1", " 3", "3x3", "1e3", "", "x", "9" * 30, "\u0663", "2.5"]
    for _ in range(300):
        for kind, sizes in valid.items():
            changed = {key: rng.choice(values) for key in rng.choice(list(sizes), 2)}
            text = ",".join(f"{key}={value}" for key, value in (sizes | changed).items())
            with contextlib.suppress(UsageError):
                assert parse_spec(f"{kind}:{text}").task.flops > 0
                parsed += 1
    assert 30 < parsed < 570


def test_the_built_in_resnet18_is_the_usual_network():
    graph = optimise(builtin_network("ResNet18").graph(), CPU)
    assert len(tasks(graph)) == 21
    assert sum(task.flops for task in tasks(graph)) == 2 * 1_814_073_344
    assert work(graph) == {"MaxPool": 1, "GlobalAveragePool": 1}
    with pytest.raises(UsageError, match="Did you mean 'resnet18'"):
        builtin_network("resnet-18").graph()
