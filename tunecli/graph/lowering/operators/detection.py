"""The operators after a detector's network: choosing boxes, and pooling the features in them."""

from collections.abc import Sequence

from tunecli.graph.lowering.expression import (
    TRUE,
    Expr,
    apply,
    cast,
    constant,
    reduce,
    select,
    within,
    working_dtype,
)
from tunecli.graph.lowering.indices import (
    Index,
    Indices,
    as_value,
    new_axes,
    unflatten,
    variables,
)
from tunecli.graph.lowering.operators.elementwise import clip, fold
from tunecli.graph.lowering.operators.joins import scalar
from tunecli.graph.lowering.operators.rows import Row
from tunecli.graph.lowering.operators.selection import Flags, selected
from tunecli.graph.lowering.operators.sorting import LAST_ENTRY, entry, position_in
from tunecli.graph.lowering.repetition import repeated
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import (
    Tensor,
    channels_last,
    natural_order,
    row_major,
    strided,
)
from tunecli.graph.program import Slot
from tunecli.sizes import MOST_SIZE, Size

_MOST_SAMPLES = 1 << 12
"""Along one side of one of RoiAlign's bins."""


def _chosen(index: Index, values: Sequence[Expr]) -> Expr:
    value = values[0]
    for position, other in enumerate(values[1:], 1):
        value = select(index.equals(position), other, value)
    return value


def _largest(call: Call, values: Tensor, most: int = MOST_SIZE) -> Size:
    """The largest of some int64 values, or 0, as a size."""
    row = Row(values, [Index()] * values.rank, range(values.rank))
    return call.measure(Tensor((), "int64", lambda _: apply("max", row.reduce("max"), 0)), most)


class _Candidates:
    """For each class, the boxes whose score passes the threshold, in rows of one length.

    Few boxes pass in any class, so those are picked first, by a pass that takes whole vectors.
    """

    def __init__(self, call: Call, scores: Tensor, least: Expr | None) -> None:
        batch, classes, boxes = scores.shape

        def passes(score: Expr) -> Expr:
            return TRUE if least is None else score > least

        def in_any_class(at: Indices) -> Expr:
            return passes(Row(scores, (at[0], Index(), at[1]), [1]).reduce("peak"))

        shortlist = Flags.of(call, call.reusable(Tensor((batch, boxes), "bool", in_any_class)))
        listed = shortlist.places(_largest(call, Tensor((batch,), "int64", shortlist.count)))

        def in_this_class(at: Indices) -> Expr:
            score = scores((*at[:2], Index.of(listed(at[::2]))))
            return within(as_value(at[2]) < shortlist.count(at[:1]), passes(score), False)

        self._flags = Flags.of(
            call, Tensor((batch, classes, listed.shape[1]), "bool", in_this_class)
        )
        self.most = _largest(call, Tensor((batch, classes), "int64", self._flags.count))
        found = self._flags.places(self.most)

        def place(at: Indices) -> Expr:
            return within(self.exists(at), listed((at[0], Index.of(found(at)))), 0)

        self.places = call.reusable(Tensor(found.shape, "int64", place))
        """The first box stands in past a row's end."""

    def exists(self, at: Indices) -> Expr:
        return as_value(at[2]) < self._flags.count(at[:2])


@lowers("NonMaxSuppression")
def suppress(call: Call, *, center_point_box: int = 0) -> Tensor:
    """Each trip takes the best box that is left of every class, and drops those it overlaps."""
    builder, boxes, scores = call.builder, call.stored(0), call.stored(1)
    limit, overlap, least = (
        scalar(call.stored(at)) if call.has(at) and call.shape(at) != (0,) else None
        for at in (2, 3, 4)
    )
    classes = scores.shape[:2]
    candidates = _Candidates(call, scores, least)
    length, places, is_candidate = candidates.most, candidates.places, candidates.exists

    def corner(at: Indices) -> Expr:
        box = Index.of(places(at[:3]))
        numbers = [boxes((at[0], box, Index(number))) for number in range(4)]
        return _chosen(at[3], _corners(numbers, bool(center_point_box)))

    def first(at: Indices) -> Expr:
        score = scores((*at[:2], Index.of(places(at))))
        return select(is_candidate(at), entry(score, at[2], descending=True), LAST_ENTRY)

    corners = Tensor((*places.shape, 4), boxes.dtype, corner, nodes=(call.node,))
    builder.store(corners, (0, 1, 3, 2))
    wanted = clip(constant(0, "int64") if limit is None else limit, 0, length)
    trips = call.measure(Tensor((), "int64", lambda _: wanted), MOST_SIZE)
    history = builder.allocate_stack(trips, classes, "int64")
    taken = strided(history, (trips, *classes), "int64")
    going = Slot(builder.fill(None, Tensor((), "bool", lambda _: TRUE), ()).buffer)

    def following(left: Tensor, trip: Size) -> Tensor:
        best = Tensor(classes, "int64", lambda at: Row(left, (*at, Index()), [2]).reduce("min"))
        builder.fill(Slot(history.buffer, trip * history.strides[0]), best, row_major(2))
        best = Tensor(classes, "int64", lambda at: taken((Index(trip), *at)))
        any_left = Row(best, [Index()] * 2, [0, 1]).reduce("min") < LAST_ENTRY
        builder.fill(going, Tensor((), "bool", lambda _: any_left), ())

        def element(at: Indices) -> Expr:
            winner = best(at[:2])
            place = position_in(select(winner < LAST_ENTRY, winner, 0))
            kept, other = (
                [corners((*at[:2], box, Index(number))) for number in range(4)]
                for box in (place, at[2])
            )
            dropped = _overlap_exceeds(kept, other, 0 if overlap is None else overlap)
            return select(dropped | left(at).equals(winner), LAST_ENTRY, left(at))

        return Tensor(left.shape, "int64", element)

    _, made = repeated(call, Tensor(places.shape, "int64", first), trips, following, going)
    order = (*classes, made)
    kept = Tensor(order, "bool", lambda at: taken((at[2], *at[:2])) < LAST_ENTRY)
    _, found = selected(call, kept)

    def result(at: Indices) -> Expr:
        *row, trip = unflatten(Index.of(found(at[:1])), order) if kept.size else [Index()] * 3
        box = places((*row, position_in(taken((trip, *row)))))
        return _chosen(at[1], [*map(as_value, row), box])

    return call.result(result)


