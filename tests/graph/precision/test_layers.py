from functools import cache, partial

import msgspec
import numpy as np
import pytest
from onnx import numpy_helper

from tests.graph.import_harness import Sketch
from tests.graph.lowering.running import model, program_of, sample
from tests.kernel_harness import host_targets
from tunecli.compiler.compile import compile_program
from tunecli.graph.precision.calibration import Statistics
from tunecli.graph.precision.layers import SWITCHES, Layers
from tunecli.ops.narrow import Narrow
from tunecli.targets.products import paying_formats
from tunecli.targets.target import CpuTarget
from tunecli.tuning.precision.choice import calibrate
from tunecli.workloads.samples.sources import Sample

HOST = host_targets()[0]


def run(program, feeds):
    with compile_program(program, HOST) as built:
        return [dict(zip(program.outputs, built.run(None, feed), strict=True)) for feed in feeds]


class Case:
    def __init__(self, m, y, offset=0.0):
        self.program, self.output = program_of(m.model(y)), y
        self.layers = Layers(self.program, HOST)
        ((name, x),) = m.feeds.items()
        *seen, self.unseen = ({name: m.random(*x.shape) + offset} for _ in range(5))
        observer = self.layers.observer()
        for feed, outputs in zip(seen, run(self.layers.observed(), seen), strict=True):
            observer.add(outputs, feed)
        stored = msgspec.json.encode(observer.calibration())
        self.calibration = msgspec.json.decode(stored, type=dict[str, Statistics])
        self.expected = run(self.program, [self.unseen])[0][y]

    def everywhere(self, precision, calibrated=True):
        chosen = dict.fromkeys(self.layers.formats, precision)
        return self.layers.program(chosen, self.calibration if calibrated else {})

    def error(self, program):
        got = run(program, [self.unseen])[0][self.output]
        return np.linalg.norm(got - self.expected) / np.linalg.norm(self.expected)


@cache
def convolutions():
    m = Sketch()
    x = m.Relu(m.Conv(m.input(1, 3, 64, 64), m.random(8, 3, 3, 3) / 5, m.random(8), pads=[1] * 4))
    y = m.Relu(m.Conv(x, m.random(32, 8, 1, 1) / 3))
    y = m.Relu(m.Conv(y, m.random(32, 1, 3, 3) / 3, m.random(32), pads=[1] * 4, group=32))
    return Case(m, m.Add(m.Conv(y, m.random(8, 32, 1, 1) / 6), x))


@pytest.mark.parametrize(
    ("precision", "stored", "most"),
    [("int8", "uint8", 0.03), ("int16", "uint16", 0.003), ("bfloat16", "bfloat16", 0.008)],
)
def test_activations_stay_narrow_between_convolutions(precision, stored, most):
    case = convolutions()
    assert [task.kind for task in case.program.tasks()] == ["conv", "separable"]
    program = case.everywhere(precision)
    formats = [step.task.formats for step in program.steps if isinstance(step.task, Narrow)]
    assert [one.x for one in formats] == ["float32", stored, stored, stored]
    assert formats[-1].residual == stored and formats[-1].y == "float32"
    assert 0 < case.error(program) < most


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.06), ("int16", 0.003)])
def test_calibrated_convolutions_follow_inputs_unlike_the_samples(precision, most):
    case = convolutions()
    ((name, x),) = case.unseen.items()
    holed = np.where(np.arange(x.size).reshape(x.shape) == 1234, np.nan, x)
    feeds = [{name: unlike} for unlike in (4 * x, x, 1e6 * x, x / 50, x - 9, holed, x)]
    outputs = run(case.everywhere(precision), feeds)
    for got, wanted in zip(outputs, run(case.program, feeds), strict=True):
        got, wanted = got[case.output], wanted[case.output]
        np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
        assert np.nansum(np.square(got - wanted)) < most**2 * np.nansum(np.square(wanted))
    np.testing.assert_array_equal(outputs[1][case.output], outputs[-1][case.output])


def test_an_infinity_reaches_a_calibrated_convolutions_output_as_a_nan_does():
    case = convolutions()
    ((name, x),) = case.unseen.items()
    hole = np.arange(x.size).reshape(x.shape) == 1234
    feeds = [{name: np.where(hole, lost, x)} for lost in (np.nan, np.inf, -np.inf)]
    first, *others = (output[case.output] for output in run(case.everywhere("int8"), feeds))
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_without_samples_a_convolution_finds_its_scale_as_it_runs():
    case = convolutions()
    assert 0 < case.error(case.everywhere("int8", calibrated=False)) < 0.03


