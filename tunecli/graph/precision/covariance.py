"""How the channels of a matmul's input vary together, which compensated rounding makes use of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tunecli.ops.task import Array, numpy_type

_LARGEST_GROUP = 2048
"""Of channels. Memory grows with its square, and the time to factorise with its cube."""
_GROUP_MULTIPLE = 256
"""No Hadamard transform mixes channels across such a boundary."""
_DOUBT = 0.1
"""Added to each channel's own variance, as a share, where there is one row for each channel."""
_MOST_DIRECTIONS, _POWER_STEPS = 32, 4
_ROWS_PER_DIRECTION = 8
_LEAST_OWN_SHARE = 0.05
"""Of a channel's variance, which the directions are never taken to explain."""


def _groups(channels: int) -> list[slice]:
    count = -(-channels // _LARGEST_GROUP)
    size = -(-channels // (count * _GROUP_MULTIPLE)) * _GROUP_MULTIPLE
    return [slice(start, start + size) for start in range(0, channels, size)]


@dataclass(frozen=True, eq=False)
class Covariance:
    groups: tuple[Array, ...]
    """A matrix for each run of channels. The runs are taken as independent of each other."""
    rows: int = 0
    """How many it was measured on."""

    def transformed(self, gain: Array, mix: Callable[[Array], Array]) -> Iterator[Array]:
        """The groups for an input that is scaled and then mixed. `mix` acts on a matrix's rows."""
        for group, channels in zip(self.groups, _groups(len(gain)), strict=True):
            scaled = group * np.outer(gain[channels], gain[channels])
            doubt = _DOUBT * len(group) / self.rows if self.rows else 0.0
            scaled[np.diag_indices_from(scaled)] *= 1 + doubt
            yield mix(mix(scaled).T)

    def widened(self, share: float) -> "Covariance":
        """With that share of the mean variance added in every direction."""
        return Covariance(
            tuple(
                group + np.eye(len(group), dtype=np.float32) * (share * group.diagonal().mean())
                for group in self.groups
            ),
            self.rows,
        )

    def directions(self) -> bytes:
        """The correlations' leading eigenvectors, each times the root of its eigenvalue.

        They are `[channel, direction]` in bfloat16, which is small enough for a log.
        """
        count = min(self.rows // _ROWS_PER_DIRECTION, _MOST_DIRECTIONS, len(self.groups[-1]))
        parts = []
        for group in self.groups if count else ():
            deviation = np.sqrt(np.maximum(group.diagonal(), np.finfo(np.float32).tiny))
            correlation = np.clip(group / deviation / deviation[:, None], -1, 1)
            basis = np.random.default_rng(0).standard_normal((len(group), 2 * count), np.float32)
            for _ in range(_POWER_STEPS):
                basis = np.linalg.qr(correlation @ basis)[0]
            values, vectors = np.linalg.eigh(basis.T @ correlation @ basis)
            parts.append(basis @ vectors[:, -count:] * np.sqrt(np.maximum(values[-count:], 0)))
        return b"".join(part.astype(numpy_type("bfloat16")).tobytes() for part in parts)

    @classmethod
    def from_directions(cls, stored: bytes, deviation: Array) -> "Covariance":
        """What the directions leave of a channel's variance is taken to be its own."""
        directions = np.frombuffer(stored, numpy_type("bfloat16")).reshape(len(deviation), -1)
        groups = []
        for channels in _groups(len(deviation)):
            part = directions[channels].astype(np.float32)
            matrix = part @ part.T
            matrix += np.diag(np.maximum(1 - matrix.diagonal(), _LEAST_OWN_SHARE))
            groups.append(matrix * np.outer(deviation[channels], deviation[channels]))
        return cls(tuple(groups))


class Moments:
    """Sums over the rows of one input."""

    def __init__(self) -> None:
        self._rows = 0
        self._origin: Array
        self._sums: Array
        self._products: list[Array]

    def add(self, x: Array) -> None:
        groups = _groups(x.shape[1])
        if not self._rows:
            # Taken about a point near the mean, the products lose no digits to a large offset.
            self._origin, self._sums = x.mean(0), np.zeros(x.shape[1])
            self._products = [np.zeros((x[0, part].size,) * 2, np.float32) for part in groups]
        with np.errstate(over="ignore", invalid="ignore"):
            x = x - self._origin
            self._rows += len(x)
            self._sums += x.sum(0)
            for products, channels in zip(self._products, groups, strict=True):
                products += x[:, channels].T @ x[:, channels]

    def covariance(self) -> Covariance | None:
        """None if it overflowed. It takes over the sums' memory, so nothing may be added after."""
        if not all(np.isfinite(products).all() for products in self._products):
            return None
        mean = (self._sums / self._rows).astype(np.float32)
        for products, channels in zip(self._products, _groups(len(mean)), strict=True):
            products /= self._rows
            products -= np.outer(mean[channels], mean[channels])
        return Covariance(tuple(self._products), self._rows)
