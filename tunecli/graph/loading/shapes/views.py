"""The operators that rearrange elements, and whose operands are sizes."""

import math

from tunecli.graph.loading.shapes.site import Site, UnknowableError, shapes
from tunecli.ops.task import Shape
from tunecli.sizes import MOST_SIZE, symbols_in


def _is_read(size: int) -> bool:
    """Whether it is a number from the data, which may have any meaning, and not an axis."""
    return any(symbol.least < 0 for symbol in symbols_in(size))


@shapes("Reshape")
def _reshape(site: Site) -> list[Shape]:
    assume, asked = site.assume, site.sizes(1)
    if not site.attributes["allowzero"]:
        asked = _with_copied_axes(site, asked)
    unsure = [at for at, size in enumerate(asked) if size == -1 or not assume.holds(0, size)]
    shape = list(asked)
    for at in unsure:
        quotient = _quotient(site, math.prod(asked[:at] + asked[at + 1 :]) or 1)
        size = asked[at] + assume.equals(asked[at], -1) * (quotient + 1)
        if len(unsure) == 1:
            site.equal(size, quotient, "as many elements in its output as in its input")
        shape[at] = quotient if len(unsure) == 1 else size
    shape = [site.settled(size) for size in shape]
    total = math.prod(site.shape())
    site.equal(math.prod(shape), total, "as many elements in its output as in its input")
    return [tuple(shape)]


def _with_copied_axes(site: Site, asked: list[int]) -> list[int]:
    """A size of 0 stands for the input's own axis.

    An open size that is 0 in some call means the same. Saying so in each formula would keep layers
    from fusing, so a call in which that changes the result is refused, unless its data decide.
    """
    source, assume = site.shape(), site.assume
    given = set(symbols_in([site.graph.shape(name) for name in site.graph.inputs]))
    sizes = [source[at] if size == 0 else size for at, size in enumerate(asked)]
    for at, (size, own) in enumerate(zip(sizes, source, strict=False)):
        if isinstance(size, int) or size == own:
            continue
        # Where the other sizes cannot make the tensor empty, a copied axis would not fit it.
        others = 0 if -1 in sizes else math.prod(sizes[:at] + sizes[at + 1 :])
        if not _is_read(size) and given.issuperset(symbols_in(size)):
            if not _is_read(others):
                site.at_most(assume.minimum(own, 1), size + others, "a size other than 0")
        elif _is_read(size) or not assume.holds(1, size + others):
            sizes[at] = size + assume.equals(size, 0) * own
    return sizes


def _quotient(site: Site, divisor: int) -> int:
    """The size that -1 stands for.

    The other sizes may come from a tensor that was then broadcast with another. The two are taken
    to have been equal, or else every later layer would have an open width.
    """
    for axis, size in enumerate(site.shape()):
        total = math.prod(site.shape())
        for member in site.emitter.broadcasts.members.get(size, ()):
            if total % divisor != 0 and total // size * member % divisor == 0:
                site.unify((0, axis), size=member)
                break
    return math.prod(site.shape()) // divisor


@shapes("Flatten")
def _flatten(site: Site) -> list[Shape]:
    shape, axis = site.shape(), site.attributes["axis"]
    return [(math.prod(shape[:axis]), math.prod(shape[axis:]))]


@shapes("Squeeze")
def _squeeze(site: Site) -> list[Shape]:
    shape, axes = site.shape(), site.numbers(1)
    if not axes:
        # Which axes go, and so the rank, may depend on the call.
        if not all(isinstance(size, int) or site.assume.holds(2, size) for size in shape):
            raise UnknowableError
        return [tuple(size for size in shape if size != 1)]
    axes = [site.axis(axis) for axis in axes]
    for axis in axes:
        site.unify((0, axis), size=1)
    return [tuple(size for axis, size in enumerate(shape) if axis not in axes)]


