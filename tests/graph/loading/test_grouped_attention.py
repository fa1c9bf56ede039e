"""GroupQueryAttention in each form that exporters write, against ONNX Runtime."""

import numpy as np
import pytest

from tests.graph.import_harness import (
    CPU,
    Sketch,
    assert_close,
    check_calls,
    compiled,
    run_peer,
    tasks,
)
from tests.graph.loading.test_microsoft import LOWEST, ms
from tests.graph.lowering.running import interpreted
from tunecli.errors import InputError
from tunecli.graph.loading.load import load_graph
from tunecli.graph.passes import attention as attention_pass
from tunecli.graph.pipeline import optimise, prepare

HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}


def grouped(past_axis="past", new_axis="new", packed=False, sinks=False, **settings):
    """The lengths come from a mask, as exporters have it. With it, what makes a call."""
    m = Sketch()
    widths = (128,) if packed else (64, 32, 32)
    axes = ("new", new_axis, new_axis)
    new = [m.feed(m.random(1), ("batch", axis, n)) for axis, n in zip(axes, widths, strict=False)]
    past = [m.feed(m.random(1), ("batch", 2, past_axis, 16)) for _ in "kv"]
    mask = m.feed(np.int64([[1]]), ("batch", "total"))
    lasts = m.Cast(m.Sub(m.ReduceSum(mask, [1]), 1), to=6)
    total = m.Cast(m.Gather(m.Shape(mask), 1), to=6)
    inputs = *(*new, "", "")[:3], *past, lasts, total, m.random(16, 8), m.random(16, 8)
    inputs += ("", "", m.random(4)) if sinks else ()
    model = m.model(*ms(m, "GroupQueryAttention", *inputs, **HEADS, **settings))

    def call(count, room, ends, borrowed=False):
        counts = (count, *[0 if borrowed else count] * 2)
        shapes = [(len(ends), *sizes) for sizes in zip(counts, widths, strict=False)]
        arrays = [m.random(*shape) for shape in shapes + [(len(ends), 2, room, 16)] * 2]
        mask = np.int64(np.arange(max(ends)) < np.array(ends)[:, None])
        return dict(zip(m.feeds, (*arrays, mask), strict=True))

    return model, call


@pytest.mark.parametrize(
    "settings",
    [
        {"do_rotary": 1, "scale": 0.4},
        {"local_window_size": 2, "sinks": True},
        {"local_window_size": 2},
        {"causal": 0, "smooth_softmax": 1},
        {
            "packed": True,
            "do_rotary": 1,
            "rotary_interleaved": 1,
            "local_window_size": 3,
            "softcap": 2.0,
        },
    ],
    ids=str,
)
def test_one_model_takes_a_growing_cache_and_a_buffer_of_any_size(settings):
    model, call = grouped(**settings)
    growing = [call(5, 0, [5]), call(1, 6, [7, 7]), call(3, 4, [7])]
    padded = [call(7, 0, [7, 2]), call(1, 6, [7, 4])]
    buffers = [call(5, 12, [5, 3]), call(1, 9, [7, 4]), call(2, 9, [9])]
    check_calls(model, growing + padded + buffers)


def test_a_buffer_of_a_fixed_size():
    model, call = grouped(8, do_rotary=1)
    check_calls(model, [call(5, 8, [5, 3]), call(1, 8, [7, 4])])


@pytest.mark.parametrize("new_axis", [0, "new keys"])
def test_a_layer_may_borrow_the_cache_of_another(new_axis):
    model, call = grouped(new_axis=new_axis, do_rotary=1)
    sizes = [(1, 6, [6, 4]), (3, 5, [5]), (4, 4, [4, 2]), (1, 9, [3])]
    check_calls(model, [call(*size, borrowed=True) for size in sizes])


def test_what_lies_in_the_unused_part_of_a_buffer_has_no_effect():
    model, call = grouped()
    feed = call(1, 9, [4])
    wanted = run_peer(model, feed)
    feed["x3"][:, :, 3:] = feed["x4"][:, :, 3:] = np.nan
    with compiled(model) as ours:
        assert_close(ours.run(None, feed), wanted)


def test_a_total_beyond_the_past_and_the_new_is_refused():
    model, call = grouped()
    with compiled(model) as ours, pytest.raises(InputError, match="total length"):
        ours.run(None, call(1, 3, [6]))


