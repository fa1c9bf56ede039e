"""What samples say of a model's open axes: which of them stay open, and at which sizes."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from tunecli.graph.loading.inputs.axes import batch_axes, evaluate_name, is_one_step
from tunecli.graph.loading.inputs.flags import SizeRange, size_range
from tunecli.ops.task import Shape
from tunecli.records.types import Calls, Options
from tunecli.workloads.samples.sources import Inputs, Samples

_MOST_KINDS = 64
"""Of calls, which the log's first line lists."""


def sample_calls(inputs: Inputs, samples: Samples) -> list[Calls]:
    """Each combination of the open axes' sizes that occurred, with how often it did."""
    counts: Counter[tuple[tuple[str, int], ...]] = Counter()
    weights = samples.counts or [1] * len(samples.shapes)
    for shapes, weight in zip(samples.shapes, weights, strict=True):
        counts[tuple(axis_sizes(inputs, shapes).items())] += weight
    return [Calls(dict(sizes), total) for sizes, total in sorted(counts.items())]


def axis_sizes(inputs: Inputs, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """One call's size of each open axis, except those that follow from the others."""
    sizes = {
        axis: size
        for name, (axes, _) in inputs.items()
        for axis, size in zip(axes or (), shapes.get(name, ()), strict=False)
        if isinstance(axis, str)
    }
    return {
        axis: size
        for axis, size in sizes.items()
        if evaluate_name(axis, sizes) is None or is_one_step(axis)
    }


def any_within_samples(
    inputs: Inputs, samples: Samples, calls: Iterable[Mapping[str, Shape]]
) -> bool:
    """Whether one of the calls lies within the samples' range of each axis but the batch axes."""
    sampled, batch = [kind.sizes for kind in sample_calls(inputs, samples)], _batch_axes(inputs)
    ranges = {
        axis: range(min(one[axis] for one in sampled), max(one[axis] for one in sampled) + 1)
        for axis in sampled[0].keys() - batch
    }
    sizes = (axis_sizes(inputs, shapes) for shapes in calls)
    return any(all(own.get(axis) in ranges[axis] for axis in ranges) for own in sizes)


def sample_dims(
    inputs: Inputs, calls: Sequence[Calls], shaped: Collection[str] = ()
) -> dict[str, int | str]:
    """An axis on which all calls agree is fixed, unless it is a batch axis. The rest stay open.

    The axes of the `shaped` inputs have their sizes from `--input-shapes`, and are left out.
    """
    batch = _batch_axes(inputs)
    bound = {axis for name in shaped if name in inputs for axis in inputs[name][0] or ()}
    dims: dict[str, int | str] = {}
    for axis in calls[0].sizes:
        if axis in bound:
            continue
        ordered = sorted(calls, key=lambda kind: kind.sizes[axis])
        least, middle, most = (
            kind.sizes[axis] for kind in (ordered[0], _median(ordered), ordered[-1])
        )
        if least < most:
            dims[axis] = str(SizeRange(sizes=(least, middle, most)))
        else:
            dims[axis] = str(SizeRange(sizes=(least,))) if axis in batch else least
    return dims


def open_dims(dims: Mapping[str, int | str]) -> dict[str, int | str]:
    """With the fixed axes open too, as they are in a session."""
    return {
        axis: str(SizeRange(sizes=(size,))) if isinstance(size, int) else size
        for axis, size in dims.items()
    }


def sample_traffic(inputs: Inputs, samples: Samples, options: Options) -> tuple[Calls, ...]:
    """The calls that a run is tuned for, in the axes for which it was not given a range.

    A lowered precision runs only at the samples' sizes, so then only a batch axis keeps its range.
    """
    calls, batch = sample_calls(inputs, samples), _batch_axes(inputs)
    axes = [
        axis
        for axis in calls[0].sizes
        if isinstance(sizes := options.dims.get(axis), str)
        and (
            not size_range(sizes).is_limited
            or (options.max_error is not None and axis not in batch)
        )
    ]
    return summarised(calls, axes)


def summarised(calls: Sequence[Calls], axes: Collection[str]) -> tuple[Calls, ...]:
    """A few kinds of call that stand for them all, with the sizes of these axes only.

    Calls of similar sizes are merged into their median, so a rare kind, such as a decoder's prompt
    among its tokens, is kept.
    """
    if not axes:
        return ()
    for coarseness in count():
        # The first pass tells apart any two sizes that an axis can have.
        step = 2.0 ** (coarseness - 4) if coarseness else 1e-12
        groups: dict[tuple[int, ...], list[Calls]] = defaultdict(list)
        for kind in calls:
            groups[tuple(int(math.log1p(kind.sizes[axis]) / step) for axis in axes)].append(kind)
        if len(groups) <= _MOST_KINDS:
            break
    return tuple(
        Calls(
            {axis: _median(group).sizes[axis] for axis in axes}, sum(kind.count for kind in group)
        )
        for group in groups.values()
    )


def _batch_axes(inputs: Inputs) -> set[str]:
    return batch_axes({name: axes for name, (axes, _) in inputs.items()})


def _median(ordered: Sequence[Calls]) -> Calls:
    left = sum(kind.count for kind in ordered) // 2
    for kind in ordered:
        if (left := left - kind.count) < 0:
            return kind
    return ordered[-1]
