"""Dividing the samples into those that guide the choice and those that check it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tunecli.workloads.samples.sources import Sample, extremes


class Division(NamedTuple):
    rounding: list[Sample]
    """Weights are fitted to these, so no error is measured on them."""
    chosen_on: list[Sample]
    held_out: list[Sample]
    spare: list[Sample]


def divided(
    samples: Sequence[Sample], rng: np.random.Generator
) -> tuple[list[Sample], list[Sample]]:
    """The second part is a third of them. The first begins with the smallest and largest calls.

    So however few of them are used, the error is measured over their whole range of sizes.
    """
    shuffled = [samples[index] for index in rng.permutation(len(samples))]
    first = {id(sample) for sample in extremes(shuffled)}
    shuffled.sort(key=lambda sample: id(sample) not in first)
    kept = len(shuffled) - max(1, len(shuffled) // 3)
    return shuffled[:kept], shuffled[kept:]
