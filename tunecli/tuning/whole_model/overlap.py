"""Whether a GPU model should use programmatic dependent launch, which only running it can tell."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from tunecli.comparison.latency import Feed, Turn, time_turns
from tunecli.compiler.planner import Planner
from tunecli.configs.lookup import tasks_digest
from tunecli.errors import InputError
from tunecli.ops.task import Array
from tunecli.records.noise import beats
from tunecli.records.types import Overlap
from tunecli.runtime.cuda import CudaExecutor, open_executor
from tunecli.runtime.model import Model
from tunecli.targets.cuda.devices import can_overlap
from tunecli.targets.target import CudaTarget
from tunecli.tuning.loop import significant
from tunecli.tuning.whole_model.variants import Configs, ModelVariants

_LEAST_ROUNDS, _MOST_ROUNDS = 8, 200


class _Rival:
    """It holds every run to the outputs that launches in turn gave, bit for bit.

    The same arithmetic runs in the same order, so any difference is a race.
    """

    def __init__(self, executor: CudaExecutor) -> None:
        self._executor, self.model = executor, Model(executor.artifact, lambda _: executor)
        self.differed = False

    def mean_time(self, calls: Sequence[tuple[Feed, float, list[Array | None]]]) -> float:
        """On the GPU's own clock. A call's first run records no graph, and counts as nothing."""
        total_s = 0.0
        for feed, share, expected in calls:
            with self._executor.timing_graphs() as times_s:
                outputs = self.model.run(None, feed)
            total_s += share * sum(times_s)
            pairs = zip(outputs, expected, strict=True)
            self.differed |= not all(own is None or _are_equal(got, own) for got, own in pairs)
        return total_s


def try_overlap(variants: ModelVariants, configs: Configs, seconds: float) -> Overlap | None:
    """None where the GPU or its driver cannot overlap launches."""
    executor, target, program = (
        variants.executor(configs),
        variants.sized.target,
        variants.sized.program,
    )
    assert isinstance(executor, CudaExecutor) and isinstance(target, CudaTarget)
    if not can_overlap(target, executor.gpu.ordinal):
        return None
    with Planner(program, replace(target, overlaps_launches=True)) as planner:
        artifact = planner.artifact(planner.stages(variants.sized.staged(configs)))
    in_turn, calls = _Rival(executor), []
    for feed, (_, share) in zip(variants.feeds, variants.calls, strict=True):
        calls.append((feed, share, _repeatable_outputs(in_turn.model, feed)))
        # A kernel that read too early would find the last run's values, so those must be others.
        other = {name: np.roll(array, 1) for name, array in feed.items()}
        with suppress(InputError):
            calls.append((other, 0.0, _repeatable_outputs(in_turn.model, other)))
    with closing(open_executor(artifact)) as overlapping:
        overlapped = _Rival(overlapping)
        overlapped.mean_time(calls)
        turns = [Turn(partial(rival.mean_time, calls)) for rival in (in_turn, overlapped)]
        timed = time_turns(turns, seconds, _LEAST_ROUNDS, _MOST_ROUNDS)
    in_turn_s, overlapped_s = (tuple(map(significant, latency.by_round)) for latency in timed)
    return Overlap(
        tasks=tasks_digest(program.tasks()),
        chosen=not overlapped.differed and beats(overlapped_s, in_turn_s),
        times_s=in_turn_s,
        overlapped_times_s=overlapped_s,
        error="the outputs differed" if overlapped.differed else None,
    )


def _repeatable_outputs(model: Model, feed: Feed) -> list[Array | None]:
    """None for an output that a random operator changes in every run."""
    pairs = zip(model.run(None, feed), model.run(None, feed), strict=True)
    return [np.array(first) if _are_equal(first, again) else None for first, again in pairs]


def _are_equal(first: Array, second: Array) -> bool:
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()
