"""How far one sample's outputs are from those of the model as given."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tunecli.errors import UsageError
from tunecli.graph.precision.scores import SCORES
from tunecli.ops.task import Array, is_floating

Metric: TypeAlias = Callable[[list[Any], list[Any]], float]
Outputs: TypeAlias = Mapping[str, Any]

FEW_ELEMENTS = 16
"""Fewer than this many say little of the spread of an output's values."""
_LEAST_FILL = 64.0
_FILL_GAPS = 2, 6
"""How many empty octaves set fill values apart from many other elements, and from few."""
_MOST_MARGINS = 256


@dataclass(frozen=True, eq=False)
class Margins:
    """By how much each label's score beats the next one, and how far the precision moved that."""

    sizes: Array
    shifts: Array
    labels_changed: float
    """By one crossing. In a ranking, both neighbours change."""


@dataclass(frozen=True)
class Gap:
    """One output of one sample. The error is a ratio of the first two, summed over the samples."""

    difference: float
    whole: float
    squared: bool = False
    """Whether they are sums of squares. The whole is then about the `mean` of `count` elements."""
    mean: float = 0.0
    count: int = 0
    trials: int = 1
    """How many independent chances the output had to differ. Zero if it reads no lowered layer."""
    margins: Margins | None = None
    agreed: int | None = None
    """For a sum of KL divergences, in how many of the `whole` rows the top class is the same."""


def output_gaps(
    outputs: Outputs, references: Outputs, rows: int = 1, unreached: Collection[str] = ()
) -> list[Gap]:
    """`rows` is the sample's batch size. An output that has scores among them holds labels."""
    gaps = []
    for name, reference in own_outputs(references).items():
        scores = references.get(SCORES + name)
        if scores is None and any(map(is_floating, _arrays(reference))):
            gap = _float_gap(outputs[name], reference)
        else:
            gap = _label_gap(outputs[name], reference)
        if scores is not None and scores.size and scores.shape == outputs[SCORES + name].shape:
            gap = replace(gap, margins=_margins(outputs[SCORES + name], scores, np.size(reference)))
        size = sum(array.size for array in _arrays(reference))
        gaps.append(replace(gap, trials=0 if name in unreached else max(min(rows, size), 1)))
    return gaps


def own_outputs(outputs: Outputs) -> dict[str, Any]:
    """Those of the user's model, without the scores that were added to them."""
    return {name: value for name, value in outputs.items() if not name.startswith(SCORES)}


def metric_gaps(metric: Metric, outputs: list[Any], references: list[Any]) -> list[Gap]:
    value = metric(outputs, references)
    try:
        return [Gap(float(value), 1.0)]
    except (TypeError, ValueError):
        raise UsageError(
            f"metric returned a {type(value).__name__}; it must return one number, the error"
        ) from None


def _label_gap(output: Any, reference: Any) -> Gap:
    got, expected = _flat(output), _flat(reference)
    size = max(got.size, expected.size)
    # A result of another size, such as one more detection, differs everywhere.
    return Gap(int(np.count_nonzero(got != expected)) if _alike(output, reference) else size, size)


def _margins(scores: Array, reference: Array, labels: int) -> Margins:
    """The last axis holds one label's rivals, or a single score that is compared with zero."""
    rivals = reference.shape[-1]
    expected, got = reference.reshape(-1, rivals), scores.reshape(-1, rivals)
    ranked = min(max(labels // len(expected), 1), max(rivals - 1, 1))
    rows = np.random.default_rng(0).permutation(len(expected))[: max(_MOST_MARGINS // ranked, 1)]
    expected, got = expected[rows].astype(np.float64), got[rows].astype(np.float64)
    if rivals == 1:
        expected, got = (np.pad(array, ((0, 0), (0, 1))) for array in (expected, got))
    order = np.argsort(-expected, axis=1)[:, : ranked + 1]
    with np.errstate(invalid="ignore"):
        sizes, moved = (-np.diff(np.take_along_axis(array, order, 1)) for array in (expected, got))
        # A rival that is masked with an infinity stays behind.
        shifts = np.where(np.isfinite(sizes), np.abs(moved - sizes), 0.0)
    sizes = np.nan_to_num(sizes, nan=math.inf, posinf=math.inf)
    return Margins(sizes.ravel(), shifts.ravel(), 2 - 1 / ranked)


def _float_gap(output: Any, reference: Any) -> Gap:
    got, expected = _flat(output), _flat(reference)
    if not _alike(output, reference):
        finite = (array[np.isfinite(array)] for array in (got, expected))
        gap = _finite_gap(*[expected[np.isfinite(expected)]] * 2)
        return replace(gap, difference=sum(map(_sum_of_squares, finite)))
    finite = np.isfinite(expected)
    if finite.all():
        return _finite_gap(got, expected)
    gap = _finite_gap(got[finite], expected[finite])
    # A masked score is an infinity in both.
    same = np.array_equal(got[~finite], expected[~finite], equal_nan=True)
    return gap if same else replace(gap, difference=math.inf)


def _finite_gap(got: Array, expected: Array) -> Gap:
    """Neither a mask's fill values nor a common offset count towards the size of the output."""
    if expected.dtype != np.float32:
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        differences, relative = got - expected, 0.0
        if (fills := _fills(expected)) is not None:
            relative = _sum_of_squares(differences[fills] / expected[fills])
            differences, expected = differences[~fills], expected[~fills]
        count = expected.size
        mean = float(expected.mean(dtype=np.float64)) if count else 0.0
        whole = _sum_of_squares(expected - mean)
        # A fill value that is 1% off counts as much as any other element that is.
        difference = _sum_of_squares(differences) + relative * whole / max(count, 1)
    return Gap(difference, whole, squared=True, mean=mean, count=count)


def _fills(values: Array) -> Array | None:
    """Which values are large and lie far beyond all the others, if any do."""
    if max(values.max(initial=0), -values.min(initial=0)) < _LEAST_FILL:
        return None
    exponents = np.frexp(values[values != 0])[1]
    lowest = int(exponents.min())
    counts = np.bincount(exponents - lowest)
    octaves, below = np.flatnonzero(counts), np.cumsum(counts)
    for last, first in pairwise(octaves):
        start = math.ldexp(0.5, lowest + int(first))
        if start >= _LEAST_FILL and first - last > _FILL_GAPS[int(below[last] < FEW_ELEMENTS)]:
            return np.abs(values) >= start
    return None


def _sum_of_squares(values: Any) -> float:
    # einsum keeps clear of BLAS, whose threads would still be spinning during a timing.
    return float(np.einsum("i,i->", values, values, dtype=np.float64, casting="unsafe"))


def _alike(output: Any, reference: Any) -> bool:
    shapes = ([array.shape for array in _arrays(value)] for value in (output, reference))
    return next(shapes) == next(shapes)


def _arrays(value: Any) -> Iterator[Any]:
    """A tensor, or those in a sequence or a map."""
    if isinstance(value, list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)
    else:
        yield np.asarray(value)


def _flat(value: Any) -> Any:
    parts = [array.ravel() for array in _arrays(value)] or [np.zeros(0)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
