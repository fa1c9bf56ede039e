import math

import numpy as np
import pytest

from tunecli.errors import UsageError
from tunecli.graph.precision.scores import SCORES
from tunecli.tuning.precision.confidence import ErrorEstimate
from tunecli.tuning.precision.error import metric_gaps, output_gaps


def estimate(*samples, **options):
    """Each sample is its outputs and the reference's."""
    named = [[dict(zip("abc", outputs, strict=False)) for outputs in pair] for pair in samples]
    return ErrorEstimate([output_gaps(*pair, **options) for pair in named])


def error(*samples):
    return estimate(*samples).observed


def of_metric(values):
    return ErrorEstimate([metric_gaps(lambda *_, value=value: value, [], []) for value in values])


def floats(*values):
    return np.array(values, np.float32)


def test_a_float_error_is_one_ratio_of_norms_across_the_samples():
    small, large = ([floats(4, -3)], [floats(3, -3)]), ([floats(4, -4)], [floats(4, -4)])
    assert error(small, large) == pytest.approx(1 / math.sqrt(50))


def test_other_outputs_count_elements_and_the_worst_output_counts():
    labels, moved = np.arange(4), np.array([0, 1, 2, 9])
    assert error(([floats(1.1, -1), moved], [floats(1, -1), labels])) == 0.25
    assert error(([floats(2, -2), moved], [floats(1, -1), labels])) == 1


@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize("fill", [-100, -1e4, -1e9, 1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("added", [False, True])
def test_a_masks_fill_values_do_not_count_as_the_outputs_size(share, fill, added):
    rng = np.random.default_rng(0)
    logits, noise = rng.standard_normal((2, 1000), np.float32)
    mask = np.arange(1000) < 1000 * share
    pair = [np.where(mask, np.float32(fill) + added * x, x) for x in (logits + noise / 10, logits)]
    assert error(([pair[0]], [pair[1]])) == pytest.approx(0.1, rel=0.15)
    pair[0][0] = 0
    assert error(([pair[0]], [pair[1]])) > error(([logits + noise / 10], [logits])) / 1.15


def test_a_common_offset_does_not_count_either_within_a_sample_or_between_single_scores():
    values, noise = np.random.default_rng(0).standard_normal((2, 400), np.float32)
    expected, got = values + 1000, values + noise / 10 + 1000
    assert error(([got], [expected])) == pytest.approx(0.1, rel=0.15)
    singles = (([got[at]], [expected[at]]) for at in range(400))
    assert error(*singles) == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        (floats(-math.inf, 2, -2), floats(-math.inf, 1, -1), 1),
        (floats(0, 1), floats(-math.inf, 1), math.inf),
        (floats(math.nan), floats(1), math.inf),
        (floats(0), floats(0), 0),
        (floats(1), floats(0), math.inf),
        (floats(), floats(), 0),
        (np.arange(3), np.arange(2), 1),
        (floats(2, 1, 1), floats(1, -1), 2),
        ([{0: 0.5, 1: 0.5}], [{0: 0.0, 1: 1.0}], 1),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), 0.5),
    ],
)
def test_odd_outputs(output, reference, expected):
    assert error(([output], [reference])) == expected


def test_a_metric_is_averaged_and_its_limit_is_students():
    assert of_metric([10, 20, 60]).observed == pytest.approx(30)
    assert of_metric([10, 20, 60]).limit == pytest.approx(74.6, abs=0.1)
    assert of_metric([0.0010, 0.0012, 0.0011] * 4).limit == pytest.approx(0.00114, rel=0.01)
    assert of_metric([math.nan, 1]).limit == math.inf
    with pytest.raises(UsageError, match="must return one number"):
        metric_gaps(lambda *_: None, [], [])


@pytest.mark.parametrize("output", [np.array([3]), floats(3), np.zeros((0, 6), np.float32)])
def test_no_difference_in_twelve_samples_is_not_certainty(output):
    same = [([output], [output])] * 12
    assert estimate(*same).limit == pytest.approx(0.22, abs=0.005) == of_metric([0] * 12).limit
    assert estimate(*same).samples_needed(0.01) == 299
    assert estimate(*same, unreached=["a"]).limit == 0


def test_a_batchs_rows_are_trials_but_the_pixels_of_one_image_are_not():
    same = [([np.arange(32)], [np.arange(32)])] * 12
    assert estimate(*same, rows=32).limit < 0.01 < 0.2 < estimate(*same).limit


def test_the_limit_holds_though_calibration_halves_the_error_of_its_own_samples():
    rng = np.random.default_rng(0)

    def limit():
        x, noise = rng.standard_normal((2, 12, 64), np.float32)
        noise *= np.float32([0.005] * 8 + [0.01] * 4)[:, None]
        gaps = [output_gaps({"y": row}, {"y": own}) for row, own in zip(x + noise, x, strict=True)]
        return ErrorEstimate(gaps, fitted=8).limit

    limits = np.array([limit() for _ in range(500)])
    assert np.mean(limits < 0.01) <= 0.08 and np.median(limits) < 0.012


def test_the_worst_sample_is_found():
    x = np.linspace(-1, 1, 32, dtype=np.float32)
    by_sample = estimate(*(([x * scale], [x]) for scale in (1.01, 1.3, 1.02))).by_sample
    assert by_sample == pytest.approx([0.01, 0.3, 0.02], rel=1e-3)


@pytest.mark.parametrize(("classes", "count"), [(1, 12), (10, 12), (1000, 12), (10, 100)])
@pytest.mark.parametrize("noise", [0.003, 0.1])
def test_margins_give_a_limit_that_holds_and_is_far_tighter_than_counting(classes, count, noise):
    rng = np.random.default_rng(0)

    def drawn(rows):
        scores, shifts = rng.standard_normal((2, rows, classes), np.float32)
        pair = scores + noise * shifts, scores
        return pair, [x.argmax(-1) if classes > 1 else x[:, 0] > 0 for x in pair]

    def limit():
        pair, labels = drawn(count)
        sides = list(zip(labels, pair, strict=True))
        samples = ([{"y": y[at], SCORES + "y": x[at]} for y, x in sides] for at in range(count))
        return ErrorEstimate([output_gaps(*sample) for sample in samples]).limit

    truth = np.mean(np.not_equal(*drawn(2_000_000 // max(classes, 10) * 2)[1]))
    limits = np.array([limit() for _ in range(60)])
    assert np.mean(limits < truth) <= 0.1 and np.median(limits) < 6 * truth
