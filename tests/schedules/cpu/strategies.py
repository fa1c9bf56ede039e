"""Awkward tasks for property tests: sizes of one, primes, and less than a vector."""

from dataclasses import replace

from hypothesis import strategies as st

from tunecli.ops.attention import Attention
from tunecli.ops.cache import Append, Part
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.ops.separable import Separable
from tunecli.ops.strided import dense_strides
from tunecli.sizes import Symbol, symbols_in

sizes = st.sampled_from([17, 1, 2, 3, 5, 8, 13, 16, 31, 48, 64, 67, 131])
EDGES = [*range(20), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 67, 97, 127, 128, 129]
"""Nothing, one, primes, and the neighbours of tiles, vectors and blocks."""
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
def extents(draw, name, fixed, opened, least=0, most=129):
    """A fixed size or, mostly where the task is to be open, a symbol of that typical size."""
    size = draw(fixed)
    if opened and draw(st.sampled_from([True, True, True, False])):
        return Symbol(name, least, max(most, size), size).size
    return size


def calls(task):
    """Values for a task's symbols."""
    return st.fixed_dictionaries(
        {
            one.name: st.sampled_from(
                [one.least + size for size in EDGES if one.least + size <= one.most]
            )
            for one in symbols_in(task)
        }
    )


def batches(opened):
    return extents("batch", st.integers(1, 2), opened, most=3)


@st.composite
def epilogues(draw):
    activation = draw(st.sampled_from(["none", "relu", *ACTIVATIONS]))
    residual = draw(st.sampled_from(["none", "before", "after", "times"]))
    return Epilogue(draw(st.booleans()), residual, activation, ACTIVATIONS[activation])


@st.composite
def axes(draw, largest=17, kernels=(3, 1, 2, 5, 7), strides=(1, 1, 2, 3), name=None):
    """With a name, its size may be open."""
    kernel, dilation = draw(st.sampled_from(kernels)), draw(st.sampled_from([1, 1, 2, 3]))
    before, after = (draw(st.sampled_from([1, 0, 0, 2, 5])) for _ in range(2))
    smallest = max((kernel - 1) * dilation + 1 - before - after, 1)
    fixed = st.integers(smallest, smallest + largest)
    size = draw(extents(name, fixed, name, smallest - 1, smallest + 2 * largest))
    return Axis(size, kernel, draw(st.sampled_from(strides)), before, after, dilation)


@st.composite
def windows(draw, opened=False):
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    choice = {1: (70, (3, 1, 10, 19)), 2: (), 3: (3, (3, 1, 2))}[rank]
    return tuple(draw(axes(*choice, name=opened and name)) for name in "whd"[:rank])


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
def winograd_convs(draw, opened=False, long=False):
    longer = [(7,), (5,), (11,), (5, 5), (1, 7), (4,), (6,), (9,), (13,)]
    kernel = draw(st.sampled_from(longer if long else [(3, 3), (3, 3), (3, 3), (3,), (1, 3)]))
    window = tuple(
        draw(axes(70 if len(kernel) == 1 else 17, [taps], [1], name=opened and name))
        for taps, name in zip(kernel, "hw", strict=False)
    )
    inputs, outputs = (draw(sizes.filter(lambda size: size >= 8)) for _ in range(2))
    return Conv(draw(batches(opened)), window, inputs, outputs, 1, draw(epilogues()))


@st.composite
def depthwise_convs(draw, lanes, opened=False):
    groups = draw(sizes.filter(lambda size: 1 < size < 70))
    width = draw(st.sampled_from([width for width in (1, 1, 2, 4, 8) if width < lanes]))
    channels = groups * width
    return Conv(
        draw(batches(opened)), draw(windows(opened)), channels, channels, groups, draw(epilogues())
    )


@st.composite
def narrow_depthwise_convs(draw, lanes, opened=False):
    conv = draw(depthwise_convs(lanes, opened))
    precision = draw(st.sampled_from(["int8", "int8", "int16", "bfloat16"]))
    levels = draw(st.sampled_from(["uint8", "uint16"][: 1 + (precision == "int16")]))
    x = draw(st.sampled_from(["bfloat16" if precision == "bfloat16" else levels, "float32"]))
    measured = x == "float32" and precision != "bfloat16" and draw(st.booleans())
    y = draw(st.sampled_from(["float32", "uint8", "bfloat16"]))
    return narrowed(conv, Formats(precision, "tensor" if measured else "fixed", levels, x, y=y))


@st.composite
def integer_depthwise_convs(draw, opened=False):
    channels = draw(sizes.filter(lambda size: size > 1) | st.sampled_from([32, 96, 144]))
    rows, columns = (draw(axes(name=opened and name)) for name in "hw")
    window = rows, replace(columns, dilation=1)
    epilogue = replace(draw(epilogues()), residual="none")
    conv = Conv(draw(batches(opened)), window, channels, channels, channels, epilogue)
    precision, stored = draw(st.sampled_from([("int8", "uint8"), ("int16", "uint16")]))
    short = precision == "int8" and draw(st.booleans())
    return narrowed(
        conv, Formats(precision, "fixed", stored, stored, y=stored, short_weights=short)
    )


