import math

import numpy as np
import pytest

from tunecli.errors import UsageError
from tunecli.tuning.precision.error import metric_gaps, model_error, output_gaps, uncertainty


def error(*samples):
    return model_error([output_gaps(*pair) for pair in samples])


def floats(*values):
    return np.array(values, np.float32)


def test_a_float_error_is_one_ratio_of_norms_across_the_samples():
    small, large = ([floats(4)], [floats(3)]), ([floats(4, 0)], [floats(4, 0)])
    assert error(small, large) == pytest.approx(1 / 5)


def test_other_outputs_count_elements_and_the_worst_output_counts():
    labels, moved = np.arange(4), np.array([0, 1, 2, 9])
    assert error(([floats(1.1), moved], [floats(1), labels])) == 0.25
    assert error(([floats(2), moved], [floats(1), labels])) == 1


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        (floats(-math.inf, 2), floats(-math.inf, 1), 1),
        (floats(0, 1), floats(-math.inf, 1), math.inf),
        (floats(math.nan), floats(1), math.inf),
        (floats(0), floats(0), 0),
        (floats(1), floats(0), math.inf),
        (floats(), floats(), 0),
        (np.arange(3), np.arange(2), 1),
        (floats(1, 1, 1), floats(1), 2),
        ([{0: 0.5, 1: 1.0}], [{0: 0.0, 1: 1.0}], 0.5),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), 0.5),
    ],
)
def test_odd_outputs(output, reference, expected):
    assert error(([output], [reference])) == expected


def test_a_metric_is_averaged_and_its_uncertainty_is_the_standard_error():
    values = [0.1, 0.2, 0.6]
    gaps = [metric_gaps(lambda *_, value=value: value, [], []) for value in values]
    assert model_error(gaps) == pytest.approx(0.3)
    assert uncertainty(gaps) == pytest.approx(np.std(values, ddof=1) / math.sqrt(3))
    assert model_error([metric_gaps(lambda *_: math.nan, [], [])]) == math.inf
    with pytest.raises(UsageError, match="must return one number"):
        metric_gaps(lambda *_: None, [], [])
