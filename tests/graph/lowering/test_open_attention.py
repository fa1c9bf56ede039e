"""Attention with open sizes: masks told by their formulas, and a decoder's cache."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, compiled, model, program_of, sample

NUMBERS = (
    "int64 zero = {0}, int64 one = {1}, float nothing = {0}, float hidden = {-3e38}, "
    "int64[1] first = {1}, int64[1] second = {2}, int64[1] last = {3}, int64[1] four = {4}, "
    "int64[1] start = {0}, int64[1] end = {8}, int64[5] twice = {1,1,2,1,1}, "
    "int64[4] heads = {0,4,-1,8}, int64[2] both = {0,1}"
)
POSITIONS = """
    queries = Shape<start=2, end=3>(q)
    keys = Shape<start=2, end=3>(all_k)
    past = Sub(keys, queries)
    shape = Concat<axis=0>(queries, keys)
    count = Squeeze(keys)
    before = Squeeze(past)
    key = Range(zero, count, one)
    own = Range(before, count, one)
    query = Unsqueeze(own, first)
"""
MASKS = {
    "compared": "seen = LessOrEqual(key, query) masked = Where(seen, scores, hidden)",
    "triangle": """full = Expand(hidden, shape) diagonal = Add(before, one)
        mask = Trilu(full, diagonal) masked = Add(scores, mask)""",
    "sliced": """low = Concat<axis=0>(past, start) high = Concat<axis=0>(keys, keys)
        seen = Slice(square, low, high, both) masked = Where(seen, scores, hidden)""",
    "strict": "seen = Less(key, query) masked = Where(seen, scores, hidden)",
}


def turned(x):
    return f"""
        {x}_a = Slice({x}, start, four, last)
        {x}_b = Slice({x}, four, end, last)
        {x}_minus = Neg({x}_b)
        {x}_swapped = Concat<axis=-1>({x}_minus, {x}_a)
        {x}_cos = Mul({x}, cos)
        {x}_sin = Mul(sin, {x}_swapped)
        turned_{x} = Add({x}_cos, {x}_sin)"""


def repeated(x):
    return f"""
        {x}_one = Unsqueeze(all_{x}, second)
        {x}_two = Expand({x}_one, twice)
        {x}_heads = Reshape({x}_two, heads)"""


def decoder(mask):
    inputs = (
        "float[b,4,s,8] q, float[b,2,s,8] k, float[b,2,s,8] v, float[b,2,p,8] past_k, "
        f"float[b,2,p,8] past_v, float[1,1,s,8] cos, float[1,1,s,8] sin, {NUMBERS}"
    )
    body = f"""{turned("q")} {turned("k")}
        all_k = Concat<axis=2>(past_k, turned_k)
        all_v = Concat<axis=-2>(past_v, v)
        {repeated("k")} {repeated("v")} {POSITIONS}
        columns = Transpose<perm=[0,1,3,2]>(k_heads)
        scores = MatMul(turned_q, columns)
        {MASKS[mask]}
        weights = Softmax(masked)
        y = MatMul(weights, v_heads)"""
    proto = model(inputs, body, "y, all_k, all_v")
    proto.graph.initializer.append(numpy_helper.from_array(np.tri(64, dtype=bool), "square"))
    return proto


@pytest.mark.parametrize("mask", MASKS)
def test_a_decoder_layer_is_two_kernels(mask):
    program = program_of(decoder(mask))
    append, task = (step.task for step in program.kernels() if step.task.kind != "generic")
    assert append.rotary_strides and append.spare and task.heads_per_key == 2
    assert task.causal == (task.mask_strides is None) == (mask != "strict")


def test_a_turn_by_one_angle_stays_out_of_the_append():
    proto = decoder("compared")
    for angle in proto.graph.input[-2:]:
        del angle.type.tensor_type.shape.dim[:]
    (task,) = (step.task for step in program_of(proto).kernels() if step.task.kind == "append")
    assert not task.rotary_strides


@pytest.mark.parametrize("mask", ["sliced", "strict"])
def test_it_decodes_from_an_empty_cache(mask):
    proto = decoder(mask)
    with compiled(proto) as runnable:
        for b, s, p in ((1, 19, 0), (2, 1, 19), (1, 3, 33)):
            feed = sample(proto, b=b, s=s, p=p)
            assert_same(runnable.run(None, feed), run_peer(proto, feed))
