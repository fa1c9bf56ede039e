"""A decoder's cache is appended to in place, and no array that a caller holds ever changes."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import tunecli
from tests.c_export.c_programs import build_example, run_example
from tests.graph.import_harness import assert_close, compiled, run_peer
from tests.graph.loading.inputs.test_branches import call, merged_decoder
from tests.graph.loading.test_grouped_attention import grouped
from tests.graph.lowering.running import model, sample
from tests.graph.lowering.test_open_attention import decoder
from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.graph.precision.cache import cache_formats, with_cache_format
from tunecli.runtime.cache import Store
from tunecli.targets.parse import parse_target

DECODER = decoder("compared")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "model.tcm"
    compiled(DECODER).save(path)
    return tunecli.load(path)


def step(runnable, past, new=1, seed=0, tolerance=2e-5):
    """The presents of one call, which is held to ONNX Runtime."""
    rng = np.random.default_rng(seed)
    feed = sample(DECODER, b=2, s=new, p=0)
    feed = {name: rng.standard_normal(x.shape, np.float32) for name, x in feed.items()}
    feed |= dict(zip(("past_k", "past_v"), past or (), strict=False))
    expected = run_peer(DECODER, {name: array.copy() for name, array in feed.items()})
    y, *presents = runnable.run(None, feed)
    assert_close([y], expected[:1], tolerance)
    assert_close(presents, expected[1:])
    return presents


def in_place(past, present):
    return all(old.ctypes.data == new.ctypes.data for old, new in zip(past, present, strict=True))


def test_a_loop_copies_its_cache_only_when_it_outgrows_its_store(ours):
    history = [step(ours, None, 5)]
    for seed in range(40):
        history.append(step(ours, history[-1], 1 + seed % 5 // 4, seed))
    assert sum(not in_place(*pair) for pair in pairwise(history)) == 2
    for earlier in history:
        assert np.array_equal(earlier[0], history[-1][0][:, :, : earlier[0].shape[2]])


def test_one_past_that_is_fed_twice_gives_two_futures(ours):
    past = step(ours, None, 6)
    first = step(ours, past, seed=1)
    last_row, saved = first[1][:, :, -1], first[1].copy()
    del first
    second = step(ours, past, seed=2)
    assert np.array_equal(last_row, saved[:, :, -1]) and not in_place(past, second)
    del last_row
    assert in_place(past, step(ours, past, seed=3))


def test_threads_that_go_on_from_one_past_do_not_disturb_each_other(ours):
    past = step(ours, None, 6)
    with ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda seed: step(ours, past, seed=seed), range(12)))
    assert len({present[0][:, :, -1].tobytes() for present in futures}) == 12


@pytest.mark.parametrize(
    "change",
    [
        lambda k, v: (k[:, :, :4], v[:, :, :4]),
        lambda k, v: (k[:, :, 2:], v[:, :, 2:]),
        lambda k, v: (k[:, :, ::2], v[:, :, ::2]),
        lambda k, v: (k[::-1], v[::-1]),
        lambda k, v: (k, k),
        lambda k, v: (v, k),
        lambda k, v: (k, v * 2),
    ],
)
def test_any_other_view_of_a_present_is_copied(ours, change):
    held = step(ours, None, 7)
    saved = [present.copy() for present in held]
    step(ours, change(*held), seed=1)
    assert_close(held, saved, 0)


def test_a_present_is_read_only_and_outlives_its_model():
    runnable = compiled(DECODER)
    key, _ = step(runnable, None, 3)
    saved = key.copy()
    with pytest.raises(ValueError, match="read-only"):
        key[...] = 0
    runnable.close()
    del runnable
    gc.collect()
    assert np.array_equal(key, saved)


def test_stores_that_nobody_holds_are_used_again_or_freed(ours):
    def stores():
        return sum(type(found) is Store for found in gc.get_objects())

    before, held = stores(), [step(ours, None, 3) for _ in range(6)]
    held.clear()
    assert stores() <= before + 2
    assert len({step(ours, None, 3)[0].ctypes.data for _ in range(4)}) == 1


def test_arrays_that_are_given_for_the_presents_are_filled(ours):
    feed = sample(DECODER, b=2, s=1, p=0)
    feed["past_k"], feed["past_v"] = step(ours, None, 4)
    given = {"all_v": np.empty((2, 2, 5, 8), np.float32)}
    outputs = ours.run(None, feed, outputs=given)
    assert outputs[2] is given["all_v"]
    assert_close(outputs, run_peer(DECODER, feed))


@pytest.mark.parametrize(("name", "tolerance"), [("cache16", 5e-4), ("cache8", 8e-2)])
def test_a_narrow_cache_gives_the_same_whether_it_is_kept_or_copied(name, tolerance):
    target = parse_target("llvm", 1)
    program = prepare(load_graph(DECODER, open_axes=True), target)
    assert name in cache_formats(program, target)
    narrow = compile_program(with_cache_format(program, name), target)
    past = step(narrow, None, 9, tolerance=tolerance)
    for seed in range(9):
        past = step(narrow, past, 1, seed, tolerance)
    feed = sample(DECODER, b=2, s=1, p=0) | {"past_k": past[0], "past_v": past[1]}
    given = {"all_k": np.empty((2, 2, 19, 8), np.float32)}
    kept, copied = narrow.run(None, feed)[0], narrow.run(None, feed, outputs=given)[0]
    assert np.array_equal(kept, copied)
    assert np.abs(kept - run_peer(DECODER, feed)[0]).max() > tolerance / 500


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_export_copies_its_cache(tmp_path):
    runnable, feed = compiled(DECODER), sample(DECODER, b=1, s=2, p=5)
    runnable.export_c(tmp_path)
    build_example(tmp_path)
    assert_close(run_example(tmp_path, runnable, feed)[1], run_peer(DECODER, feed))


def test_a_cache_that_anything_else_reads_stays_dense():
    inputs = "float[1,2,s,8] x, float[1,2,p,8] past_k, float[1,2,p,8] past_v"
    body = """k = Concat<axis=2>(past_k, x) v = Concat<axis=2>(past_v, x)
        t = Transpose<perm=[0,1,3,2]>(k) scores = MatMul(x, t) w = Softmax(scores)
        y = MatMul(w, v) z = Exp({})"""
    for read in ("past_k", "v"):
        proto = model(inputs, body.format(read), "y, k, v, z")
        with compiled(proto) as runnable:
            feed = sample(proto, s=2, p=3)
            assert runnable.artifact.plan.cache is None
            assert_close(runnable.run(None, feed), run_peer(proto, feed))


def test_a_merged_decoder_appends_in_place_from_its_third_call():
    proto = merged_decoder()
    with compiled(proto) as runnable:
        history = [runnable.run(None, call(proto, False))[1:3]]
        for past in (3, 4, 5):
            feed = call(proto, True, **{"new": 1, "past": past, "past + new": past + 1})
            feed["past_k"], feed["past_v"] = history[-1]
            outputs = runnable.run(None, feed)
            assert_close(outputs, run_peer(proto, feed))
            history.append(outputs[1:3])
        assert in_place(history[1], history[3])
        feed = call(proto, False) | {"past_k": history[3][0], "past_v": history[3][1]}
        assert_close(runnable.run(None, feed), run_peer(proto, feed))


@pytest.fixture(scope="module")
def grouped_session():
    proto, make_call = grouped(do_rotary=1)
    return proto, make_call, tunecli.InferenceSession(proto.SerializeToString())


@pytest.mark.parametrize("ends", [[4, 4], [4, 2]])
def test_grouped_attention_appends_in_place_unless_a_sequence_is_padded(grouped_session, ends):
    proto, make_call, session = grouped_session
    history = [session.run(None, make_call(4, 0, ends))[1:]]
    saved = [present.copy() for present in history[0]]
    for token in (1, 2, 3):
        feed = make_call(1, 3 + token, [end + token for end in ends])
        feed["x3"], feed["x4"] = history[-1]
        outputs = session.run(None, feed)
        assert_close(outputs, run_peer(proto, feed))
        history.append(outputs[1:])
    assert in_place(history[0], history[3]) == (ends[0] == ends[1])
    assert_close(history[0], saved, 0)


def test_a_bad_call_leaves_the_past_as_it_was(grouped_session):
    proto, make_call, session = grouped_session
    _, *past = session.run(None, make_call(4, 0, [4]))
    feed = make_call(1, 4, [5]) | {"x3": past[0], "x4": past[1]}
    with pytest.raises(InputError):
        session.run(None, feed | {"x5": 2 * feed["x5"]})
    outputs = session.run(None, feed)
    assert_close(outputs, run_peer(proto, feed))
    assert in_place(past, outputs[1:])


def test_a_buffer_that_is_bound_as_past_and_present_gets_only_its_new_rows(grouped_session):
    proto, make_call, session = grouped_session
    buffers = [np.full((2, 2, 12, 16), np.nan, np.float32) for _ in "kv"]
    binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
    binding.bind_output(names[0])
    for name, buffer in zip(names[1:], buffers, strict=True):
        binding.bind_ortvalue_output(name, tunecli.OrtValue.ortvalue_from_numpy(buffer))
    for new, ends in ((4, [4, 2]), (1, [5, 3]), (1, [6, 4])):
        feed = make_call(new, 12, ends) | {"x3": buffers[0], "x4": buffers[1]}
        expected = run_peer(proto, {name: np.nan_to_num(array) for name, array in feed.items()})
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        assert_close([binding.get_outputs()[0].numpy()], expected[:1])
        assert_close([buffers[0][:, :, : ends[0]]], [expected[1][:, :, : ends[0]]])
        assert np.isnan(buffers[0][:, :, ends[0] :]).all()


def test_bound_values_stay_in_place_until_their_memory_is_asked_for(grouped_session):
    _, make_call, session = grouped_session
    binding, history = session.io_binding(), []
    for output in session.get_outputs():
        binding.bind_output(output.name)
    for feed in (make_call(4, 0, [4]), make_call(1, 4, [5])):
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, value in zip(("x3", "x4"), history[-1] if history else (), strict=False):
            binding.bind_ortvalue_input(name, value)
        session.run_with_iobinding(binding)
        history.append(binding.get_outputs()[1:])
    first, second = ([value.numpy() for value in values] for values in history)
    assert in_place(first, second)
    key = history[1][0]
    assert key.data_ptr() == key.numpy().ctypes.data and key.numpy().flags.carray
    assert np.array_equal(key.numpy(), second[0])
