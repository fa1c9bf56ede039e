"""The search for the fastest variant of a model that is within an error.

1. Measure the model with each format wherever it applies, and time those variants by layer.
2. Probe the error that each layer causes in the formats that matter.
3. Take the trades that the error pays for, measure the result, and correct the aim.
4. Time the contenders in turn with each other, and for longer if noise hides a gain.

Whatever the log already has is not measured again, so a resumed search retraces its steps.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from statistics import median
from typing import Protocol

from tunecli.ops.formats import BLOCK_FORMATS, FORMATS
from tunecli.records.precision import Formats, PrecisionState, Variant
from tunecli.tuning.precision.trades import Trades

_NEGLIGIBLE = 1 / 9
"""Of the allowed error's cost, for a format in all layers."""
_PROBING_SHARE = 0.4
_FEWEST_PROBES = 6
_PROBE_SAMPLES = 2, 4
_ATTEMPTS = 6
_AIM, _CLOSE_ENOUGH = 0.97, 0.92
_FEWEST_FINALISTS = 3
_DOUBT_S, _MOST_DOUBTFUL, _WORTH_DOUBT = 8.0, 2, 1.03
_FINAL_ROUND_S = 0.25
"""About how long one call of every finalist may take together."""
_OTHER_ERRORS = (2.0, 0.5, 4.0, 0.25)
"""Times the run's own: what else is measured in spare time, for `compile --max-error`."""
_OTHER_DIVERGENCES = (2.0, 0.5, 1 / 32, 0.25, 1 / 8, 1 / 16, 4.0)
"""One more bit divides a divergence by four, so the choices that matter span a wider range."""


class Measurements(Protocol):
    """Each adds what it measures to the state, and raises once the time is up."""

    def measure(self, formats: Formats) -> Variant: ...

    def compare(
        self, variants: Sequence[Formats], by_layer: bool, seconds: float = 0.0
    ) -> None: ...

    def probe(self, name: str, layers: Sequence[str], samples: int) -> bool:
        """Whether it could be measured."""