def test_choosing_nothing_changes_nothing():
    case = convolutions()
    assert case.layers.program({}).steps == case.everywhere("float32").steps == case.program.steps


def test_a_gate_between_layers_that_arrived_quantised_is_not_rounded():
    m = Sketch()
    codes, scale, zero = m.DynamicQuantizeLinear(m.input(3, 8), outputs=3)
    sums = (m.MatMulInteger(codes, np.int8(m.random(8, 8) * 9), zero) for _ in "ab")
    program = program_of(m.model(m.Mul(*(m.Mul(m.Cast(one, to=1), scale) for one in sums))))
    assert [task.epilogue.residual for task in program.tasks()] == ["none", "times"]
    assert Layers(program, HOST).program({}).steps == program.steps


def test_an_input_switches_single_layers_to_a_format():
    case = convolutions()
    program, count = case.layers.switched("int8", case.calibration), len(case.layers.steps)
    feeds = [case.unseen | {SWITCHES: np.arange(count) == on} for on in (-1, count - 1)]
    off, on = (outputs[case.output] for outputs in run(program, feeds))
    assert np.array_equal(off, case.expected)
    assert 0 < np.linalg.norm(on - off) / np.linalg.norm(off) < 0.03


def test_layers_in_branches_and_loops_are_calibrated_only_on_calls_that_run_them():
    body = """
        a = If(c) <then_branch = g() => (p) { [hot] h = MatMul(x, w)  [next] p = MatMul(h, w) },
                   else_branch = f() => (q) { s = Neg(x)  [cold] q = MatMul(s, w) }>
        y = Loop(trips, yes, a) <body = b(int64 i, bool go, v) => (more, u) {
            more = Identity(go)
            [looped] t = MatMul(v, w)
            u = Tanh(t)
        }>"""
    proto = model("bool c, int64 trips, float[n,32] x, bool yes = {1}", body)
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((32, 32), np.float32) / 6
    proto.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    program = program_of(proto)
    layers = Layers(program, HOST)
    assert list(layers.formats) == ["hot", "next", "cold", "looped"]
    feeds = [
        sample(proto, n=20 + c) | {"c": np.array(c), "trips": np.array(2)} for c in (True, False)
    ]
    build = partial(compile_program, target=HOST)
    assert calibrate(layers, [Sample("", feeds[0])], build).keys() == {
        "hot/0", "next/0", "looped/0",
    }  # fmt: skip
    calibration = calibrate(layers, [Sample("", feed) for feed in feeds], build)
    lowered = layers.program(dict.fromkeys(layers.formats, "int8"), calibration)
    assert {task.precision for task in lowered.tasks()} == {"int8"}
    for got, expected in zip(run(lowered, feeds), run(program, feeds), strict=True):
        assert (
            1e-4 < np.linalg.norm(got["y"] - expected["y"]) / np.linalg.norm(expected["y"]) < 0.06
        )


@cache
def offset_matmul():
    """As in a transformer, one channel is a large constant that the bias takes away again."""
    m, offset = Sketch(), np.float32(np.arange(96) == 5) * 200
    weight = m.random(96, 40)
    return Case(m, m.Sub(m.MatMul(m.input(16, 96), weight), offset @ weight), offset)


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.03), ("int16", 3e-4)])
def test_calibration_keeps_a_large_channel_from_drowning_the_rest(precision, most):
    case = offset_matmul()
    blind = case.error(case.everywhere(precision, calibrated=False))
    assert case.error(case.everywhere(precision)) < min(most, blind / 5)


def test_int4_weights():
    m = Sketch()
    case = Case(m, m.MatMul(m.input(3, 70), m.random(70, 20)))
    assert 0.03 < case.error(case.everywhere("int4")) < 0.12


def test_a_weight_that_is_not_finite_stays_in_float32():
    m = Sketch()
    y = m.MatMul(m.input(3, 8), np.where(np.eye(8), np.inf, m.random(8, 8)).astype(np.float32))
    assert not Layers(program_of(m.model(y)), HOST).formats


@pytest.mark.parametrize(
    ("features", "formats"),
    [
        (("avx", "avx2", "fma"), {"int16", "int8"}),
        (("avx512f", "avx512bw", "avx512vnni", "avx512bf16"), {"bfloat16", "int16", "int8"}),
        (("neon",), set()),
        (("neon", "dotprod"), {"int8"}),
    ],
)
def test_only_formats_with_an_instruction_pay(features, formats):
    assert set(paying_formats(CpuTarget("", "", features, 1))) == {*formats, "int4"}
