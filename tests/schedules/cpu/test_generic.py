import re

import numpy as np
import pytest

from tests.graph.lowering.running import model, program_of
from tests.kernel_harness import assert_matches_reference, host_targets, random_config
from tunecli.ops.codec import decode_task, encode_task
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import render_cpu
from tunecli.targets.cpu.compile import compile_assembly
from tunecli.targets.target import CpuTarget

LAST = "t = Transpose<perm=[0,3,1,2]>(x) u = {} y = Transpose<perm=[0,2,3,1]>(u)"
HEAVY = [
    ("float[683,197] x", "y = Softmax(x)"),
    ("float[3,21,2111] x", "y = LogSoftmax<axis=1>(x)"),
    ("float[1021,131] x, float[131] s", "y = LayerNormalization(x, s, s)"),
    ("float[1,83,79,37] x", LAST.format("MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(t)")),
    (
        "float[1,37,83,79] x",
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    ),
]


def task_of(inputs, body):
    (step,) = program_of(model(inputs, body)).steps
    return step.task


@pytest.mark.parametrize("case", HEAVY, ids=lambda case: case[0])
def test_random_configs_of_tunable_tasks(case):
    task = task_of(*case)
    assert task.tunable
    for seed, target in enumerate(host_targets() * 2):
        assert_matches_reference(task, random_config(task, target, "generic", seed), target)


def test_a_small_task_is_not_tuned():
    assert not task_of("float[4,19] x", "y = Softmax(x)").tunable


@pytest.mark.parametrize("kind", ["float", "float16", "double"])
@pytest.mark.parametrize("shape", ["2,531", "531,2", "3,37", "5,9", "33,17", "16,600", "8,4"])
def test_transposes_stay_inside_their_buffers(shape, kind):
    task = task_of(f"{kind}[{shape}] x", "y = Transpose(x)")
    for target in host_targets():
        assert_matches_reference(task, space_for(task, target).defaults[0], target, tolerance=0)


@pytest.mark.parametrize("case", [*HEAVY[:4], ("float[9,4] x, int64[3] i", "y = Gather(x, i)")])
def test_a_task_survives_the_log(case):
    task = task_of(*case)
    decoded = decode_task(encode_task(task))
    assert (decoded, decoded.name, hash(decoded)) == (task, task.name, hash(task))


def test_infinities_and_signed_zeros_tell_tasks_apart():
    numbers = ("0.0", "-0.0", "inf", "-inf")
    tasks = [task_of(f"float[5] x, float c = {{{number}}}", "y = Min(x, c)") for number in numbers]
    assert len({decode_task(encode_task(task)) for task in tasks}) == len(numbers)


EVERY_FUNCTION = """
a = Exp(x) b = Log(a) c = Tanh(b) d = Erf(c) e = Sin(d) f = Atan(e) g = Pow(f, x)
h = Mod<fmod=1>(g, x) i = Floor(h) j = Round(i) k = Sqrt(j)
l = Cast<to=10>(k) m = Cast<to=7>(l) y = Cast<to=10>(m)
"""


@pytest.mark.parametrize("kind", ["float16", "double"])
@pytest.mark.parametrize(
    "target",
    [
        CpuTarget("x86_64-unknown-linux-gnu", "x86-64", ("sse2",), 1),
        CpuTarget("x86_64-unknown-linux-gnu", "haswell", ("avx", "avx2", "fma", "f16c"), 1),
        CpuTarget("aarch64-unknown-linux-gnu", "cortex-a53", ("neon",), 1),
    ],
    ids=lambda target: target.cpu,
)
def test_kernels_need_no_symbol_at_all(target, kind):
    for step in program_of(model(f"{kind}[19] x", EVERY_FUNCTION), target).steps:
        source = render_cpu(step.task, space_for(step.task, target).defaults[0], target)
        assembly = compile_assembly(target, source.text)
        assert not re.findall(r"^\s*(?:callq?|jmp|bl?)\s+([A-Za-z_]\S*)", assembly, re.MULTILINE)


def test_the_reference_reports_a_bad_index():
    task = task_of("float[9,4] x, int64[3] i", "y = Gather(x, i)")
    indices, data = sorted(task.inputs, key=lambda operand: operand.size)
    for index, fault in ((-9, 0), (9, 1)):
        inputs = {data.name: np.zeros(36, np.float32), indices.name: np.array([0, index, 8])}
        assert task.reference(inputs)["fault"] == fault
