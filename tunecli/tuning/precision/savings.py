"""What each layer gains from a format, by the times of the model's steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from tunecli.ops.task import Task

_LEAST_SAVING = 0.04
"""Of a layer's time. A smaller one is as likely to be noise, and is not worth any error."""


def layer_times(
    labels: Sequence[str], steps_s: Sequence[float], layers: Sequence[str]
) -> dict[str, float]:
    """A layer's time takes in the steps since the last layer, which may convert for it."""
    times_s, waiting_s = dict.fromkeys(layers, 0.0), 0.0
    for label, step_s in zip(labels, steps_s, strict=True):
        waiting_s += step_s
        if label in times_s:
            times_s[label] += waiting_s
            waiting_s = 0.0
    return times_s


def savings(
    tasks: Mapping[str, Task], old_s: Mapping[str, float], new_s: Mapping[str, float]
) -> dict[str, float]:
    """Layers with one task are timed as one, so that noise does not give them different formats."""
    equal: dict[Task, list[str]] = defaultdict(list)
    for layer, task in tasks.items():
        equal[task].append(layer)
    savings_s: dict[str, float] = {}
    for layers in equal.values():
        before_s, after_s = (fmean(times_s[name] for name in layers) for times_s in (old_s, new_s))
        clear = abs(before_s - after_s) > _LEAST_SAVING * before_s
        savings_s |= dict.fromkeys(layers, before_s - after_s if clear else 0.0)
    return savings_s
