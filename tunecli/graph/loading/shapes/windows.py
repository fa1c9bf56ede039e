"""Convolutions, pools and resizing."""

import math

import numpy as np
from onnx import TensorProto

from tunecli.graph.loading.shapes.arithmetic import LARGEST_EXACT_FLOAT
from tunecli.graph.loading.shapes.data_dependent import TYPICAL_LENGTH, read_size
from tunecli.graph.loading.shapes.site import Site, UnknowableError, shapes
from tunecli.graph.semantics.windows import window_axes
from tunecli.ops.task import Shape
from tunecli.sizes import typical

_FINEST_EXACT_SCALE = 1 << 6
_WINDOW = "an input that is at least as large as its window"


def _kernel(site: Site, position: int) -> Shape:
    for axis, size in enumerate(site.attributes.get("kernel_shape", ()), 2):
        if not isinstance(site.shape(position)[axis], int):
            site.unify((position, axis), size=size)
    kernel = site.shape(position)[2:]
    if not all(isinstance(size, int) for size in kernel):
        raise UnknowableError
    if len(kernel) != len(site.shape()) - 2 or not kernel:
        raise site.misfit("the weight does not suit the input's rank")
    return kernel


@shapes("Conv", "ConvInteger", "QLinearConv")
def _convolution(site: Site) -> list[Shape]:
    weight = 3 if site.node.is_a("QLinearConv") else 1
    axes = window_axes(site.node, site.shape()[2:], _kernel(site, weight))
    site.unify((0, 1), size=site.shape(weight)[1] * site.attributes["group"])
    for axis in axes:
        site.at_most(1, axis.output, _WINDOW)
    return [(site.shape()[0], site.shape(weight)[0], *(axis.output for axis in axes))]


@shapes("ConvTranspose", always=True)
def _transposed_convolution(site: Site) -> list[Shape]:
    """ONNX's inference adds `output_padding` to a SAME output, and refuses a small one."""
    kernel, attributes = _kernel(site, 1), site.attributes
    rank = len(kernel)
    if not isinstance(site.shape()[1], int):
        site.unify((0, 1), (1, 0))
    pads, sizes = attributes.get("pads", (0,) * 2 * rank), []
    for at, size in enumerate(site.shape()[2:]):
        stride, dilation = (
            attributes.get(key, (1,) * rank)[at] for key in ("strides", "dilations")
        )
        extra = attributes.get("output_padding", (0,) * rank)[at]
        whole = stride * (size - 1) + extra + (kernel[at] - 1) * dilation + 1
        if "output_shape" in attributes:
            sizes.append(attributes["output_shape"][at - rank])
        elif attributes["auto_pad"].startswith("SAME"):
            sizes.append(site.assume.minimum(whole, size * stride))
        else:
            sizes.append(whole - pads[at] - pads[rank + at])
        site.at_most(1, size, "an input that is not empty")
        site.at_most(1, sizes[-1], "pads that leave an output")
    return [(site.shape()[0], site.shape(1)[1] * attributes["group"], *sizes)]


@shapes("AveragePool", "LpPool", "MaxPool")
def _pool(site: Site) -> list[Shape]:
    if len(site.attributes["kernel_shape"]) != len(site.shape()) - 2:
        raise site.misfit("the window does not suit the input's rank")
    sizes = []
    for axis in window_axes(site.node, site.shape()[2:], site.attributes["kernel_shape"]):
        size = axis.output
        if site.attributes["ceil_mode"]:
            room = axis.size + axis.pad_before + axis.pad_after - axis.reach
            # A last window that would start in the padding is left out.
            inside = (axis.size + axis.pad_before - 1) // axis.stride
            size = site.assume.minimum(-(-room // axis.stride), inside) + 1
        site.at_most(1, size, _WINDOW)
        site.at_most(1, axis.size, "an input that is not empty")
        sizes.append(size)
    return [(*site.shape()[:2], *sizes)] * 2


@shapes("Col2Im")
def _columns_to_image(site: Site) -> list[Shape]:
    image, block = site.sizes(1), tuple(site.numbers(2) or ())
    axes = window_axes(site.node, tuple(image), block)
    site.unify((0, 2), size=math.prod(axis.output for axis in axes))
    return [(site.shape()[0], site.shape()[1] // math.prod(block), *image)]


@shapes("Resize", always=True)
def _resize(site: Site) -> list[Shape]:
    shape = list(site.shape())
    axes = [site.axis(axis) for axis in site.attributes.get("axes", range(len(shape)))]
    if site.graph.size(site.node.inputs[3 if site.has(3) else 2]) != len(axes):
        raise site.misfit("it needs a scale or a size for each axis")
    if not site.has(3):
        sizes = [_scaled(site, shape[axis], at) for at, axis in enumerate(axes)]
    elif site.attributes["keep_aspect_ratio_policy"] == "stretch":
        sizes = site.sizes(3)
    else:
        sizes = _in_proportion(site, [shape[axis] for axis in axes])
    for axis, size in zip(axes, sizes, strict=True):
        if size != shape[axis] and not isinstance(shape[axis], int):
            site.at_most(1, shape[axis], "an input that is not empty")
        shape[axis] = size
    return [tuple(shape)]


def _in_proportion(site: Site, sizes: list[int]) -> list[int]:
    if not all(isinstance(size, int) and size for size in sizes):
        raise UnknowableError
    own = np.array(sizes, np.float32)
    scales = np.array(site.numbers(3), np.float32) / own
    fits = site.attributes["keep_aspect_ratio_policy"] == "not_larger"
    return np.floor(own * (scales.min() if fits else scales.max()) + 0.5).astype(int).tolist()


def _scaled(site: Site, size: int, at: int) -> int:
    """The product is rounded to float32 first, as runtimes do: 640 by 0.7 is 448."""
    scales = site.graph.constants.get(site.node.inputs[2])
    usual = TYPICAL_LENGTH if at > 1 else typical(size)
    if scales is not None:
        scale = np.float32(scales.flat[at])
        if not 0 < scale < np.inf:
            raise site.misfit("its scales must be positive")
        usual = int(np.float32(typical(size)) * scale)
        above, below = float(scale).as_integer_ratio()
        if isinstance(size, int):
            return usual
        if below <= _FINEST_EXACT_SCALE:
            if above.bit_count() > 1:
                site.at_most(size * above, LARGEST_EXACT_FLOAT, "a size that a float holds")
            return size * above // below
        # A third, say, that was rounded up still gives a third of a multiple of three.
        divisor = max(round(below / above), 1)
        if 0 <= above * divisor - below < below / LARGEST_EXACT_FLOAT and size % divisor == 0:
            site.at_most(size, LARGEST_EXACT_FLOAT, "a size that a float holds")
            return size // divisor
    factor = site.emit("Gather", site.node.inputs[2], site.emitter.constant(at))
    length = site.emit("Cast", site.emitter.constant(size), to=TensorProto.FLOAT)
    resized = site.emit("Cast", site.emit("Mul", length, factor), to=TensorProto.INT64)
    return read_size(site.emitter, site.node, resized, 0, max(usual, 1), f"{site.node.name}:{at}")
