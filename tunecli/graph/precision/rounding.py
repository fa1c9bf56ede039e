"""Rounding a matmul's weights so that the errors cancel on inputs like the samples.

A column's error `e` costs `e @ covariance @ e`. With the covariance's Cholesky factor `L`, that
is the sum over rows `j` of `(L[j:, j] @ e[j:]) ** 2`. So the rows are rounded from the last to the
first, and each aims at the value that makes its own term zero. This is GPTQ (arXiv:2210.17323), in
the form that needs no inverse (LDLQ, arXiv:2307.13304).
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from tunecli.graph.precision.rounding_kernel import COLUMN_MULTIPLE, ROWS, Grid, round_block
from tunecli.ops.task import Array

_DAMPING = 0.01
"""The share of the mean variance that every direction is given, for what the samples missed."""


class Rounder:
    """For weights whose rows are the channels of one input, padded to whole blocks of `ROWS`.

    `covariances` are those of consecutive groups of channels, which are taken as independent of
    each other. All but the last have whole blocks. With none, a weight goes to its nearest level.
    """

    def __init__(self, grid: Grid, covariances: Iterable[Array]) -> None:
        self._grid = grid
        self._groups = [_Group(covariance) for covariance in covariances]

    def __call__(self, weight: Array) -> tuple[Array, Array]:
        """The int8 levels of `[rows, columns]` weights, and the scale of each block of a column."""
        columns = weight.shape[1]
        if len(weight) % ROWS or columns % COLUMN_MULTIPLE:
            padding = (0, -len(weight) % ROWS), (0, -columns % COLUMN_MULTIPLE)
            levels, scales = self(np.pad(weight, padding))
            return levels[: len(weight), :columns], scales[:, :columns]
        blocks = weight.reshape(-1, ROWS, columns)
        levels, scales = np.empty(blocks.shape, np.int8), np.empty_like(blocks[:, 0])
        if not self._groups:
            for at, block in enumerate(blocks):
                levels[at], _, scales[at] = round_block(
                    self._grid, block, block, None, np.ones(ROWS)
                )
        first = 0
        for group in self._groups:
            errors = np.empty((len(group.feedback), columns), np.float32)
            for place, at in reversed(list(enumerate(first + group.order))):
                own, later = (
                    slice(place * ROWS, (place + 1) * ROWS),
                    slice((place + 1) * ROWS, None),
                )
                targets = blocks[at] + group.feedback[own, later] @ errors[later]
                levels[at], errors[own], scales[at] = round_block(
                    self._grid, blocks[at], targets, group.feedback[own, own], group.importance[own]
                )
            first += len(group.order)
        return levels.reshape(weight.shape), scales


class _Group:
    def __init__(self, covariance: Array) -> None:
        matrix = np.pad(covariance.astype(np.float64), (0, -len(covariance) % ROWS))
        variances = matrix.diagonal().copy()
        self.order = np.argsort(variances.reshape(-1, ROWS).sum(1), kind="stable")
        """The blocks. The loudest is last, so it is rounded while all others can make up for it."""
        rows = (self.order[:, None] * ROWS + np.arange(ROWS)).ravel()
        matrix = matrix[np.ix_(rows, rows)] / (variances.mean() or 1)
        matrix[np.diag_indices_from(matrix)] += _DAMPING
        factor = _factor(matrix)
        self.importance = np.square(factor.diagonal())
        self.feedback = (factor / factor.diagonal()).T.astype(np.float32, order="C")


def _factor(matrix: Array) -> Array:
    """Of an input that never varied, the covariance is only noise, and nothing is compensated."""
    with suppress(np.linalg.LinAlgError):
        if np.isfinite(matrix).all():
            return np.linalg.cholesky(matrix)
    return np.eye(len(matrix))
