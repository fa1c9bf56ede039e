"""Operators whose outputs have as many elements as the data says, and those that sort."""

import numpy as np
import pytest

from tests.cuda_harness import AMPERE, doubled_driver
from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, compiled, generated, model, sample
from tunecli.errors import InputError


def assert_agrees(proto, feeds):
    with compiled(proto) as runnable:
        for feed in feeds:
            assert_same(runnable.run(None, feed), run_peer(proto, feed))


@pytest.mark.parametrize(
    ("inputs", "body", "outputs"),
    [
        ("int32[3,n,2] x", "i = NonZero(x) y = Neg(i)", "y"),
        ("float[n,5] x, bool[n] c", "k = Compress<axis=0>(x, c) y = Softmax(k)", "y"),
        ("float[n,2] x, bool[n] c", "y = Compress(x, c)", "y"),
        ("int64[n,2] x", "y, i, j, c = Unique(x)", "y, i, j, c"),
        ("int8[2,n] x", "y, i, j, c = Unique<axis=1, sorted=0>(x)", "y, i, j, c"),
    ],
)
def test_a_counted_output(inputs, body, outputs):
    proto = model(inputs, body, outputs)
    feeds = [sample(proto, n=n) for n in (1, 2, 7, 64, 301)]
    assert_agrees(proto, [*feeds, {name: np.zeros_like(one) for name, one in feeds[2].items()}])


@pytest.mark.parametrize(
    ("shape", "kind", "settings"),
    [
        ("2,n", "float", "largest=1"),
        ("n,3", "int32", "axis=0, largest=0"),
        ("n", "int64", "largest=1"),
        ("5003", "float", "largest=0"),
        ("n,70", "uint8", "largest=1"),
    ],
)
def test_the_top_of_long_rows(shape, kind, settings):
    body = f"y, i = TopK<{settings}>(x, k)"
    proto = model(f"{kind}[{shape}] x, int64[1] k = {{7}}", body, "y, i")
    assert_agrees(proto, [sample(proto, n=n) for n in (7, 33, 2049)])


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("kind", ["int64", "int32", "uint8", "float"])
def test_whole_rows_sort_stably_however_far_apart_their_keys(kind, largest):
    body = f"k = Shape<start=1>(x) y, i = TopK<largest={largest}>(x, k)"
    proto, rng = model(f"{kind}[r,n] x", body, "y, i"), np.random.default_rng(0)
    dtype = np.dtype("float32" if kind == "float" else kind)
    limits = np.finfo(dtype) if kind == "float" else np.iinfo(dtype)
    values = np.array([1, 0, 2, 77, limits.max, limits.min, limits.max // 3], dtype)
    sizes = (1, 1, 7), (3, 200, 1), (19, 33, 3), (2, 1300, 5), (1, 700, 7)
    assert_agrees(proto, [{"x": rng.choice(values[:kinds], (r, n))} for r, n, kinds in sizes])


def test_a_sort_runs_as_a_loop_of_kernels_on_a_gpu(tmp_path):
    proto = model("int64[n] x, int64[1] k = {3}", "y, i = TopK(x, k)", "y, i")
    feed = sample(proto, n=37)
    with doubled_driver(tmp_path):
        assert_same(generated(proto, feed, AMPERE), run_peer(proto, feed))


def test_k_may_come_with_the_inputs():
    proto = model("float[2,1500] x, int64[1] k", "y, i = TopK(x, k)", "y, i")
    assert_agrees(proto, [sample(proto) | {"k": np.array([k])} for k in (0, 1, 1500)])
    with pytest.raises(InputError):
        generated(proto, sample(proto) | {"k": np.array([1501])})


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(centred):
    inputs = "float[2,n,4] boxes, float[2,3,n] scores, int64[1] most, float[1] iou, float[1] least"
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, iou, least)"
    proto, feeds = model(inputs, body), []
    for n, most, least in (
        (200, 2**62, 0),
        (200, 3, -9),
        (5, 9, 0.5),
        (40, 9, 9),
        (9, 0, 0),
        (0, 1, 0),
    ):
        feed = sample(proto, n=n) | {"most": np.array([most]), "iou": np.float32([0.2])}
        feeds.append(feed | {"least": np.float32([least]), "scores": feed["scores"].round(1)})
    assert_agrees(proto, feeds)


@pytest.mark.parametrize(
    "settings",
    [
        "sampling_ratio=2, spatial_scale=0.5",
        'coordinate_transformation_mode="output_half_pixel"',
        'mode="max"',
    ],
)
def test_pooling_regions(settings):
    body = f"y = RoiAlign<output_height=3, output_width=2, {settings}>(x, regions, images)"
    inputs = "float[2,17,9,11] x, float[n,4] regions, int64[n] images"
    proto, feeds = model(inputs, body, opset=16), []
    for n in (0, 1, 23):
        feed = sample(proto, n=n)
        corners = np.sort(feed["regions"].reshape(n, 2, 2) * 5 + 5, axis=1).reshape(n, 4)
        feeds.append(feed | {"regions": corners, "images": feed["images"] % 2})
    assert_agrees(proto, feeds)
