"""Random graphs against ONNX Runtime. For a longer run, set TUNECLI_TEST_EXAMPLES to 1000 or so."""

import os
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

import tunecli
from tests.graph.import_harness import run_peer
from tests.graph.lowering.random_graphs import BroadcastGraph, ExactGraph, OpenGraph, RandomGraph
from tests.graph.lowering.running import assert_same, compiled, generated, interpreted, sample
from tests.kernel_harness import host_targets
from tunecli.errors import InputError

EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", 16))
PEER_REFUSALS = (peer_errors.Fail, peer_errors.InvalidArgument, peer_errors.RuntimeException)


def target_for(seed):
    return host_targets()[seed % len(host_targets())]


@pytest.mark.parametrize("seed", range(2 * EXAMPLES))
def test_generated_code_matches_onnx_runtime(seed):
    proto = RandomGraph(seed).model()
    feed = sample(proto)
    assert_same(generated(proto, feed, target_for(seed)), run_peer(proto, feed))


@pytest.mark.parametrize("seed", range(2 * EXAMPLES, 6 * EXAMPLES))
def test_lowered_tasks_match_onnx_runtime(seed):
    proto = RandomGraph(seed).model()
    feed = sample(proto)
    assert_same(interpreted(proto, feed), run_peer(proto, feed))


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
def test_steps_fall_where_they_do_in_onnx_runtime(seed):
    proto = ExactGraph(seed).model()
    feed = {name: np.rint(array * 9) for name, array in sample(proto).items()}
    assert_same(generated(proto, feed, target_for(seed)), run_peer(proto, feed))


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_open_sizes_match_onnx_runtime(seed):
    proto = OpenGraph(seed).model()
    with compiled(proto, target_for(seed)) as runnable:
        for a, b in ((5, 3), (17, 32), (33, 15), (1, 2), (16, 1), (0, 3), (4, 0)):
            feed = sample(proto, a=a, b=b)
            if min(a, b) == 0:
                # Peers disagree on much that is empty. It must only not crash or corrupt.
                with suppress(InputError):
                    runnable.run(None, feed)
                continue
            try:
                expected = run_peer(proto, feed)
            except PEER_REFUSALS:
                continue
            assert_same(runnable.run(None, feed), expected, f"a={a}, b={b}")


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
def test_open_axes_broadcast_as_in_onnx_runtime(seed):
    graph, rng = BroadcastGraph(seed), np.random.default_rng(seed)
    proto, options = graph.model(), tunecli.SessionOptions()
    options.intra_op_num_threads = 1
    session = tunecli.InferenceSession(proto, options)
    for a, b in ((5, 3), (2, 17), (13, 7), (1, 3), (7, 1), (1, 1), (0, 3), (5, 0)):
        sizes = graph.sizes(a, b, rng)
        feed = sample(proto, **sizes)
        try:
            expected = run_peer(proto, feed)
        except PEER_REFUSALS:
            with suppress(InputError):
                session.model.run(None, feed)
            continue
        # ONNX Runtime lets an empty input of a Concat have any shape, which ONNX does not.
        is_lenient = 0 in sizes.values() and any("Concat" in line for line in graph.lines)
        with suppress(InputError) if is_lenient else nullcontext():
            assert_same(session.run(None, feed), expected, str(sizes))
