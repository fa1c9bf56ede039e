"""The whole-model stage's calls in a worker, which keeps the tuned model between them."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from tunecli.comparison.latency import Feed, Turn, time_turns, wall_time
from tunecli.comparison.onnx_runtime import rival_session
from tunecli.configs.traffic import traffic_bands
from tunecli.ops.task import Task
from tunecli.records.types import ModelTiming, Options, Overlap, Peer
from tunecli.runtime.fallback_engines import onnx_runtime
from tunecli.schedules.template import Config
from tunecli.targets.target import Target
from tunecli.tuning.loop import significant
from tunecli.tuning.whole_model.compare import Verdict, time_finalists
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.builtin import builtin_network
from tunecli.workloads.files_read import files_read

_BURST_S = 0.05
_PEER_COPIES = 3
"""Of the weights, which ONNX Runtime holds while it loads and packs them."""

_verdict: Verdict | None = None


def time_model(
    loader: ProgramLoader,
    target: Target,
    finalists: Mapping[Task, Sequence[Config]],
    seconds: float,
    seed: int,
    options: Options,
    feeds: Sequence[Feed],
    most_s: float,
) -> ModelTiming:
    global _verdict
    started = time.monotonic()
    program = loader(target)
    bands = traffic_bands(program, options.dims, options.traffic)
    spent_s = time.monotonic() - started
    _verdict = time_finalists(
        program, target, finalists, seconds - spent_s, seed, bands, feeds, most_s - spent_s
    )
    return _verdict.timing


def time_overlap(seconds: float) -> Overlap | None:
    """The model that `time_model` chose, with its launches in turn and overlapping."""
    from tunecli.tuning.whole_model.overlap import try_overlap

    return try_overlap(_verdict.variants, _verdict.chosen, seconds) if _verdict else None


def time_peer(workload: str, seconds: float) -> Peer | None:
    """The model that `time_model` chose, in turn with ONNX Runtime, as means over the traffic."""
    if _verdict is None or onnx_runtime() is None or not _fits_in_memory(workload):
        return None
    variants, model = _verdict.variants, _verdict.variants.model(_verdict.chosen)
    is_file = os.path.isfile(workload)
    source = Path(workload) if is_file else builtin_network(workload).model().SerializeToString()
    if (session := rival_session(model, source)) is None:
        return None

    def mean_time(runtime: Any) -> float:
        calls = zip(variants.calls, variants.feeds, strict=True)
        return sum(share * wall_time(runtime.run, None, feed) for (_, share), feed in calls)

    turns = [
        Turn(partial(mean_time, runtime), _BURST_S, math.inf, after_idle=True)
        for runtime in (session, model)
    ]
    theirs, ours = (
        tuple(map(significant, latency.by_round)) for latency in time_turns(turns, seconds)
    )
    return Peer(version=onnx_runtime().__version__, times_s=theirs, tuned_times_s=ours)


def _fits_in_memory(workload: str) -> bool:
    size = sum(map(os.path.getsize, files_read(workload)))
    return _PEER_COPIES * size < psutil.virtual_memory().available
