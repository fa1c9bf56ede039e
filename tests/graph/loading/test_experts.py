"""MoE and QMoE against ONNX Runtime, and the kernel that multiplies by the picked experts."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graph.import_harness import Sketch, assert_close, compiled, run_peer
from tests.graph.loading.test_microsoft import ms
from tests.kernel_harness import assert_matches_reference, host_targets, random_config
from tunecli.compiler.compile import compile_program
from tunecli.errors import ModelError
from tunecli.graph.loading.load import load_graph
from tunecli.graph.passes import experts as expansion
from tunecli.graph.pipeline import prepare
from tunecli.ops.codec import decode_task, encode_task
from tunecli.ops.grouped_matmul import Codes, GroupedMatmul
from tunecli.sizes import Symbol

EXPERTS, WIDTH, HIDDEN = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def mixture(bits=0, block=0, zero_points=False, shares=False, dtype="float32", **settings):
    m = Sketch(dtype=dtype)
    inputs = [m.feed(m.random(1), (1, "tokens", WIDTH)), m.feed(m.random(1), ("tokens", EXPERTS))]
    tables = []

    def codes(*shape):
        return m.rng.integers(256, size=(*shape[:-1], -(-shape[-1] * bits // 8)), dtype=np.uint8)

    for n, k in ((HIDDEN * (1 + ("swiglu_fusion" in settings)), WIDTH), (WIDTH, HIDDEN)):
        table = (EXPERTS, n, k // block) if block else (EXPERTS, n)
        if bits:
            inputs += [codes(EXPERTS, n, k), np.abs(m.random(*table)) / 2 ** (bits + 1)]
            tables.append(codes(*table) if zero_points else "")
        else:
            inputs.append(m.random(EXPERTS, n, k) / 8)
        inputs.append(m.random(EXPERTS, n))
    if bits:
        inputs += ["", "", "", *tables, "", m.Abs(m.Cos(inputs[1])) if shares else ""]
        settings |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    model = m.model(ms(m, "QMoE" if bits else "MoE", *inputs, **{"k": 2} | settings))
    calls = [{"x0": m.random(1, rows, WIDTH), "x1": m.random(rows, EXPERTS)} for rows in (1, 150)]
    return model, calls


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"activation_type": "gelu", "k": 3}, 2e-5),
        (GPT_OSS | {"normalize_routing_weights": 1}, 2e-5),
        ({"bits": 8, "zero_points": True, "activation_type": "silu", "k": 1}, 2e-5),
        (GPT_OSS | {"bits": 4, "block": 32, "zero_points": True}, 2e-5),
        ({"bits": 4, "zero_points": True, "shares": True, "normalize_routing_weights": 1}, 2e-5),
        (SWIGLU | {"bits": 4, "block": 32, "accuracy_level": 4, "dtype": "float16"}, 2e-2),
    ],
)
def test_a_token_and_a_prompt_get_onnx_runtimes_answers(settings, tolerance):
    model, calls = mixture(**settings)
    with compiled(model) as ours:
        for feed in calls:
            assert_close(ours.run(None, feed), run_peer(model, feed), tolerance)
        # An expert that was copied for each of the typical call's tokens would take far more.
        assert ours.artifact.plan.arena_bytes < 1 << 20
        assert ours.artifact.weights.size < 1.5 * model.ByteSize()


def test_a_target_without_the_kernel_gathers_the_weights_as_it_multiplies(monkeypatch):
    monkeypatch.setattr(expansion, "has_template", lambda *_: False)
    model, (feed, _) = mixture(bits=4, block=32)
    program = prepare(load_graph(model, open_axes=True), host_targets()[0])
    assert {step.task.kind for step in program.kernels()} == {"generic"}
    ours = compile_program(program, replace(host_targets()[0], threads=1))
    assert ours.artifact.plan.arena_bytes < 1 << 20
    assert_close(ours.run(None, feed), run_peer(model, feed))


def test_more_picks_than_experts_are_refused():
    with pytest.raises(ModelError, match="k must be from 1"):
        load_graph(mixture(k=6)[0], open_axes=True)


@pytest.mark.parametrize(
    "weights",
    [{"storage": "bfloat16"}, {"codes": Codes(4, 32, True)}, {"codes": Codes(8, 16, False, True)}],
)
def test_the_kernel_is_right_at_any_edge(weights):
    task = GroupedMatmul(Symbol("rows", 0, 99, 8).size, 2, 46, 21, 3, bias=True, **weights)
    assert decode_task(encode_task(task)) == task
    target = host_targets()[-1 if "codes" in weights else 0]
    config = random_config(task, target, "grouped", 1)
    for rows in (0, 1, 7, 99):
        assert_matches_reference(task, config, target, at={"rows": rows})