@st.composite
def integer_winograd_convs(draw, lanes):
    window = tuple(
        Axis(draw(st.integers(5, 19)), 3, 1, *(draw(st.integers(0, most)) for most in (3, 2)), gap)
        for gap in draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 2)]))
    )
    channels = 2 * lanes * draw(st.sampled_from([1, 3, 16, 17])), max(draw(sizes), 8)
    conv = Conv(draw(batches(False)), window, *channels, 1, draw(epilogues()))
    scaling, x = draw(
        st.sampled_from([("fixed", "uint8"), ("fixed", "float32"), ("tensor", "float32")])
    )
    y = draw(st.sampled_from(["uint8", "float32", "bfloat16"]))
    residual = "float32" if conv.epilogue.residual == "none" else y
    short = draw(st.booleans())
    return narrowed(conv, Formats("int8", scaling, "uint8", x, residual, y, short_weights=short))


@st.composite
def separables(draw, opened=False):
    batch, channels = draw(batches(opened)), draw(sizes.filter(lambda size: size > 1))
    expands, projects = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    inner = epilogues().map(lambda epilogue: replace(epilogue, residual="none"))
    window, expand, project = tuple(draw(axes(name=opened and name)) for name in "hw"), None, None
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
def batch_matmuls(draw, opened=False):
    batch = tuple(draw(st.lists(extents("batch", st.integers(1, 3), opened, most=3), max_size=2)))
    m, k, n = (draw(extents(name, sizes, opened)) for name in "mkn")
    a, b = draw(strides_of((*batch, m, k))), draw(strides_of((*batch, k, n)))
    if batch and draw(st.booleans()):
        b = (0, *b[1:])
    return BatchMatmul(batch, m, k, n, a, b, draw(epilogues()))


@st.composite
def byte_matmuls(draw, opened=False):
    task = draw(batch_matmuls(opened))
    a, b = ((*draw(strides_of(one, keep_last=True)), 1) for one in (task.a_shape, task.b_shape))
    return BatchMatmul(task.batch, task.m, task.k, task.n, a, b, dtype="int8")


@st.composite
def attentions(draw, opened=False, few=False):
    batch, shared, sharing = draw(batches(opened)), *(draw(st.integers(1, n)) for n in (2, 7))
    queries = draw(
        extents("queries", st.integers(1, 4) if few else sizes, opened, most=4 if few else 129)
    )
    others, key_depth, value_depth = draw(extents("keys", sizes, opened)), draw(sizes), draw(sizes)
    form = draw(st.sampled_from(["self", "longer", "cross"]))
    keys, heads = {"self": queries, "cross": others}.get(form, queries + others), shared * sharing
    storage = draw(st.sampled_from(["", "", "float16", "int16", "int8"]))

    def strides(*shape):
        return draw(strides_of((batch, *shape), keep_last=True))

    def rows(depth):
        if storage.startswith("int"):
            return dense_strides((batch, shared, keys + 3, depth))[:3]
        return strides(shared, keys, depth)

    masks = [None, (keys, 0, 0, 1), (0, 0, keys, 1), (0, queries * keys, keys, 1), (0, 0, 1, 0)]
    masks.append((queries * keys, 0, keys, 1))
    return Attention(
        *(batch, heads, queries, keys, key_depth, value_depth, 0.3),
        strides(heads, queries, key_depth),
        rows(key_depth),
        rows(value_depth),
        draw(st.sampled_from(masks)),
        causal=form != "cross" and draw(st.booleans()),
        heads_per_key=sharing,
        mask_drops=draw(st.booleans()),
        storage=storage,
        cap=draw(st.sampled_from([0.0, 0.0, 2.5])),
        sinks=draw(st.booleans()),
    )


@st.composite
def appends(draw, opened=False):
    batch, heads, half = draw(batches(opened)), draw(st.integers(1, 3)), draw(sizes)
    past, new = (draw(extents(name, sizes, opened)) for name in ("past", "new"))
    rotated, placed = draw(st.booleans()), draw(st.booleans())

    def strides(*shape):
        return draw(strides_of((batch, *shape), keep_last=True))

    parts = [
        Part(heads, depth, strides(heads, new, depth), strides(heads, past, depth), turned)
        for depth, turned in ((2 * half, rotated), (draw(sizes), False))
    ]
    if rotated:
        parts.append(Part(2 * heads, 2 * half, strides(2 * heads, new, 2 * half), None, True))
    return Append(
        *(batch, past, new, past + new + 2 * placed, tuple(parts)),
        rotary_strides=strides(new, 2 * half) if rotated else None,
        used=past + new if placed else None,
        packing=draw(st.sampled_from(["", "int16", "int8"])),
    )


PLAIN_SOFTMAX = {"cap": 0.0, "sinks": False}


@st.composite
def narrow_attentions(draw, opened=False):
    task = replace(draw(attentions(opened).filter(lambda task: not task.storage)), **PLAIN_SOFTMAX)
    return replace(task, rounding=draw(st.sampled_from(["int8", "int16", "bfloat16"])))
