"""A decoder on a GPU: ONNX Runtime's tokens, from few launches and a cache that stays there."""

import itertools

import numpy as np
import onnxruntime
import pytest

from examples.benchmarks.cuda_launches import host_steps, launches
from examples.generate import greedy_tokens
from tests.cuda_harness import AMPERE, doubled_driver, doubled_everywhere, real_gpu
from tests.graph.import_harness import Sketch, assert_close, run_peer
from tests.graph.loading.test_grouped_attention import grouped
from tests.graph.loading.test_microsoft import ms
from tests.graph.precision.test_blockwise import nbits
from tests.runtime.test_kept_cache import DECODER, in_place, step
from tests.test_decoding import VOCABULARY, decoder
from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.targets.cuda.devices import detect_target

PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=62).tolist()


def on_gpu(proto, target):
    return compile_program(prepare(load_graph(proto, open_axes=True), target), target)


def tokens_of(model, proto, count):
    """The rest of the tokens, after some that are held to ONNX Runtime's."""
    ours = greedy_tokens(model, PROMPT)
    theirs = greedy_tokens(onnxruntime.InferenceSession(proto.SerializeToString()), PROMPT)
    first, expected = ([*itertools.islice(own, count)] for own in (ours, theirs))
    assert first == expected and len(set(first)) > 1
    return ours


@pytest.mark.gpu
@pytest.mark.parametrize("int4", [False, True], ids=["float32", "int4"])
def test_greedy_tokens_are_onnx_runtimes_on_a_gpu(int4):
    proto = decoder(int4, normed=True)
    with on_gpu(proto, real_gpu()) as model:
        tokens_of(model, proto, 100)


def test_onnx_runtimes_tokens_come_from_one_graph_that_is_sent_no_past(tmp_path):
    proto = decoder(int4=True, normed=True)
    with doubled_driver(tmp_path) as driver, on_gpu(proto, AMPERE) as model:
        tokens = tokens_of(model, proto, 8)
        driver.calls.clear()
        driver.launched.clear()
        driver.uploaded_bytes = 0
        next(tokens)
        calls = [name for name in driver.calls if not name.startswith(("cuCtx", "cuMemcpy"))]
    assert calls == ["cuGraphLaunch", "cuStreamSynchronize", "cuStreamSynchronize"]
    assert driver.uploaded_bytes < 1000
    plan = model.artifact.plan
    tasks = [plan.kernels[call.kernel].task.split("_")[0] for call in plan.stages[0].calls]
    # The attention takes two launches, and every other kernel takes one.
    assert len(driver.launched) == len(tasks) + 1
    assert tasks[-4:] == ["blockwise", "fused", "blockwise", "fused"] and "append" in tasks


def optimised_decoder(layers, width=128):
    """In the operators of `com.microsoft`."""
    m = Sketch()
    x = m.Gather(m.random(VOCABULARY, width), m.feed(np.int64([[1]]), ("batch", "new")))
    mask = m.feed(np.int64([[1]]), ("batch", "total"))
    lengths = m.Sub(m.ReduceSum(mask, [1]), 1), m.Gather(m.Shape(mask), 1)
    shared = [m.Cast(length, to=6) for length in lengths]
    shared += [m.constant(m.random(512, 16)) for _ in ("cos", "sin")]

    def added(x, y):
        results = ms(m, "SkipSimplifiedLayerNormalization", x, y, m.random(width), outputs=4)
        m.nodes[-1].output[1:3] = "", ""
        return results[0], results[3]

    hidden, presents = m.SimplifiedLayerNormalization(x, m.random(width)), []
    for _ in range(layers):
        inputs = [nbits(m, hidden, width, n) for n in (width, 64, 64)]
        inputs += [m.feed(m.random(1), ("batch", 2, "past", 32)) for _ in "kv"]
        heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
        attended, *present = ms(m, "GroupQueryAttention", *inputs, *shared, **heads)
        hidden, x = added(x, nbits(m, attended, width, width))
        gate, up = (nbits(m, hidden, width, 256) for _ in range(2))
        hidden, x = added(x, nbits(m, m.Mul(m.Mul(gate, m.Sigmoid(gate)), up), 256, width))
        presents += present
    return m.model(nbits(m, hidden, width, VOCABULARY), *presents)


def test_a_layer_takes_seven_launches_for_a_token():
    plans = [on_gpu(optimised_decoder(layers), AMPERE).artifact.plan for layers in (2, 3)]
    fewer, more = (launches(plan, {"past": 256, "total": 257}).total() for plan in plans)
    assert more - fewer == 7 and not any(map(host_steps, plans))


def test_a_cache_is_appended_to_in_place_and_no_held_array_changes(any_gpu):
    with on_gpu(DECODER, any_gpu) as model:
        history = [step(model, None, 5)]
        for seed in range(13):
            history.append(step(model, history[-1], 1 + seed % 5 // 4, seed))
        assert sum(not in_place(*pair) for pair in itertools.pairwise(history)) == 1
        saved, (k, v) = [own.copy() for own in history[-1]], history[-3]
        for past in ((k, v), (k[:, :, :4], v[:, :, :4]), (v, k), (k, v * 2)):
            step(model, step(model, past, seed=1), seed=2)
        assert_close(history[-1], saved, 0)
    with model:
        step(model, history[-1])


@pytest.mark.parametrize("ends", [[4, 4], [4, 2]])
def test_grouped_attention_never_waits_for_the_host_inside_a_run(any_gpu, ends):
    proto, make_call = grouped(do_rotary=1)
    with on_gpu(proto, any_gpu) as model:
        (stage,) = model.artifact.plan.stages
        assert stage.steps == stage.calls
        history = [model.run(None, make_call(4, 0, ends))[1:]]
        for token in (1, 2, 3):
            feed = make_call(1, 3 + token, [end + token for end in ends])
            feed["x3"], feed["x4"] = history[-1]
            outputs = model.run(None, feed)
            assert_close(outputs, run_peer(proto, feed))
            history.append(outputs[1:])
    assert in_place(history[0], history[3]) == (ends[0] == ends[1])


def test_a_decoder_s_kernels_pass_their_first_checks(tmp_path, monkeypatch, caplog):
    with doubled_everywhere(tmp_path, monkeypatch), on_gpu(DECODER, detect_target()) as model:
        step(model, step(model, None, 3))
    assert "fails its check" not in caplog.text
