"""A model's error on its samples, and what that shows of its error on other inputs like them.

Every limit is one-sided, at 95%. A share gets the limit of Clopper and Pearson, which stays honest
where nothing differed. The elements of one sample may differ together, so the number of trials
behind a share is the effective one of Korn and Graubard.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import betaincinv, stdtrit

from tunecli.ops.task import Array
from tunecli.tuning.precision.error import FEW_ELEMENTS, Gap

CONFIDENCE = 0.95
_FEWEST_EVENTS = 3
"""Samples that differ. Fewer cannot show how unevenly the differences fall."""
_NEAR_TIES, _NEAR_SHARE = 4, 0.05
"""The smallest margins, which show how often a label is close: this many, or this share."""
_MOST_TRIALS = 10**9


class ErrorEstimate:
    """Each figure is that of the worst output. It is infinite where it is not a number."""

    def __init__(self, samples: Sequence[Sequence[Gap]], fitted: int = 0) -> None:
        """The first `fitted` samples set the model's scales, so they flatter it."""
        self._outputs = [_OutputError(gaps, fitted) for gaps in zip(*samples, strict=True)]

    @property
    def observed(self) -> float:
        return max((output.observed for output in self._outputs), default=0.0)

    @property
    def expected(self) -> float:
        """As `observed`, but from labels' margins, which tell of errors too rare to be seen."""
        return max((output.expected for output in self._outputs), default=0.0)

    @property
    def limit(self) -> float:
        return max((output.limit for output in self._outputs), default=0.0)

    @property
    def by_sample(self) -> Array:
        return np.max([output.by_sample for output in self._outputs], axis=0)

    def samples_needed(self, max_error: float) -> int | None:
        """How many samples with this error would show `max_error`, if only too few are at fault."""
        needs = [out.samples_needed(max_error) for out in self._outputs if out.limit > max_error]
        return max(filter(None, needs)) if needs and all(needs) else None


