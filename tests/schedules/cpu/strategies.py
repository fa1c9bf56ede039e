"""Awkward tasks for property tests: sizes of one, primes, and less than a vector."""

from dataclasses import replace

from hypothesis import strategies as st

from tunecli.ops.attention import Attention
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.separable import Separable
from tunecli.ops.strided import dense_strides

sizes = st.sampled_from([17, 1, 2, 3, 5, 8, 13, 16, 31, 48, 64, 67, 131])
ACTIVATIONS = {
    "none": (),
    "relu": (),
    "clip": (-0.5, 0.75),
    "leaky_relu": (0.1,),
    "sigmoid": (),
    "tanh": (),
    "silu": (),
    "hard_sigmoid": (0.2, 0.5),
    "hard_swish": (),
    "gelu": (),
    "gelu_tanh": (),
}


@st.composite
def epilogues(draw):
    activation = draw(st.sampled_from(["none", "relu", *ACTIVATIONS]))
    residual = draw(st.sampled_from(["none", "before", "after"]))
    return Epilogue(draw(st.booleans()), residual, activation, ACTIVATIONS[activation])


@st.composite
def axes(draw, largest=17, kernels=(3, 1, 2, 5, 7), strides=(1, 1, 2, 3)):
    kernel, dilation = draw(st.sampled_from(kernels)), draw(st.sampled_from([1, 1, 2, 3]))
    before, after = (draw(st.sampled_from([1, 0, 0, 2, 5])) for _ in range(2))
    smallest = max((kernel - 1) * dilation + 1 - before - after, 1)
    size = draw(st.integers(smallest, smallest + largest))
    return Axis(size, kernel, draw(st.sampled_from(strides)), before, after, dilation)


@st.composite
def windows(draw):
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    choices = {1: axes(70, (3, 1, 10, 19)), 2: axes(), 3: axes(3, (3, 1, 2))}
    return tuple(draw(choices[rank]) for _ in range(rank))


def matmuls():
    return st.builds(Matmul, sizes, sizes | st.just(509), sizes, epilogues())


@st.composite
def convs(draw):
    groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
    inputs, outputs = draw(sizes), draw(sizes)
    if groups > 1 and inputs == outputs:
        outputs += 1
    planar = groups == 1 and inputs < 6 and draw(st.booleans())
    batch, window = draw(st.integers(1, 2)), draw(windows())
    return Conv(batch, window, inputs * groups, outputs * groups, groups, draw(epilogues()), planar)


@st.composite
def winograd_convs(draw):
    kernel = draw(st.sampled_from([(3, 3), (3, 3), (3, 3), (3,), (1, 3)]))
    window = tuple(draw(axes(kernels=[taps], strides=[1])) for taps in kernel)
    inputs, outputs = (draw(sizes.filter(lambda size: size >= 8)) for _ in range(2))
    return Conv(draw(st.integers(1, 2)), window, inputs, outputs, 1, draw(epilogues()))


@st.composite
def depthwise_convs(draw, lanes):
    groups = draw(sizes.filter(lambda size: 1 < size < 70))
    width = draw(st.sampled_from([width for width in (1, 1, 2, 4, 8) if width < lanes]))
    channels = groups * width
    return Conv(
        draw(st.integers(1, 2)), draw(windows()), channels, channels, groups, draw(epilogues())
    )


@st.composite
def separables(draw):
    batch, channels = draw(st.integers(1, 2)), draw(sizes.filter(lambda size: size > 1))
    expands, projects = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    inner = epilogues().map(lambda epilogue: replace(epilogue, residual="none"))
    window, expand, project = (draw(axes()), draw(axes())), None, None
    if expands:
        kernel, inputs = draw(st.sampled_from([1, 1, 3])), draw(sizes)
        same = tuple(Axis(axis.size, kernel, 1, kernel // 2, kernel // 2) for axis in window)
        expand = Conv(batch, same, inputs, channels, 1, draw(inner), inputs < 4)
    depthwise = Conv(batch, window, *[channels] * 3, draw(inner if projects else epilogues()))
    if projects:
        points = tuple(Axis(axis.output) for axis in window)
        project = Conv(batch, points, channels, draw(sizes), 1, draw(epilogues()))
    return Separable(expand, depthwise, project)


@st.composite
def strides_of(draw, shape, keep_last=False):
    """Of the shape stored in any order of its axes."""
    free = len(shape) - keep_last
    order = [*draw(st.permutations(range(free))), *range(free, len(shape))]
    stored = dense_strides(tuple(shape[axis] for axis in order))
    return tuple(stored[order.index(axis)] for axis in range(free))


@st.composite
def batch_matmuls(draw):
    batch = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    m, k, n = (draw(sizes) for _ in range(3))
    a, b = draw(strides_of((*batch, m, k))), draw(strides_of((*batch, k, n)))
    if batch and draw(st.booleans()):
        b = (0, *b[1:])
    return BatchMatmul(batch, m, k, n, a, b, draw(epilogues()))


@st.composite
def attentions(draw):
    batch, shared, sharing = (draw(st.integers(1, 2)) for _ in range(3))
    queries, keys, key_depth, value_depth = (draw(sizes) for _ in range(4))
    heads = shared * sharing
    masks = [None, (keys, 0, 0, 1), (0, 0, keys, 1), (0, queries * keys, keys, 1), (0, 0, 1, 0)]
    return Attention(
        batch,
        heads,
        queries,
        keys,
        key_depth,
        value_depth,
        0.3,
        draw(strides_of((batch, heads, queries, key_depth), keep_last=True)),
        draw(strides_of((batch, shared, keys, key_depth), keep_last=True)),
        draw(strides_of((batch, shared, keys, value_depth), keep_last=True)),
        draw(st.sampled_from(masks)),
        causal=keys >= queries and draw(st.booleans()),
        heads_per_key=sharing,
    )
