import pytest

from tests.graph.import_harness import run_peer
from tests.graph.lowering.random_graphs import random_model
from tests.graph.lowering.running import assert_same, generated, interpreted, sample
from tests.kernel_harness import host_targets


@pytest.mark.parametrize("seed", range(36))
def test_generated_code_matches_onnx_runtime(seed):
    proto = random_model(seed)
    feed, target = sample(proto), host_targets()[seed % len(host_targets())]
    assert_same(generated(proto, feed, target), run_peer(proto, feed))


@pytest.mark.parametrize("seed", range(100, 200))
def test_lowered_tasks_match_onnx_runtime(seed):
    proto = random_model(seed)
    feed = sample(proto)
    assert_same(interpreted(proto, feed), run_peer(proto, feed))