class _OutputError:
    def __init__(self, gaps: Sequence[Gap], fitted: int) -> None:
        self._starts = {0, fitted} if len(gaps) - fitted >= _FEWEST_EVENTS else {0}
        """The limit must hold for all the samples, and for those alone that were not fitted."""
        self._gaps, self._squared = gaps, any(gap.squared for gap in gaps)
        self._differences = np.array([gap.difference for gap in gaps], float)
        self._wholes = np.array([gap.whole for gap in gaps], float)
        self._counts = np.array([gap.count for gap in gaps])
        if self._counts.any():
            # A few numbers, such as one score, have their spread between the samples.
            means = np.array([gap.mean for gap in gaps])
            between = self._counts * (means - np.average(means, weights=self._counts)) ** 2
            self._wholes += np.where(self._counts < FEW_ELEMENTS, between, 0.0)
        self._margins = [gap.margins for gap in gaps if gap.margins]
        self.observed = float(self._ratio(self._differences.sum(), self._wholes.sum()))

    @property
    def expected(self) -> float:
        return self._by_margins[0] if self._margins else self.observed

    @cached_property
    def limit(self) -> float:
        if self.observed == math.inf or not any(gap.trials for gap in self._gaps):
            return self.observed
        if self._trials is None:
            return max(map(self._student_limit, self._starts))
        counted = _share_limit(self.observed, self._trials)
        if (fresh := max(self._starts)) and self._differences[fresh:].all():
            counted = max(counted, self._student_limit(fresh))
        return min(counted, max(self._by_margins[1], self.observed)) if self._margins else counted

    @property
    def by_sample(self) -> Array:
        usual = self._counts * self._wholes.sum() / max(self._counts.sum(), 1)
        lacking = self._squared & ((self._counts < FEW_ELEMENTS) | (self._wholes == 0))
        return self._ratio(self._differences, np.where(lacking & (usual > 0), usual, self._wholes))

    def samples_needed(self, max_error: float) -> int | None:
        if self._trials is None or max(self.observed, self.expected) >= max_error:
            return None
        trials = bisect_left(
            range(_MOST_TRIALS),
            True,
            lo=1,
            key=lambda count: _share_limit(self.observed, count) <= max_error,
        )
        return max(math.ceil(trials * len(self._gaps) / self._trials), len(self._gaps) + 1)

    @cached_property
    def _trials(self) -> float | None:
        """Where the error is a share, or a float output is a step function that never moved."""
        differences, trials = self._differences, sum(gap.trials for gap in self._gaps)
        if any(gap.agreed is not None for gap in self._gaps):
            return None
        if self._squared:
            return None if differences.any() else trials
        if not differences.any():
            return trials
        if (differences < 0).any() or (differences > self._wholes).any():
            return None
        return _effective_trials(differences, self._wholes, trials)

    def _student_limit(self, start: int) -> float:
        """Of the samples from this one on, with the jackknife's standard error."""
        differences, wholes = self._differences[start:], self._wholes[start:]
        observed = float(self._ratio(differences.sum(), wholes.sum()))
        without = self._ratio(differences.sum() - differences, wholes.sum() - wholes)
        error = observed
        if np.isfinite(without).all():
            error = float(without.std()) * math.sqrt(len(without) - 1)
        return observed + _t(len(without)) * error

    @cached_property
    def _by_margins(self) -> tuple[float, float]:
        """The share of labels that change, and its limit.

        A label changes if its margin is smaller than a shift towards its rival, which half of the
        shifts are. Margins are taken to be spread as the gap below the largest of many values is,
        exponentially, so that they are densest at zero.
        """
        sizes = [margins.sizes for margins in self._margins]
        counts = np.array(list(map(len, sizes)), float)
        ordered = np.sort(np.concatenate(sizes))
        near = ordered[: max(_NEAR_TIES, int(_NEAR_SHARE * len(ordered)))][-1]
        shifts = np.array([margins.shifts.mean() for margins in self._margins])
        if not (0 < near < math.inf and np.isfinite(shifts).all()):
            return self.observed, math.inf
        close = np.array([np.count_nonzero(own <= near) for own in sizes], float)
        share = close.sum() / counts.sum()
        trials = _effective_trials(close, counts, sum(gap.trials for gap in self._gaps))
        shift = float(np.average(shifts, weights=counts))
        starts = self._starts if len(shifts) == len(self._gaps) else {0}
        most_shift = max(_mean_limit(shifts[start:], counts[start:]) for start in starts)
        scale = self._margins[0].labels_changed / 2 / float(near)
        most = _share_limit(share, trials)
        density = -math.log1p(-most) if most < 1 else math.inf
        return scale * shift * share, scale * most_shift * density if shift else 0.0

    def _ratio(self, differences: Array, wholes: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(differences <= 0, 0.0, differences / np.maximum(wholes, 0.0))
        ratios = np.nan_to_num(ratios, nan=math.inf, posinf=math.inf)
        return np.sqrt(ratios) if self._squared else ratios


def _effective_trials(events: Array, elements: Array, independent: int) -> float:
    """As many independent trials as would give a share that varies as this one does."""
    count, share = len(events), events.sum() / elements.sum()
    if np.count_nonzero(events) < min(_FEWEST_EVENTS, count) or count < 2 or share >= 1:
        return independent
    variance = ((events - share * elements) ** 2).sum() / elements.sum() ** 2 * count / (count - 1)
    # Whole counts cannot be more even than independent elements are, but a metric's values can.
    most = elements.sum() if (events == events.round()).all() else _MOST_TRIALS
    if not variance:
        return most
    return min(share * (1 - share) / variance * (_t(_MOST_TRIALS) / _t(count)) ** 2, most)


def _mean_limit(values: Array, weights: Array) -> float:
    doubt = _t(len(values)) * float(values.std()) / math.sqrt(max(len(values) - 1, 1))
    return float(np.average(values, weights=weights)) + doubt


def _share_limit(share: float, trials: float) -> float:
    if share >= 1:
        return share
    return float(betaincinv(share * trials + 1, (1 - share) * trials, CONFIDENCE))


def _t(samples: int) -> float:
    """How many standard errors above a mean its limit lies."""
    return float(stdtrit(max(samples - 1, 1), CONFIDENCE))