class Chooser:
    def __init__(
        self, state: PrecisionState, measurements: Measurements, max_error: float, aim: float
    ) -> None:
        """`aim` is the reading of `time.monotonic()` by which it would like to be done."""
        assert state.layers is not None
        self._state, self._measurements = state, measurements
        self._max_error, self._aim = max_error, aim
        self._open, self._samples = state.layers.formats, state.layers.samples
        self._layers, self._power = state.layers, state.power
        self._uniform: dict[str, Variant] = {}
        self._probed: set[tuple[str, str]] = set()

    def search(self) -> None:
        halfway = (time.monotonic() + self._aim) / 2
        names = {name for offered in self._open.values() for name in offered}
        for name in [*filter(names.__contains__, FORMATS), *names - {*FORMATS}]:
            formats = {layer: name for layer, offered in self._open.items() if name in offered}
            accurate = any(
                self._is_negligible(variant) and not formats.keys().isdisjoint(variant.formats)
                for variant in self._uniform.values()
            )
            if not accurate or time.monotonic() < halfway:
                self._uniform[name] = self._measured(formats)
        timed = [one.formats for one in self._uniform.values() if one.times_s]
        # Memory may hold only some of them at a time.
        while waiting := [formats for formats in timed if self._lacks_savings(formats)]:
            self._measurements.compare(waiting, by_layer=True)
            timed = waiting[1:]
        self._probe(pair for pair in self._state.savings_s if self._matters(*pair))
        self._approach(self._max_error, _ATTEMPTS)
        for factor in _OTHER_DIVERGENCES if self._layers.kl else _OTHER_ERRORS:
            if self._has_time():
                self._approach(factor * self._max_error, 1)
        if not self._state.has_final_times and (finalists := self._finalists()):
            self._measurements.compare(finalists, by_layer=False)
            if not self._layers.contexts and (doubtful := self._doubtful()):
                self._measurements.compare(doubtful, by_layer=False, seconds=_DOUBT_S)
        if self._has_time() and not self._layers.contexts:
            # The report shows them.
            self._probe(self._state.fastest_within(self._max_error).items())

    def _has_time(self) -> bool:
        return time.monotonic() < self._aim

    def _is_negligible(self, variant: Variant) -> bool:
        return variant.bound <= _NEGLIGIBLE ** (1 / self._power) * self._max_error

    def _lacks_savings(self, formats: Formats) -> bool:
        return self._state.savings_s.keys().isdisjoint(formats.items())

    def _probed_as(self, name: str) -> str:
        """Block formats differ by a factor that is much the same in every layer."""
        blocks = [other for other in BLOCK_FORMATS if other in self._uniform]
        return blocks[0] if name in blocks else name

    def _matters(self, layer: str, name: str) -> bool:
        """Whether a layer's error in a format could change the choice."""
        own, savings_s = self._uniform.get(name), self._state.savings_s
        if own is None or self._is_negligible(own):
            return False
        finer = (other for other, one in self._uniform.items() if one.bound < own.bound)
        return savings_s[layer, name] > max([0, *(savings_s.get((layer, one), 0) for one in finer)])

    def _measured(self, formats: Formats) -> Variant:
        return self._state.variant(formats) or self._measurements.measure(formats)

    def _finalists(self) -> list[Formats]:
        """Those within the error, the fastest first, and for a quick model the others too."""
        timed = [one for one in self._state.variants if one.times_s and one.bound < math.inf]
        timed.sort(key=lambda one: (one.bound > self._max_error, -(one.speedup or 0)))
        if self._layers.contexts:
            # Memory holds only the first ones, and those of other budgets are the smallest.
            timed[_FEWEST_FINALISTS:] = sorted(
                timed[_FEWEST_FINALISTS:], key=lambda variant: -(variant.speedup or 0)
            )
        round_s = accumulate(median(one.times_s) for one in timed)
        quick = sum(total_s < _FINAL_ROUND_S for total_s in round_s)
        allowed = sum(one.bound <= self._max_error for one in timed)
        return [one.formats for one in timed[: max(quick, min(allowed, _FEWEST_FINALISTS))]]

    def _doubtful(self) -> list[Formats]:
        """Those within the error that look faster than the choice, but not beyond the noise."""
        chosen = self._state.variant(self._state.fastest_within(self._max_error))
        least = _WORTH_DOUBT * ((chosen and chosen.speedup) or 1.0)
        allowed = [one for one in self._state.variants if one.bound <= self._max_error]
        faster = [one for one in allowed if (one.speedup or 0) > least]
        faster.sort(key=lambda one: -(one.speedup or 0))
        return [one.formats for one in faster[:_MOST_DOUBTFUL]]

    def _probe(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Layer by layer if the time allows, or else in groups."""
        wanted = {(layer, self._probed_as(name)) for layer, name in pairs}
        self._probed |= wanted
        missing = wanted - self._state.layer_errors().keys()
        waiting = {
            name: layers
            for name, variant in self._uniform.items()
            if len(variant.formats) > 1 or not self._layers.contexts
            if (layers := [layer for layer in self._open if (layer, name) in missing])
        }
        count = sum(map(len, waiting.values()))
        probing_s = _PROBING_SHARE * max(self._aim - time.monotonic(), 0.0)
        for name, layers in waiting.items():
            runs = probing_s / (self._layers.probe_s or median(self._uniform[name].float32_times_s))
            fewest, most = _PROBE_SAMPLES
            samples = min(max(int(runs / count), fewest), most, self._samples)
            probes = max(runs / samples * len(layers) / count, _FEWEST_PROBES)
            for group in self._groups(layers, probes):
                if not self._measurements.probe(name, group, samples):
                    break

    def _groups(self, layers: Sequence[str], count: float) -> Iterator[Sequence[str]]:
        """About that many: a group for each role first, and then runs of neighbours within it."""
        roles: dict[int, list[str]] = defaultdict(list)
        for layer in layers:
            roles[self._layers.roles.get(layer, 0)].append(layer)
        for role in roles.values() if len(roles) <= count else [layers]:
            size = math.ceil(len(role) / max(count * len(role) / len(layers), 1))
            yield from (role[start : start + size] for start in range(0, len(role), size))

    def _approach(self, max_error: float, attempts: int) -> None:
        """Measure variants ever nearer to an error, on whichever side of it the last one fell."""
        trades = Trades(self._layer_errors(), self._state.savings_s, self._power)
        allowance, met, missed = _AIM * max_error, 0.0, math.inf
        for attempt in range(attempts):
            formats, expected = trades.within(allowance)
            if not formats or (attempt and met and not self._has_time()):
                return
            bound = self._measured(formats).bound
            if bound > max_error:
                missed = expected
            elif bound >= _CLOSE_ENOUGH * max_error or expected == trades.within(math.inf)[1]:
                return
            else:
                met = allowance
            # The sum of the probes is off by a factor that changes slowly.
            allowance = _AIM * max_error * expected / bound if bound else math.inf
            if not met < allowance < missed:
                allowance = (met + missed) / 2 if missed < math.inf else 2 * met

    def _layer_errors(self) -> dict[tuple[str, str], float]:
        """Each format's error as a whole, shared out as the probes show, or else evenly."""
        probed, root = self._state.layer_errors(), 1 / self._power
        errors: dict[tuple[str, str], float] = {}
        for name, variant in self._uniform.items():
            each, like = variant.bound / len(variant.formats) ** root, self._probed_as(name)
            errors |= dict.fromkeys(variant.formats.items(), each)
            own = {
                layer: probed[layer, like]
                for layer in variant.formats
                if (layer, like) in probed and (layer, like) in self._probed
            }
            # A class label may come out right on all of the probes' few samples.
            if total := sum(error**self._power for error in own.values()) ** root:
                complete = len(own) == len(variant.formats) and total + variant.bound < math.inf
                probed_bound = self._uniform[like].bound
                finer = variant.bound / probed_bound if 0 < probed_bound < math.inf else 1.0
                scale = variant.bound / total if complete else finer
                errors |= {(layer, name): scale * error for layer, error in own.items()}
        return errors
