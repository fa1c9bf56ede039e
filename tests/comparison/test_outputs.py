import numpy as np
import pytest

from tunecli.comparison.outputs import agreement

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("got", "expected", "matches"),
    [
        (np.float32([100, 0.005]), np.float32([100, 0]), True),
        (np.float32([100, 0.02]), np.float32([100, 0]), False),
        (np.float16([100, 0.5]), np.float16([100, 0]), True),
        (np.float32([NAN, INF, 1]), np.float32([NAN, INF, 1]), True),
        (np.float32([NAN, 1]), np.float32([0, 1]), False),
        (np.float32([INF, 2]), np.float32([INF, 1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.float32([1]), np.float64([1]), False),
        (np.float32([]), np.float32([]), True),
        (np.int64([2**60 + 1]), np.int64([2**60]), False),
        (np.array(True), np.array(False), False),
        (np.array(["a"]), np.array(["a"], object), True),
        ([np.float32([1]), np.float32([2])], [np.float32([1]), np.float32([3])], False),
        ([np.float32([1])], [], False),
    ],
)
def test_the_default_tolerance(got, expected, matches):
    assert agreement(got, expected).matches is matches


def test_tolerances_add_up():
    got, expected = np.float32([10, 3]), np.float32([10, 0])
    assert agreement(got, expected).relative_error == 0.3
    assert agreement(got, expected, rtol=0.1, atol=2).matches
    assert not agreement(got, expected, rtol=0.1, atol=1.9).matches
