"""A Gaussian process over one task's trials, which says how unsure a forecast is.

Trees predict as confidently far from every trial as next to one, so alone they keep to the first
good region that they meet.
"""

import math

import numpy as np

from tunecli.ops.task import Array

_SENSITIVITY = 10.0
"""Expected of all coordinates together, so that a space with many has smoother ones."""
_NOISE = 0.02
_STEPS = 5
_STEP_SIZE = 0.15
_LONGEST_STEP = 0.3
_LEAST_VARIANCE = 1e-6


class Process:
    """Its kernel is a Gaussian with a length for each coordinate, which it keeps learning."""

    def __init__(self, coordinates: int) -> None:
        self._offsets = np.zeros(coordinates + 2)
        """From the prior, in logarithms: each coordinate's sensitivity, the noise and the scale."""

    def posterior(self, tried: Array, losses: Array, untried: Array) -> "Posterior":
        """`losses` have mean zero and unit variance. NaN is a coordinate that a config lacks."""
        points = np.concatenate([tried, untried]).astype(np.float64)
        absent = np.isnan(points)
        low, high = np.fmin.reduce(points), np.fmax.reduce(points)
        # A column that only says which template a config has is all ones and NaNs.
        flags = (low == high) & absent.any(axis=0)
        used = np.flatnonzero((high > low) | flags)
        scaled = (points[:, used] - low[used]) / np.where(flags, 1, high - low)[used]
        scaled = np.where(absent[:, used], np.where(flags[used], 1, 0.5), scaled)
        known, unknown = np.split(scaled, [len(tried)])
        learnt = np.r_[used, -2, -1]
        prior = np.r_[np.full(len(used), _SENSITIVITY / max(len(used), 4)), _NOISE, 1.0]
        for _ in range(_STEPS):
            offsets = self._offsets[learnt]
            slope = _likelihood_slope(known, losses, prior * np.exp(offsets)) - offsets
            self._offsets[learnt] += np.clip(_STEP_SIZE * slope, -_LONGEST_STEP, _LONGEST_STEP)
        *sensitivities, noise, scale = prior * np.exp(self._offsets[learnt])
        stretch = np.sqrt(sensitivities)
        return Posterior(known * stretch, losses, unknown * stretch, noise, scale)


class Posterior:
    """The mean and variance of each untried config's loss."""

    def __init__(
        self, tried: Array, losses: Array, untried: Array, noise: float, scale: float
    ) -> None:
        self._untried, self._noise, self._scale = untried, noise, scale
        covariance = scale * _closeness(tried, tried) + noise * np.eye(len(tried))
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        self._explained = whiten @ (scale * _closeness(tried, untried))
        ones, residuals = whiten.sum(axis=1), whiten @ losses
        # Trials crowd around the best configs. This level counts a crowd about once.
        level = ones @ residuals / (ones @ ones)
        self.mean: Array = level + (residuals - level * ones) @ self._explained
        self._variance = scale - np.square(self._explained).sum(axis=0)

    def expected_gain(self, mean: Array, best: float) -> Array:
        """The expected improvement on the best loss, with another model's mean if wanted."""
        deviation = np.sqrt(np.maximum(self._variance, _LEAST_VARIANCE))
        margin = (best - mean) / deviation
        chance = np.fromiter(map(math.erfc, (-margin / math.sqrt(2)).tolist()), float) / 2
        return deviation * (margin * chance + np.exp(-(margin**2) / 2) / math.sqrt(2 * math.pi))

    def promise(self, index: int) -> None:
        """This config will be tried, so little more is to be learnt from those near it."""
        shared = self._scale * _closeness(self._untried[[index]], self._untried)[0]
        shared -= self._explained[:, index] @ self._explained
        shared /= math.sqrt(max(self._variance[index], 0) + self._noise)
        self._explained = np.vstack([self._explained, shared])
        self._variance -= shared**2


def _closeness(first: Array, second: Array) -> Array:
    squares = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    return np.exp(2 * first @ second.T - squares)


def _likelihood_slope(points: Array, losses: Array, settings: Array) -> Array:
    """The gradient of the log marginal likelihood, by the logarithm of each setting."""
    sensitivities, noise, scale = settings[:-2], settings[-2], settings[-1]
    stretched = points * np.sqrt(sensitivities)
    covariance = scale * _closeness(stretched, stretched)
    inverse = np.linalg.inv(covariance + noise * np.eye(len(points)))
    weights = inverse @ losses
    surprise = np.outer(weights, weights) - inverse
    pull = surprise * covariance
    by_coordinate = (stretched * (pull @ stretched)).sum(axis=0) - pull.sum(axis=0) @ stretched**2
    return np.r_[by_coordinate, noise * np.trace(surprise) / 2, pull.sum() / 2]
