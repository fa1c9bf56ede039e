"""A decoder, spelt as exporters spell it, in the loop of examples/generate.py."""

import itertools

import numpy as np
import onnxruntime
import pytest

import tunecli
from examples.generate import greedy_tokens
from tests.graph.import_harness import Sketch
from tests.graph.precision.test_blockwise import nbits

WIDTH, HEADS, KEY_HEADS, DEPTH, VOCABULARY = 64, 4, 2, 16, 101
NAMES = ["input_ids", "attention_mask", "position_ids"]
NAMES += ["past_key_values.0.key", "past_key_values.0.value"]
NAMES += ["logits", "present.0.key", "present.0.value"]


def decoder(int4, normed=False):
    """One layer with grouped heads, a rotary embedding and a gated feed-forward block."""
    m = Sketch(opset=18)
    ids, mask, positions = (
        m.feed(np.ones((1, 1), np.int64), ("batch", length))
        for length in ("new", "past + new", "new")
    )
    past = [m.feed(m.random(1), ("batch", KEY_HEADS, "past", DEPTH)) for _ in "kv"]

    def linear(x, k, n):
        if int4:
            return m.Mul(nbits(m, x, k, n), 3 * k**-0.5)
        return m.MatMul(x, m.random(k, n) * np.float32(k**-0.5))

    def norm(x):
        if not normed:
            return x
        power = m.ReduceMean(m.Mul(x, x), [-1])
        return m.Mul(m.Div(x, m.Sqrt(m.Add(power, 1e-5))), m.random(WIDTH) + 1)

    def heads(x, count):
        split = m.Reshape(linear(x, WIDTH, count * DEPTH), [0, 0, count, DEPTH])
        return m.Transpose(split, perm=(0, 2, 1, 3))

    def rotated(x):
        first, second = (m.Slice(x, [at], [at + DEPTH // 2], [3]) for at in (0, DEPTH // 2))
        return m.Add(m.Mul(x, cos), m.Mul(m.Concat(m.Neg(second), first, axis=3), sin))

    def repeated(x):
        copies = m.Expand(m.Unsqueeze(x, [2]), [1, 1, HEADS // KEY_HEADS, 1, 1])
        return m.Reshape(copies, [0, HEADS, -1, DEPTH])

    x = m.Gather(m.random(VOCABULARY, WIDTH), ids)
    angles = m.Mul(m.Unsqueeze(m.Cast(positions, to=1), [1, 3]), np.tile(m.random(DEPTH // 2), 2))
    cos, sin = m.Cos(angles), m.Sin(angles)
    hidden = norm(x)
    keys = m.Concat(past[0], rotated(heads(hidden, KEY_HEADS)), axis=2)
    values = m.Concat(past[1], heads(hidden, KEY_HEADS), axis=2)
    old, total = (m.Gather(m.Shape(one), 2) for one in (past[0], keys))
    causal = m.LessOrEqual(m.Range(0, total, 1), m.Unsqueeze(m.Range(old, total, 1), [1]))
    seen = m.And(causal, m.Unsqueeze(m.Cast(mask, to=9), [1, 2]))
    scores = m.MatMul(rotated(heads(hidden, HEADS)), m.Transpose(repeated(keys), perm=(0, 1, 3, 2)))
    weights = m.Softmax(m.Add(m.Mul(scores, DEPTH**-0.5), m.Where(seen, 0.0, -1e30)))
    attended = m.Transpose(m.MatMul(weights, repeated(values)), perm=(0, 2, 1, 3))
    x = m.Add(x, linear(m.Reshape(attended, [0, 0, WIDTH]), WIDTH, WIDTH))
    gate = linear(hidden := norm(x), WIDTH, 96)
    x = m.Add(x, linear(m.Mul(m.Mul(gate, m.Sigmoid(gate)), linear(hidden, WIDTH, 96)), 96, WIDTH))

    model = m.model(linear(norm(x), WIDTH, VOCABULARY), keys, values)
    ends = [*model.graph.input, *model.graph.output]
    names = {end.name: name for end, name in zip(ends, NAMES, strict=True)}
    for end in ends:
        end.name = names[end.name]
    for node in model.graph.node:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]
    return model


@pytest.fixture(scope="module", params=[False, True], ids=["float32", "int4"])
def sessions(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("decoder") / "model.onnx"
    path.write_bytes(decoder(request.param).SerializeToString())
    ours = tunecli.compile(path, threads=2, library=False, fallback=False)
    return ours, onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("length", [1, 3, 70])
def test_greedy_tokens_are_onnx_runtimes(sessions, length):
    prompt = np.random.default_rng(length).integers(VOCABULARY, size=length).tolist()
    ours, theirs = (list(itertools.islice(greedy_tokens(one, prompt), 12)) for one in sessions)
    assert ours == theirs and len(set(ours)) > 1


@pytest.mark.parametrize(("past", "new"), [(0, 9), (9, 1), (65, 3), (17, 40)])
def test_a_padded_batch_goes_on_from_any_past(sessions, past, new):
    rng = np.random.default_rng(0)
    mask = (np.arange(past + new) >= np.array([[0], [2], [5]])).astype(np.int64)
    ids, positions = rng.integers(VOCABULARY, size=(3, new)), mask.cumsum(1)[:, past:]
    cache = rng.standard_normal((2, 3, KEY_HEADS, past, DEPTH), np.float32)
    feed = dict(zip(NAMES, (ids, mask, positions, *cache), strict=False))
    for got, expected in zip(*(one.run(None, feed) for one in sessions), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())


def test_one_kernel_rotates_and_appends(sessions):
    empty = np.zeros((1, KEY_HEADS, 0, DEPTH), np.float32)
    feed = dict(zip(NAMES, [np.ones((1, 2), np.int64)] * 3 + [empty] * 2, strict=False))
    steps = sessions[0].profile(feed)
    fused = [step.task for step in steps if {"Concat", "Neg", "Softmax"} & {*step.op_types}]
    assert [name.partition("_")[0] for name in fused] == ["append", "attention"]
