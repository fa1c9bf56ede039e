"""Float64 functions that the references need and NumPy lacks."""

import math

import numpy as np

from tunecli.ops.task import Array


def erf(x: Array) -> Array:
    values = map(math.erf, np.ravel(x).tolist())
    return np.fromiter(values, np.float64, np.size(x)).reshape(np.shape(x))


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)