@pytest.mark.parametrize(
    "settings",
    [{"do_rotary": 1}, {"sinks": True}, {"smooth_softmax": 1}, {"softcap": 2.0}],
    ids=str,
)
def test_it_is_one_attention_task_over_a_kept_cache(settings):
    graph = optimise(load_graph(grouped(**settings)[0], open_axes=True), CPU)
    assert not any(node.bodies or node.binds for node in graph.nodes)
    assert [task.kind for task in tasks(graph)] == ["append", "attention"]
    program = prepare(load_graph(grouped(**settings)[0], open_axes=True), CPU)
    assert any(step.task.spare for step in program.kernels() if step.task.kind == "append")


@pytest.mark.parametrize("settings", [{"sinks": True}, {"softcap": 2.0}], ids=str)
def test_a_target_with_only_a_plain_softmax_gives_the_same(settings, monkeypatch):
    monkeypatch.setattr(attention_pass, "has_template", lambda *_: False)
    model, call = grouped(**settings)
    check_calls(model, [call(5, 12, [5, 3]), call(1, 6, [7, 4])])


@pytest.mark.parametrize(("fill", "softcap"), [(-np.inf, 0.0), (LOWEST, 0.0), (-np.inf, 3.0)])
def test_a_query_that_sees_no_key_gives_zeros_and_a_nan_is_kept(fill, softcap):
    m = Sketch()
    new, bias = [m.input(1, 3, width) for width in (64, 32, 32)], np.zeros((1, 1, 3, 3), np.float32)
    bias[..., 0] = fill
    inputs = *new, "", "", np.int32([2]), np.int32(3), "", "", "", m.feed(bias)
    model = m.model(ms(m, "GroupQueryAttention", *inputs, softcap=softcap, **HEADS)[0])
    with compiled(model) as ours:
        (y,), (wanted,) = ours.run(None, m.feeds), run_peer(model, m.feeds)
        assert not y[0, 0].any()
        assert_close([y[0, 1:]], [wanted[0, 1:]])
        m.feeds["x0"][0, 2, 0] = np.nan
        assert np.isnan(ours.run(None, m.feeds)[0][0, 2, :16]).all()


@pytest.mark.parametrize("past", [0, 2])
def test_only_the_first_position_of_a_first_prompt_is_read(past):
    m = Sketch()
    new = [m.input(1, 3, 16) for _ in "qkv"]
    cache = [m.input(1, 1, past, 16) if past else "" for _ in "kv"]
    lengths = np.int32([past + 2]), np.int32(past + 3)
    inputs = *new, *cache, *lengths, *m.random(2, 12, 8), m.feed(np.int64([[4, 7, 9]]))
    settings = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
    model = m.model(*ms(m, "GroupQueryAttention", *inputs, **settings))
    assert_close(interpreted(model, m.feeds), run_peer(model, m.feeds))


def test_the_total_may_be_an_input_and_the_bias_shorter_than_the_buffer():
    m = Sketch()
    new, cache = [m.input(1, 1, 8) for _ in "qkv"], [m.input(1, 1, 7, 8) for _ in "kv"]
    lengths = m.feed(np.int32([4])), m.feed(np.int32(5))
    inputs = *new, *cache, *lengths, "", "", "", m.input(1, 1, 1, 5)
    outputs = ms(m, "GroupQueryAttention", *inputs, num_heads=1, kv_num_heads=1, outputs=3)
    check_calls(m.model(*outputs), [m.feeds])


def test_queries_and_keys_are_normalised_before_they_are_rotated():
    """ONNX Runtime has these inputs only on a GPU, so the judge is the model before its fusion."""
    models = []
    for fused in (True, False):
        m = Sketch()
        q, k, v = (m.input(1, 3, width) for width in (64, 32, 32))
        norms, tables = m.random(2, 16), m.random(2, 4, 8)
        if not fused:
            heads = (m.Reshape(x, [1, 3, -1, 16]) for x in (q, k))
            pairs = zip(heads, norms, strict=True)
            normed = [m.SimplifiedLayerNormalization(*pair, epsilon=1e-6) for pair in pairs]
            q, k = (m.Reshape(x, [1, 3, -1]) for x in normed)
        inputs = q, k, v, "", "", np.int32([2]), np.int32(3), *tables
        inputs += (*[""] * 5, *norms) if fused else ()
        models.append(m.model(*ms(m, "GroupQueryAttention", *inputs, do_rotary=1, **HEADS)))
    assert_close(interpreted(models[0], m.feeds), run_peer(models[1], m.feeds))
