"""Which formats save the most time for a given error, if layers' times and costs add.

A cost is a power of an error: the square of a norm, or a KL divergence itself.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tunecli.records.precision import FLOAT32, Formats

ByLayerAndFormat: TypeAlias = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class _Trade:
    """One layer's move from a format to a faster one."""

    layer: str
    old: str
    new: str
    cost: float
    saving_s: float

    @property
    def price(self) -> float:
        return self.cost / self.saving_s


class Trades:
    """A format that saves no time, or has no finite error, is never given to a layer."""

    def __init__(self, errors: ByLayerAndFormat, savings_s: ByLayerAndFormat, power: int) -> None:
        self._power = power
        options: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
        for (layer, name), saving_s in savings_s.items():
            if math.isfinite(error := errors.get((layer, name), math.inf)):
                options[layer][name] = error**power, saving_s
        trades = (trade for layer, own in options.items() for trade in _hull(layer, own))
        self._trades = sorted(trades, key=lambda trade: trade.price)

    def within(self, error: float) -> tuple[Formats, float]:
        """The cheapest trades that fit in an error, and the error to expect of them."""
        formats: Formats = {}
        spent = 0.0
        for trade in self._trades:
            fits = spent + trade.cost <= error**self._power
            if fits and formats.get(trade.layer, FLOAT32) == trade.old:
                formats[trade.layer] = trade.new
                spent += trade.cost
        return formats, spent ** (1 / self._power)


def _hull(layer: str, options: Mapping[str, tuple[float, float]]) -> Iterator[_Trade]:
    """From float32 to the layer's fastest format, each time by the lowest price."""
    name, cost, saving_s = FLOAT32, 0.0, 0.0
    while faster := [
        _Trade(layer, name, new, max(new_cost - cost, 0.0), new_saving_s - saving_s)
        for new, (new_cost, new_saving_s) in options.items()
        if new_saving_s > saving_s
    ]:
        trade = min(faster, key=lambda trade: trade.price)
        yield trade
        name, (cost, saving_s) = trade.new, options[trade.new]
