"""What is stored, and in which order: the kernels that a model must not be given."""

import math

import pytest

from tests.graph.import_harness import run_peer
from tests.graph.lowering.random_graphs import listed
from tests.graph.lowering.running import assert_same, generated, model, program_of, sample
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Apply


def weight(name, *shape):
    values = ((n * 7 % 11 - 5) / 8 for n in range(math.prod(shape)))
    return f"float[{listed(shape)}] {name} = {{{listed(values)}}}"


def kernels(proto):
    """What each kernel is, once the model is seen to be right and to divide no index."""
    feed = sample(proto)
    assert_same(generated(proto, feed), run_peer(proto, feed))
    tasks = [step.task for step in program_of(proto).steps]
    nests = [nest for task in tasks if isinstance(task, Generic) for nest in task.nests]
    functions = {node.function for nest in nests for node in nest.nodes if isinstance(node, Apply)}
    assert functions.isdisjoint(("floor_div", "floor_mod"))
    return [task.title if isinstance(task, Generic) else task.kind for task in tasks]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)", ["maxpool"]),
        ('b = Resize(a, "", twice)', ["resize"]),
        ('b = Resize<mode="linear">(a, "", twice)', ["resize"]),
        ("b = Concat<axis=2>(a, a, a)", ["concat"]),
        ('b = Pad<mode="reflect">(a, pads)', None),
        (
            "n = GroupNormalization<num_groups=2>(a, s, s) g = Sigmoid(n) b = Mul(n, g)",
            ["groupnormalization"],
        ),
        (
            "p = Transpose<perm=[0,2,3,1]>(a) n = LayerNormalization(p, s) "
            "b = Transpose<perm=[0,3,1,2]>(n)",
            ["layernormalization"],
        ),
        (
            "g = Reshape(a, groups) n = InstanceNormalization(g, t, t) b = Reshape(n, image)",
            ["instancenormalization"],
        ),
    ],
)
def test_nothing_is_transposed_between_convolutions(between, expected):
    constants = (
        "float[4] twice = {1,1,2,2}, int64[8] pads = {0,0,1,1,0,0,1,1}, "
        "int64[3] groups = {1,2,-1}, int64[4] image = {1,8,6,10}"
    )
    weights = listed([weight("w", 8, 3, 1, 1), weight("v", 1, 8, 1, 1)])
    inputs = f"float[1,3,6,10] x, float[8] s, float[2] t, {weights}"
    proto = model(f"{inputs}, {constants}", f"a = Conv(x, w) {between} y = Conv(b, v)")
    steps = program_of(proto).steps
    assert steps[0].task.planar_input and len(steps) == 3
    if expected:
        assert kernels(proto) == ["conv", *expected, "conv"]


def test_a_product_reads_through_views_and_writes_the_output():
    proto = model(
        "float[2,5,12] x, int64[4] heads = {2,5,2,3}",
        """q, k = Split<axis=2, num_outputs=2>(x)
        a = Reshape(q, heads) b = Reshape(k, heads)
        c = Transpose<perm=[0,2,1,3]>(a) d = Transpose<perm=[0,2,3,1]>(b)
        y = MatMul(c, d)""",
    )
    assert kernels(proto) == ["batch_matmul"]


def test_a_chain_is_one_kernel_and_a_shared_value_is_computed_once():
    chain = "a = Exp(x) b = Add(a, x) c = Tanh(b)"
    assert len(kernels(model("float[5,7] x", f"{chain} d = Erf(c) y = Mul(c, d)"))) == 1
    proto = model("float[5,7] x", f"{chain} y = Softmax(c) z = ReduceMax(c)", "y, z, c")
    assert kernels(proto) == ["exp", "softmax", "reducemax"]


def test_steps_that_read_successive_slices_are_one_task():
    proto = model(
        "float[3,19] x",
        "a, b, c = Split<num_outputs=3>(x) u = Exp(a) v = Exp(b) w = Exp(c)",
        "u, v, w",
    )
    assert kernels(proto) == ["exp"] * 3
    assert len({step.task for step in program_of(proto).steps}) == 1


def test_equal_layers_are_one_task():
    layer = "m{0} = Softmax(v{0}) n{0} = Sin(m{0}) v{1} = LayerNormalization(n{0}, s)"
    body = " ".join(layer.format(at, at + 1) for at in range(4))
    steps = program_of(model("float[9,9] v0, float[9] s", body, "v4")).steps
    assert (len(steps), len({step.task for step in steps})) == (8, 2)


@pytest.mark.parametrize(
    "link", ["Sin(v{0})", "Transpose(v{0})", "Add(v{0}, v0)", "Concat<axis=0>(v{0}, v0)"]
)
def test_a_long_chain_gives_kernels_of_bounded_size(link):
    body = " ".join(f"v{at + 1} = {link.format(at)}" for at in range(250))
    steps = program_of(model("float[3,5] v0", body, "v250")).steps
    assert max(sum(len(nest.nodes) for nest in step.task.nests) for step in steps) < 150


LAST = "t = Transpose<perm=[0,3,1,2]>(x) o = Add(t, far) y = "


@pytest.mark.parametrize("size", ["67,1", "521,3", "40,36"])
@pytest.mark.parametrize(
    "node",
    [
        "InstanceNormalization(o, s, s)",
        "GroupNormalization<num_groups=6>(o, s, s)",
        "GlobalAveragePool(o)",
        "ReduceMean(o)",
    ],
)
def test_long_reductions_in_slabs(node, size):
    proto = model(f"float[2,{size},24] x, float[24] s, float far = {{3}}", LAST + node)
    feed = sample(proto)
    assert_same(generated(proto, feed), run_peer(proto, feed))