@shapes("Expand")
def _expand(site: Site) -> list[Shape]:
    asked = site.sizes(1)
    shape = [*[1] * (len(site.shape()) - len(asked)), *asked]
    for axis in range(-len(site.shape()), 0):
        size = site.settled(site.common([site.shape()[axis], shape[axis]]))
        if site.shape()[axis] != 1:
            site.fits(shape[axis], size)
        shape[axis] = size
    site.broadcast([0], onto=tuple(shape))
    return [tuple(site.settled(size) for size in shape)]


@shapes("ConstantOfShape")
def _constant_of_shape(site: Site) -> list[Shape]:
    return [tuple(site.sizes(0))]


@shapes("Tile")
def _tile(site: Site) -> list[Shape]:
    repeats = site.sizes(1)
    if len(repeats) != len(site.shape()):
        raise site.misfit("it needs a number of repeats for each axis")
    for count in repeats:
        site.at_most(0, count, "repeats that are not negative")
    return [tuple(size * count for size, count in zip(site.shape(), repeats, strict=True))]


@shapes("Pad")
def _pad(site: Site) -> list[Shape]:
    shape = list(site.shape())
    axes, pads = site.numbers(3) or range(len(shape)), site.sizes(1)
    if len(pads) != 2 * len(axes):
        raise site.misfit("it needs two pads for each axis")
    for axis, before, after in zip(map(site.axis, axes), pads, pads[len(axes) :], strict=False):
        if site.attributes["mode"] != "constant" and (before, after) != (0, 0):
            site.at_most(1, shape[axis], "an input that is not empty")
        shape[axis] = site.settled(shape[axis] + before + after)
    return [tuple(shape)]


@shapes("Slice")
def _slice(site: Site) -> list[Shape]:
    """Also restates the node with starts that are in range, and with its axes and steps."""
    shape, axes, steps = list(site.shape()), site.numbers(3), site.numbers(4)
    starts, ends = site.sizes(1, clipped=True), site.sizes(2, clipped=True)
    axes = [site.axis(axis) for axis in axes or range(len(starts))]
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise site.misfit("it needs a start, an end and a step other than 0 for each axis")
    for at, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        size, backwards = shape[axis], int(step < 0)
        first = _position(site, starts[at], size, 0, size - backwards)
        last = _position(site, ends[at], size, -backwards, size - backwards)
        span = site.assume.maximum(first - last if backwards else last - first, 0)
        shape[axis] = site.settled(-(-span // abs(step)))
        starts[at] = site.settled(site.assume.maximum(first, 0))
        ends[at] = last - size * backwards
    for position, operand in enumerate((starts, ends, axes, steps), 1):
        site.give(position, site.emitter.constant(operand))
    return [tuple(shape)]


def _position(site: Site, index: int, size: int, least: int, most: int) -> int:
    """An index that may count from the end, brought into a range."""
    assume = site.assume
    if isinstance(index, int) and abs(index) >= MOST_SIZE and not isinstance(size, int):
        return most if index > 0 else assume.minimum(least, most)
    if assume.holds(index, -1):
        return assume.minimum(assume.maximum(index + size, least), most)
    index += assume.less(index, 0) * size
    return assume.minimum(assume.maximum(index, least), most)


@shapes("Split")
def _split(site: Site) -> list[Shape]:
    shape, count = site.shape(), len(site.node.outputs)
    axis = site.axis(site.attributes["axis"])
    share = -(-shape[axis] // count)
    sizes = (
        site.sizes(1)
        if site.has(1)
        else [*[share] * (count - 1), shape[axis] - share * (count - 1)]
    )
    if len(sizes) != count:
        raise site.misfit("it needs a size for each output")
    site.equal(sum(sizes), shape[axis], "parts that add up to its input")
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


@shapes("DepthToSpace", "SpaceToDepth")
def _blocks(site: Site) -> list[Shape]:
    block = site.attributes["blocksize"]
    batch, depth, height, width = (site.shape()[axis] for axis in range(4))
    if site.node.is_a("DepthToSpace"):
        site.equal(depth % block**2, 0, "whole blocks")
        return [(batch, depth // block**2, height * block, width * block)]
    for size in (height, width):
        site.equal(size % block, 0, "whole blocks")
    return [(batch, depth * block**2, height // block, width // block)]
