"""Tuning's last stage: each task's finalists compete inside the whole model.

There a kernel meets the caches and the threads as its neighbours left them. The nth set of configs
holds each task's nth finalist, so one run of the model times one finalist of every task.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tunecli.comparison.outputs import agreement
from tunecli.compiler.planner import Planner
from tunecli.compiler.ranges import Ranges, Variant
from tunecli.configs.sized_tasks import current_config
from tunecli.configs.traffic import FIXED, Band
from tunecli.graph.program import Program
from tunecli.measure.yardstick import waited_s
from tunecli.ops.formats import tolerances_of
from tunecli.ops.task import Array, Task, is_floating
from tunecli.records.noise import pick_winner
from tunecli.records.types import Block, Failure, ModelTiming, SizeTiming, StoredConfig, TaskInModel
from tunecli.schedules.template import Config
from tunecli.targets.target import Target
from tunecli.tuning.loop import significant
from tunecli.tuning.whole_model.variants import Configs, ModelVariants, SizedModel

_BUILDING_SHARE = 0.55
_FINALISTS_SHARE = 0.5
"""Of the time that building leaves. The rest goes to timing the whole model."""
_BUILT_AT_ONCE = 6
"""Kernels that compile side by side, and by which building may overrun its time."""
_SPARE_WEIGHT_BYTES = 384 << 20
_VERDICT_S = 1.5
_MOST_BLOCKS, _ROUNDS_A_BLOCK = 5, 8
_TIME_SLICE_S = 1e-3
"""A kernel that ran for less than this was not interrupted by another process."""


@dataclass(frozen=True)
class Verdict:
    timing: ModelTiming
    variants: ModelVariants
    chosen: Configs


def time_finalists(
    program: Program,
    target: Target,
    finalists: Mapping[Task, Sequence[Config]],
    seconds: float,
    seed: int = 0,
    bands: Sequence[Band] = FIXED,
    feeds: Sequence[Mapping[str, Array]] = (),
    most_s: float = 0.0,
) -> Verdict:
    """A fixed task's first finalist stays unless it is beaten by more than the noise.

    However few the seconds, the default and the tuned model are built and run a few times. They
    may be overrun up to `most_s`.
    """
    start = time.perf_counter()
    model = SizedModel(program, target, bands)
    finalists = _current(model, finalists)
    incumbents = {**model.defaults, **{task: configs[0] for task, configs in finalists.items()}}
    with Planner(program, target) as planner:
        planner.stages(model.staged(incumbents))
        planner.stages(model.staged(model.defaults))
        building_end = start + _BUILDING_SHARE * seconds
        built = _build_finalists(model, planner, finalists, incumbents, building_end)
        variants = ModelVariants(model, planner, seed, feeds)
    now = time.perf_counter()
    winners = _pick_in_model(variants, built, now + (start + seconds - now) * _FINALISTS_SHARE)
    # A kernel may win by leaving its neighbour worse off, which only the whole model shows.
    config_sets: list[Configs] = [model.defaults]
    for configs in (winners, incumbents) if bands == FIXED else (winners,):
        if configs not in config_sets:
            config_sets.append(configs)
    if failure := _disagreement(program, variants, config_sets):
        timing = ModelTiming(error=failure, winners=_changes(finalists, model.defaults))
        return Verdict(timing, variants, model.defaults)
    now, earlier_wait_s = time.perf_counter(), waited_s()
    # On a busy machine building overruns, and a verdict from three rounds is worthless.
    deadline = max(start + seconds, min(now + _VERDICT_S, start + most_s))
    if len(config_sets) == 1:
        # With no rival there is nothing to decide.
        deadline = min(deadline, now + _VERDICT_S)
    times_s, yardstick_s = variants.measure(config_sets, deadline)
    waiting = max(waited_s() - earlier_wait_s, 0.0) / (time.perf_counter() - now)
    tuned = _pick_model(variants, times_s)
    chosen = config_sets[tuned]
    changed = {
        task: chosen[task] != model.defaults[task] for task in filter(variants.runs, finalists)
    }
    timing = _timing(variants, times_s, yardstick_s, waiting, tuned, changed)
    return Verdict(replace(timing, winners=_changes(finalists, chosen)), variants, chosen)


def _current(
    model: SizedModel, finalists: Mapping[Task, Sequence[Config]]
) -> dict[Task, list[Config]]:
    """In today's versions. A task that is left with none runs its default."""
    kept = defaultdict(list)
    for sized, task in model.parents.items():
        for stored in finalists.get(sized, ()):
            if config := current_config(task, sized, stored, model.target):
                kept[sized].append(config)
    return dict(kept)


def _pick_model(variants: ModelVariants, times_s: Array) -> int:
    """By the mean latency, or else by the geometric mean, in which a small call's gain counts."""
    totals_s, shares = times_s.sum(axis=2), [share for _, share in variants.calls]
    geometric_s = np.exp(np.log(variants.call_times(times_s)) @ shares)
    tuned = pick_winner(totals_s.tolist()) or pick_winner(geometric_s.tolist())
    return tuned if np.median(totals_s[tuned]) < np.median(totals_s[0]) else 0


