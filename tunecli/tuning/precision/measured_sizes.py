"""The sizes at which a precision's error was measured, beyond which it is not used."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

from tunecli.graph.loading.inputs.axes import batch_axes, named_axes
from tunecli.graph.loading.inputs.flags import parse_input_shapes, size_range
from tunecli.graph.precision.size_guard import guarded
from tunecli.graph.program import Program
from tunecli.ops.task import Shape
from tunecli.records.precision import MeasuredAxis, sizes_text
from tunecli.records.types import Options
from tunecli.sizes import Size, bounds, minimum

_logger = logging.getLogger(__name__)


class DeclaredAxes:
    """A program's inputs as its ONNX file declares them, whatever sizes it was given."""

    def __init__(self, program: Program) -> None:
        self._shapes = {name: program.buffers[name].shape or () for name in program.inputs}
        self._declared = {
            name: named_axes(name, program.description.axes.get(name) or (None,) * len(shape)) or ()
            for name, shape in self._shapes.items()
        }
        self._batch = batch_axes(self._declared)

    def rows(self, shapes: Mapping[str, Shape]) -> int:
        """A call's batch size."""
        sizes = (shapes[name][at] for name, at, axis in self._places() if axis in self._batch)
        return next(sizes, 1)

    def measured(self, calls: Sequence[Mapping[str, Shape]]) -> tuple[MeasuredAxis, ...]:
        """Each axis but the batch axes and those that have the size that the file gives them."""
        found: dict[tuple[str, tuple[int, ...]], MeasuredAxis] = {}
        for name, at, axis in self._guarded():
            sizes = tuple(shapes[name][at] for shapes in calls)
            if {*sizes} != {axis}:
                label = axis if isinstance(axis, str) else f"{name}:{at}"
                found.setdefault(
                    (label, sizes), MeasuredAxis(label, name, at, min(sizes), max(sizes))
                )
        return tuple(found.values())

    def tuned(self, options: Options) -> tuple[MeasuredAxis, ...]:
        """For a log of version 2, which has only the sizes that it was tuned for."""
        given = parse_input_shapes(options.input_shapes) if options.input_shapes else {}
        found: dict[str, MeasuredAxis] = {}
        for name, at, axis in self._guarded():
            size = given[name][at] if name in given else options.dims.get(str(axis))
            if size is not None and size != axis:
                named = size_range(size)
                ends = named.sizes or (named.least, named.most)
                label = axis if isinstance(axis, str) else f"{name}:{at}"
                found.setdefault(label, MeasuredAxis(label, name, at, ends[0], ends[-1]))
        return tuple(found.values())

    def within(self, measured: Sequence[MeasuredAxis]) -> Size:
        """Positive for a call at the measured sizes."""
        ranges = {
            (name, at): (axis, axis) for name, at, axis in self._guarded() if isinstance(axis, int)
        }
        ranges |= {(axis.input, axis.axis): (axis.least, axis.most) for axis in measured}
        sizes = {(name, at): self._shapes[name][at] for name, at, _ in self._places()}
        rooms = (
            room
            for place, (least, most) in ranges.items()
            if place in sizes
            for room in (sizes[place] - least + 1, most - sizes[place] + 1)
        )
        return reduce(minimum, dict.fromkeys(room for room in rooms if bounds(room)[0] < 1), 1)

    def _places(self) -> Iterator[tuple[str, int, int | str]]:
        for name, axes in self._declared.items():
            yield from ((name, at, axis) for at, axis in enumerate(axes))

    def _guarded(self) -> Iterator[tuple[str, int, int | str]]:
        for name, at, axis in self._places():
            leads = isinstance(axis, int) and at == 0 and len(self._declared[name]) > 1
            if axis not in self._batch and not leads:
                yield name, at, axis


def kept_to_sizes(
    own: Program, measured: Sequence[MeasuredAxis], lowered: Callable[[], Program]
) -> Program:
    """A program that is the `lowered` one at the measured sizes, and `own` at any other."""
    within, sizes = (
        DeclaredAxes(own).within(measured),
        sizes_text(measured) or "the file's own sizes",
    )
    least, most = bounds(within)
    if most < 1:
        _logger.warning(
            f"the log measured its precision's error at {sizes}, so at these sizes the model "
            "keeps its own precision; tune with samples of these sizes to lower it"
        )
        return own
    return lowered() if least > 0 else guarded(lowered(), own, within, sizes)
