from collections import Counter

import numpy as np
import pytest

from tunecli.records.noise import pick_winner


def drifting(rng, *true_times, rounds=15):
    """The machine's speed wanders by 20%, and each has one lucky sample."""
    samples = np.outer(true_times, rng.uniform(0.8, 1.2, rounds))
    samples *= rng.normal(1, 0.01, samples.shape)
    samples[range(len(samples)), rng.integers(rounds, size=len(samples))] *= 0.5
    return samples.tolist()


@pytest.mark.parametrize(
    ("true_times", "winner"), [((1.0, 0.95, 1.1, 0.9), 3), ((1.0, 1.0, 1.03), 0), ((1.0,), 0)]
)
def test_drift_and_luck_do_not_pick_the_winner(true_times, winner):
    rngs = map(np.random.default_rng, range(20))
    assert Counter(pick_winner(drifting(rng, *true_times)) for rng in rngs)[winner] >= 19


def test_the_first_stays_unless_it_is_beaten_by_more_than_the_noise():
    def winner(*others):
        first = np.array([1.0, 1.3, 0.9, 1.2, 1.0, 1.1, 1.4])
        return pick_winner([first, *(first * factors for factors in others)])

    assert winner((0.9, 1.1, 0.97, 0.85, 1.08, 0.96, 1.02)) == 0
    assert winner((0.995,) * 7) == 0
    assert winner((0.1, 1.05, 1.05, 1.05, 1.05, 1.05, 1.05), (0.96,) * 7) == 2


def test_with_few_rounds_only_a_wide_gain_in_each_wins():
    assert pick_winner([(1.0, 1.0, 1.0), (0.5, 0.5, 0.95)]) == 0
    assert pick_winner([(1.0, 1.0, 1.0), (0.8, 0.8, 0.85)]) == 1