def _timing(
    variants: ModelVariants,
    times_s: Array,
    yardstick_s: Array | None,
    waiting: float,
    tuned: int,
    changed: Mapping[Task, bool],
) -> ModelTiming:
    totals_s, calls_s = times_s.sum(axis=2), np.median(variants.call_times(times_s), axis=1)
    count = np.clip(totals_s.shape[1] // _ROUNDS_A_BLOCK, 1, _MOST_BLOCKS)
    blocks = np.array_split(range(totals_s.shape[1]), count)

    def block(rounds: Array, beside_s: Array) -> Block:
        tuned_s = _undisturbed_s(times_s[tuned, rounds])
        long_s = tuned_s[tuned_s > _TIME_SLICE_S * variants.shares].sum()
        return Block(
            default_s=significant(_undisturbed_s(times_s[0, rounds]).sum()),
            tuned_s=significant(tuned_s.sum()),
            yardstick_s=significant(_undisturbed_s(beside_s[rounds]).sum()),
            # One thread that waits half the time stalls every other at the barriers.
            doubtful=round(float(min(1.0, 2 * waiting) * long_s / tuned_s.sum()), 3),
        )

    def in_model(task: Task, which: int) -> tuple[float, ...]:
        task_s = variants.task_times(times_s[which], task)
        return _stored(np.median(task_s[rounds]) for rounds in blocks)

    return ModelTiming(
        default_times_s=_stored(totals_s[0]),
        tuned_times_s=_stored(totals_s[tuned]),
        rejected_times_s=() if tuned else _stored(min(totals_s[1:], key=np.median, default=())),
        blocks=() if yardstick_s is None else tuple(block(part, yardstick_s) for part in blocks),
        tasks={
            task.name: TaskInModel(
                # Two timings of one kernel would differ only by noise.
                default_times_s=in_model(task, 0 if changed[task] else tuned),
                tuned_times_s=in_model(task, tuned),
            )
            for task in changed
        },
        by_size=tuple(
            SizeTiming(
                sizes=dict(sizes),
                share=significant(share),
                default_s=significant(calls_s[0, call]),
                tuned_s=significant(calls_s[tuned, call]),
            )
            for call, (sizes, share) in enumerate(variants.calls)
            if sizes
        ),
    )


def _pick_in_model(
    variants: ModelVariants, built: Mapping[Task, Sequence[Config]], deadline: float
) -> Configs:
    config_sets = [
        {task: configs[rank if rank < len(configs) else 0] for task, configs in built.items()}
        for rank in range(max(map(len, built.values()), default=1))
    ]
    if len(config_sets) == 1:
        return config_sets[0]
    times_s, _ = variants.measure(config_sets, deadline)
    return {
        task: configs[pick_winner(variants.task_times(times_s[: len(configs)], task).tolist())]
        if variants.runs(task)
        else configs[0]
        for task, configs in built.items()
    }


def _disagreement(
    program: Program, variants: ModelVariants, config_sets: Sequence[Configs]
) -> Failure | None:
    tasks = {step.task for step in program.kernels()}
    dtypes = {operand.dtype for task in tasks for operand in task.inputs + task.outputs}
    rtol = max((tolerances_of(dtype).reordered for dtype in dtypes), default=0.0) or None
    untuned, again, *others = map(variants.outputs, [config_sets[0], *config_sets])
    # Integer outputs are left out, as rounding may rightly move an arg-max between near ties. So
    # are those that a random operator changes in every run.
    judged = [
        place
        for place, expected in enumerate(untuned)
        if is_floating(expected) and agreement(again[place], expected, rtol).matches
    ]
    for outputs in others:
        for place in judged:
            if not (gap := agreement(outputs[place], untuned[place], rtol)).matches:
                return Failure(
                    "model",
                    "the tuned model's output differs from the untuned one's by "
                    f"{gap.relative_error:.1e} of its largest value, so the defaults are kept",
                )
    return None


def _changes(
    finalists: Mapping[Task, Sequence[Config]], chosen: Configs
) -> dict[str, StoredConfig]:
    return {
        task.name: dict(chosen[task])
        for task, configs in finalists.items()
        if chosen[task] != configs[0]
    }


def _undisturbed_s(times_s: Array) -> Array:
    """For comparing logs, which cannot take turns. Another process holds up a few kernels of every
    run, but seldom the same ones."""
    return np.quantile(times_s, 0.1, axis=0, method="lower")


def _stored(times_s: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(significant, times_s))


def _build_finalists(
    model: SizedModel,
    planner: Planner,
    finalists: Mapping[Task, Sequence[Config]],
    incumbents: Configs,
    deadline: float,
) -> dict[Task, list[Config]]:
    """Each task's configs: runners-up before thirds, heavy tasks first, while there is room."""
    steps = defaultdict(list)
    for step in model.program.kernels():
        steps[step.task].append(step)
    built = {task: [config] for task, config in incumbents.items()}
    waiting = [
        (rank, -task.typical.flops * len(steps[model.parents[task]]), task, config)
        for task, configs in finalists.items()
        for rank, config in enumerate(configs)
    ]
    most_bytes = planner.weight_bytes + _SPARE_WEIGHT_BYTES
    entered = 0
    for _, _, task, config in sorted(waiting, key=lambda item: item[:2]):
        if config in built[task] or config == model.defaults[task]:
            continue
        if entered % _BUILT_AT_ONCE == 0:
            planner.code()
        if time.perf_counter() > deadline or planner.weight_bytes > most_bytes:
            break
        for step in steps[model.parents[task]]:
            planner.call(step, Ranges(0, (Variant(0, task, config),)))
        built[task].append(config)
        entered += 1
    for task, configs in built.items():
        default = model.defaults[task]
        if task.symbols:
            # A config may fit only the size of its trials, so it must win again at the others.
            configs[:] = [default, *(config for config in configs if config != default)]
        elif default not in configs:
            configs.append(default)
    return built