def _corners(numbers: list[Expr], centred: bool) -> list[Expr]:
    """The two least coordinates of a box, and then the two greatest."""
    pairs = list(zip(numbers[:2], numbers[2:], strict=True))
    if centred:
        return [centre + size / side for side in (-2, 2) for centre, size in pairs]
    return [*(apply("min", *pair) for pair in pairs), *(apply("max", *pair) for pair in pairs)]


def _overlap_exceeds(first: list[Expr], second: list[Expr], limit: Expr | float) -> Expr:
    """Whether the intersection over the union does. A box with no area overlaps nothing."""
    height, width = (
        apply("min", first[axis + 2], second[axis + 2]) - apply("max", first[axis], second[axis])
        for axis in (0, 1)
    )
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (areas[0] + areas[1] - shared) > limit)


@lowers("RoiAlign")
def align(
    call: Call,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    x, regions, images = map(call.stored, range(3))
    call.require(mode in ("avg", "max") and x.rank == 4 and regions.shape[1:] == (4,))
    call.require(images.shape == regions.shape[:1])
    call.assume_elements(x.size)
    centred = coordinate_transformation_mode == "half_pixel"
    sides = [
        _Side(call, regions, axis, spatial_scale, centred, sampling_ratio) for axis in range(2)
    ]

    def element(at: Indices) -> Expr:
        image = Index.of(cast(images(at[:1]), "int64")).checked(x.shape[0])
        samples = new_axes(side.most for side in sides)
        rows, columns = (
            side.neighbours(at[0], cell, sample)
            for side, cell, sample in zip(sides, at[2:], samples, strict=True)
        )
        terms = [a * b * x((image, at[1], i, j)) for i, a in rows for j, b in columns]
        counts = [side.count(at[:1]) for side in sides]
        taken = samples[0].below(Index.of(counts[0])) & samples[1].below(Index.of(counts[1]))
        count = counts[0] * counts[1]
        if mode == "max":
            best = reduce(
                "max", select(taken, fold("max", *terms), -float("inf")), variables(samples)
            )
            return select(count > 0, best, 0)
        total = reduce("add", select(taken, fold("add", *terms), 0), variables(samples))
        return total / cast(apply("max", count, 1), total.dtype)

    result = call.result(element)
    result.nodes = (call.node,)
    return call.builder.store(
        result, channels_last(4) if natural_order(x)[-1] == 1 else row_major(4)
    )


class _Side:
    """Where RoiAlign samples along the height or the width, in tables that all channels share."""

    def __init__(
        self, call: Call, regions: Tensor, axis: int, scale: float, centred: bool, ratio: int
    ) -> None:
        size, cells = call.shape()[2 + axis], call.output_shape[2 + axis]
        dtype = working_dtype(regions.dtype)

        def extent(region: Index) -> tuple[Expr, Expr]:
            """The start, and the length of a bin."""
            start, end = (
                regions((region, Index(column - axis))) * scale - 0.5 * centred for column in (1, 3)
            )
            return start, (end - start if centred else apply("max", end - start, 1)) / cells

        def count(at: Indices) -> Expr:
            if ratio > 0:
                return constant(ratio, "int64")
            samples = apply("ceil", extent(at[0])[1])
            return cast(select(samples > 0, apply("min", samples, MOST_SIZE), 0), "int64")

        def position(at: Indices) -> Expr:
            (start, length), cell, sample = extent(at[0]), *map(as_value, at[1:])
            step = (cast(sample, dtype) + 0.5) * length / cast(self.count(at[:1]), dtype)
            return start + cast(cell, dtype) * length + step

        def place(at: Indices) -> Expr:
            # A NaN is no integer, so the range is enforced after the cast.
            below = cast(clip(position(at[:3]), 0, size - 1), "int64")
            return (Index.of(below) + at[3]).clamped(0, size - 1).expr

        def weight(at: Indices) -> Expr:
            where = position(at[:3])
            near = clip(where, 0, size - 1)
            share = near - apply("floor", near)
            return select((where >= -1) & (where <= size), _chosen(at[3], [1 - share, share]), 0)

        self.count = call.reusable(Tensor(regions.shape[:1], "int64", count))
        self.most = ratio if ratio > 0 else _largest(call, self.count, _MOST_SAMPLES)
        shape = (regions.shape[0], cells, self.most, 2)
        self._places = call.reusable(Tensor(shape, "int64", place))
        self._weights = call.reusable(Tensor(shape, dtype, weight))

    def neighbours(self, region: Index, cell: Index, sample: Index) -> list[tuple[Index, Expr]]:
        """The two positions around a sample, each with its weight."""
        both = [(region, cell, sample, Index(which)) for which in (0, 1)]
        return [(Index.of(self._places(at)), self._weights(at)) for at in both]
