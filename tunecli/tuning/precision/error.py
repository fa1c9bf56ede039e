"""A model's error: how far its outputs are from those of the model as given."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tunecli.errors import UsageError
from tunecli.ops.task import is_floating

Metric: TypeAlias = Callable[[list[Any], list[Any]], float]

_LONE_UNCERTAINTY = 0.1
"""The share of an error by which it is doubted where one sample cannot show its spread."""


@dataclass(frozen=True)
class Gap:
    """One output of one sample. The error is a ratio of these, each summed over the samples."""

    difference: float
    whole: float
    squared: bool = False


def output_gaps(outputs: Sequence[Any], references: Sequence[Any]) -> list[Gap]:
    return [_gap(*pair) for pair in zip(outputs, references, strict=True)]


def metric_gaps(metric: Metric, outputs: list[Any], references: list[Any]) -> list[Gap]:
    value = metric(outputs, references)
    try:
        return [Gap(float(value), 1.0)]
    except (TypeError, ValueError):
        raise UsageError(
            f"metric returned a {type(value).__name__}; it must return one number, the error"
        ) from None


def model_error(samples: Sequence[Sequence[Gap]]) -> float:
    """That of the worst output, across the samples. Infinite where it is not a number."""
    return max(map(_output_error, zip(*samples, strict=True)), default=0.0)


def uncertainty(samples: Sequence[Sequence[Gap]]) -> float:
    """The standard error of `model_error`, by the jackknife."""
    if len(samples) < 2:
        return _LONE_UNCERTAINTY * model_error(samples)
    errors = [model_error([*samples[:at], *samples[at + 1 :]]) for at in range(len(samples))]
    if not all(map(math.isfinite, errors)):
        return _LONE_UNCERTAINTY * model_error(samples)
    return float(np.std(errors)) * math.sqrt(len(samples) - 1)


def _output_error(gaps: Sequence[Gap]) -> float:
    difference, whole = sum(gap.difference for gap in gaps), sum(gap.whole for gap in gaps)
    if difference <= 0:
        return 0.0
    if not (whole and math.isfinite(difference)):
        return math.inf
    return math.sqrt(difference / whole) if any(gap.squared for gap in gaps) else difference / whole


def _gap(output: Any, reference: Any) -> Gap:
    floating = any(map(is_floating, _arrays(reference)))
    got, expected = _flat(output), _flat(reference)
    same_shapes = [one.shape for one in _arrays(output)] == [
        one.shape for one in _arrays(reference)
    ]
    if not floating:
        # A result of another size, such as one more detection, differs everywhere.
        size = max(got.size, expected.size)
        return Gap(int(np.count_nonzero(got != expected)) if same_shapes else size, size)
    if same_shapes and got.dtype == np.float32:
        # A language model's logits are large, and nearly always finite.
        with np.errstate(over="ignore", invalid="ignore"):
            gap = Gap(_sum_of_squares(got - expected), _sum_of_squares(expected), squared=True)
        if math.isfinite(gap.difference + gap.whole):
            return gap
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    whole = _sum_of_squares(expected[finite])
    if not same_shapes:
        return Gap(whole + _sum_of_squares(got), whole, squared=True)
    # A masked score is an infinity in both.
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return Gap(math.inf, whole, squared=True)
    return Gap(_sum_of_squares(got[finite] - expected[finite]), whole, squared=True)


def _sum_of_squares(values: Any) -> float:
    # einsum keeps clear of BLAS, whose threads would still be spinning during a timing.
    return float(np.einsum("i,i->", values, values, dtype=np.float64))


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
