"""Choosing each task's winner by timing its best configs and its default again, in turn."""

import math
import threading
import time
from collections.abc import Sequence

from tunecli.measure.protocol import Measurer
from tunecli.records.noise import pick_winner
from tunecli.records.types import Final, Finalist
from tunecli.schedules.template import Config
from tunecli.tuning.loop import significant
from tunecli.tuning.progress import TaskProgress
from tunecli.tuning.recorder import Recorder

_MOST_FINALISTS = 6
_TRIALS_PER_FINALIST = 20
_TIMING_S = 0.06
_LONGEST_TIMING_S = 1.0
_TIMING_SHARE = 0.04
"""Of the time that a task's trials took. A long search deserves a careful verdict."""
_LEAST_ROUNDS = 7
_ATTEMPTS = 3


def is_due(progress: TaskProgress) -> bool:
    return progress.state.timed > 1 and progress.state.trials_since_final > 0


def expected_s(progress: TaskProgress) -> float:
    """What a task's second timing will take. All are checked again, but few need a new build."""
    checks_s = _finalist_count(progress) * progress.run_cost_s
    return progress.trial_cost_s + checks_s + _timing_s(progress)


def retime_finalists(
    tasks: Sequence[TaskProgress],
    measurer: Measurer,
    recorder: Recorder,
    deadline: float,
    stop: threading.Event,
) -> None:
    """The heaviest tasks go first, and all get shorter where time is short."""
    waiting = sorted(
        filter(is_due, tasks), key=lambda progress: progress.info.mean_weight * progress.best_s
    )
    while waiting and not stop.is_set() and time.monotonic() < deadline:
        needed_s = max(sum(map(expected_s, waiting)), 1e-9)
        haste = min(1.0, (deadline - time.monotonic()) / needed_s)
        progress = waiting.pop()
        for _ in range(_ATTEMPTS):
            final = _retime(progress, measurer, haste, deadline)
            if final is None:
                break
            recorder.record(final)
            progress.learn_final(final)
            if final.winner is not None:
                break


def _retime(
    progress: TaskProgress, measurer: Measurer, haste: float, deadline: float
) -> Final | None:
    configs = _finalists(progress, max(1, int(_finalist_count(progress) * haste)))
    started = time.monotonic()
    duration_s = _timing_s(progress) * max(haste, 0.5)
    results = measurer.compare(progress.task, configs, duration_s, deadline) if configs else []
    if not results or any(result.status == "device_error" for result in results):
        return None
    finalists = tuple(
        Finalist(
            config=dict(config),
            times_s=() if result.error else tuple(map(significant, result.times_s)),
            default=config == progress.default,
            error=result.error,
        )
        for config, result in zip(configs, results, strict=True)
    )
    return Final(
        task=progress.info.name,
        finalists=finalists,
        winner=_winner(finalists),
        worker=results[0].worker or None,
        run_s=round(time.monotonic() - started, 5),
    )


def _finalist_count(progress: TaskProgress) -> int:
    return min(_MOST_FINALISTS, 2 + progress.state.timed // _TRIALS_PER_FINALIST)


def _timing_s(progress: TaskProgress) -> float:
    earned_s = _TIMING_SHARE * progress.trial_cost_s * progress.state.trials
    rounds_s = _LEAST_ROUNDS * (_finalist_count(progress) + 1) * progress.best_s
    return max(min(_TIMING_S + earned_s, _LONGEST_TIMING_S), rounds_s)


def _finalists(progress: TaskProgress, count: int) -> list[Config]:
    """The default, the fastest trials, and the winners of earlier runs and invocations."""
    history, final = progress.history, progress.state.final
    ranked = [one.config for one in history.leaders(len(history.observations))]
    passed = [config for config in ranked if config not in progress.disqualified]
    earlier = [*progress.seeds[:1]]
    if final and progress.state.settled:
        earlier.append(progress.state.settled.config)
    challengers = [config for config in passed if config != progress.default][:count]
    chosen: list[Config] = []
    for config in (progress.default, *challengers, *earlier):
        if config is not None and config in passed and config not in chosen:
            chosen.append(config)
    return chosen


def _winner(finalists: Sequence[Finalist]) -> int | None:
    """The first that still works is the one to beat. That is the default, unless it has failed."""
    usable = [
        index
        for index, one in enumerate(finalists)
        if one.times_s and all(0 < time_s < math.inf for time_s in one.times_s)
    ]
    return usable[pick_winner([finalists[index].times_s for index in usable])] if usable else None
