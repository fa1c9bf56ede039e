"""The operators whose outputs have a length that is counted or given when the model runs."""

import math

from onnx import TensorProto

from tunecli.graph.loading.shapes.arithmetic import whole_numbers
from tunecli.graph.loading.shapes.data_dependent import TYPICAL_LENGTH, read_size
from tunecli.graph.loading.shapes.site import Site, shapes
from tunecli.ops.task import Shape


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@shapes("Range")
def _range(site: Site) -> list[Shape]:
    start, limit, step = (whole_numbers(name, site.emitter) for name in site.node.inputs)
    if start is not None and limit is not None and step is not None:
        span, by = limit.item() - start.item(), step.item()
        if isinstance(by, int) and by:
            return [(site.assume.maximum(-(-span // by), 0),)]
    first, last, delta = site.node.inputs
    length, by = (
        site.emit("Cast", value, to=TensorProto.DOUBLE)
        for value in (site.emit("Sub", last, first), delta)
    )
    steps = site.emit("Relu", site.emit("Ceil", site.emit("Div", length, by)))
    count = site.emit("Cast", steps, to=TensorProto.INT64)
    return [(read_size(site.emitter, site.node, count, 0, TYPICAL_LENGTH),)]


@shapes("TopK")
def _top(site: Site) -> list[Shape]:
    axis, count = site.axis(site.attributes["axis"]), site.sizes(1)[0]
    site.at_most(count, site.shape()[axis], "a K that is no larger than its axis")
    return [_replaced(site.shape(), axis, count)] * 2


@shapes("OneHot")
def _one_hot(site: Site) -> list[Shape]:
    shape = site.shape()
    site.give(1, site.emit("Cast", site.node.inputs[1], to=TensorProto.INT64))
    axis = site.axis(site.attributes["axis"], len(shape) + 1)
    return [(*shape[:axis], site.sizes(1)[0], *shape[axis:])]


@shapes("NonZero")
def _non_zero(site: Site) -> list[Shape]:
    return [(max(len(site.shape()), 1), site.counted(math.prod(site.shape())))]


def _along(site: Site) -> tuple[Shape, int]:
    """The input's shape and the axis to select along, of the flattened input if none is named."""
    if "axis" in site.attributes:
        return site.shape(), site.axis(site.attributes["axis"])
    return (math.prod(site.shape()),), 0


@shapes("Compress")
def _compress(site: Site) -> list[Shape]:
    shape, axis = _along(site)
    most = site.assume.minimum(shape[axis], site.shape(1)[0])
    return [_replaced(shape, axis, site.counted(most))]


@shapes("Unique", always=True)
def _unique(site: Site) -> list[Shape]:
    shape, axis = _along(site)
    count = site.counted(shape[axis])
    return [_replaced(shape, axis, count), (count,), (shape[axis],), (count,)]


@shapes("NonMaxSuppression")
def _suppression(site: Site) -> list[Shape]:
    site.unify((0, 0), (1, 0))
    site.unify((0, 1), (1, 2))
    site.unify((0, 2), size=4)
    return [(site.counted(math.prod(site.shape(1))), 3)]
