"""What the samples show of each layer's input, and the integer scales that follow from that."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tunecli.graph.precision.covariance import Covariance, Moments
from tunecli.ops.quantisation import TOPS
from tunecli.ops.task import Array, numpy_type

_HEADROOM = {"uint8": 1.0, "uint16": 1.5}
"""For inputs beyond a tensor's expected range."""
_MARGIN = 1.15
"""Of that range, over the samples'. Without it a tenth of the layers of an ordinary call overshoot,
and have to run again."""
_LEAST_SHARE = 1e-3
"""A channel that the samples hardly moved may still move, so none counts as quieter than this."""


@dataclass(frozen=True)
class Statistics:
    """Of each channel of a tensor, as little-endian float32. Logs store it."""

    low: bytes
    high: bytes
    """With zero, these two span the range that is expected of it."""
    mean: bytes
    deviation: bytes
    directions: bytes = b""
    """The few in which a matmul's input varies most: see `Covariance.directions`."""

    def arrays(self) -> list[Array]:
        stored = self.low, self.high, self.mean, self.deviation
        return [np.frombuffer(channels, "<f4") for channels in stored]

    @property
    def has_valid_directions(self) -> bool:
        entries = np.frombuffer(self.directions, numpy_type("bfloat16")).astype(np.float32)
        return len(entries) % len(self.arrays()[0]) == 0 and bool((np.abs(entries) < 2).all())

    def covariance(self) -> Covariance | None:
        """As far as it is known."""
        if not self.directions:
            return None
        return Covariance.from_directions(self.directions, self.arrays()[3])


@dataclass(frozen=True)
class FullStatistics(Statistics):
    """With the whole covariance, which is too large for a log."""

    whole: Covariance | None = field(default=None, compare=False, repr=False)

    def covariance(self) -> Covariance | None:
        return self.whole


Calibration: TypeAlias = Mapping[str, Statistics]


@dataclass(frozen=True)
class Probe:
    """Where a tensor is to be found among a run's inputs and outputs."""

    array: str
    channels: int
    planar: bool
    multiplied: bool
    """Whether a matmul reads it, whose rounding can use its covariance."""


class Observer:
    """Gathers statistics over the samples."""

    def __init__(self, probes: Mapping[str, Probe], covariances: bool = False) -> None:
        self._probes = probes
        self._moments = {
            name: Moments() for name, probe in probes.items() if covariances and probe.multiplied
        }
        self._seen: dict[str, list[tuple[Array, Array, Array, Array, int]]] = {
            name: [] for name in probes
        }

    def add(
        self, outputs: Mapping[str, Array], feed: Mapping[str, Any], unread: Container[str] = ()
    ) -> None:
        """`unread` are arrays that only idle branches would have used, and may hold anything."""
        arrays = {**feed, **outputs}
        for name, probe in self._probes.items():
            if probe.array in unread:
                continue
            x = np.asarray(arrays[probe.array], np.float32)
            x = (np.moveaxis(x, 1, -1) if probe.planar else x).reshape(-1, probe.channels)
            if len(x):
                self._seen[name].append((x.min(0), x.max(0), x.mean(0), x.var(0), len(x)))
                if name in self._moments:
                    self._moments[name].add(x)

    def calibration(self) -> dict[str, Statistics]:
        """A tensor that was ever NaN or infinite is left out."""
        found = {}
        for name, seen in self._seen.items():
            if seen:
                lows, highs, means, variances, counts = map(np.array, zip(*seen, strict=True))
                mean = np.average(means, 0, counts)
                deviation = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
                arrays = lows.min(0) * _MARGIN, highs.max(0) * _MARGIN, mean, deviation
                if not np.isfinite(arrays).all():
                    continue
                low, high, middle, spread = (array.astype("<f4").tobytes() for array in arrays)
                found[name] = Statistics(low, high, middle, spread)
                if name in self._moments:
                    whole = self._moments.pop(name).covariance()
                    found[name] = FullStatistics(low, high, middle, spread, whole=whole)
        return found


@dataclass(frozen=True, eq=False)
class Encoding:
    """A tensor is stored as `round(value * gain) + zero`, with a gain for each channel."""

    dtype: str
    gain: Array
    zero: int


def fixed_encoding(statistics: Statistics, dtype: str) -> Encoding:
    """A quiet channel gets half of the extra gain that it could take, on a logarithmic scale.

    The weights that read it shrink by as much, so this shares the error between the two.
    """
    low, high, *_ = statistics.arrays()
    low, high = np.minimum(low, 0).astype(float), np.maximum(high, 0).astype(float)
    share = np.sqrt(_shares(high - low))
    least, spread = (low / share).min(), (high / share).max() - (low / share).min()
    step = max(spread * _HEADROOM[dtype] / TOPS[dtype], 1e-30) if spread else 1.0
    zero = round(-least / spread * TOPS[dtype]) if spread else 0
    return Encoding(dtype, (1 / (step * share)).astype(np.float32), zero)


def smoothing(statistics: Statistics | None, weight: Array) -> tuple[Array, Array]:
    """The mean and gain that even out the channels of a matmul's rows, given its `[k, n]` weight.

    A transformer's largest channels are mostly a constant, which the bias can carry exactly.
    """
    if statistics is None:
        return np.zeros(len(weight), np.float32), np.ones(len(weight), np.float32)
    *_, mean, deviation = statistics.arrays()
    norms = np.sqrt(np.einsum("kn,kn->k", weight, weight, dtype=np.float32))
    gain = np.sqrt(_shares(norms) / _shares(deviation))
    return mean.astype(np.float32), gain.astype(np.float32)


def _shares(sizes: Array) -> Array:
    return np.maximum(sizes / (sizes.max() or 1), _LEAST_SHARE)
