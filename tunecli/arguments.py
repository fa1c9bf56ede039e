"""The public functions' arguments, turned into what a run's options hold.

Like `api.py`, it imports what it needs when it is called.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tunecli.errors import UsageError

if TYPE_CHECKING:
    from tunecli.records.types import Options
    from tunecli.tuning.precision.error import Metric
    from tunecli.tuning.precision.options import Given
    from tunecli.tuning.workload import ProgramLoader
    from tunecli.workloads.samples.sources import Samples, SampleSource

StrPath: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = StrPath | Iterable[StrPath]
Shapes: TypeAlias = str | Mapping[str, Sequence[int]]
Dims: TypeAlias = Mapping[str, int | str | range | Sequence[int]]


def loader_for(options: Options) -> ProgramLoader:
    from tunecli.workloads.resolve import load_program

    return partial(load_program, options.workload, options.input_shapes, options.dims)


def given_for(samples: SampleSource | None, metric: Metric | None, options: Options) -> Given:
    from tunecli.tuning.precision.options import Given

    source = options.samples if samples is None else samples
    read = samples_of(options.workload, source, options.text, options.tokenizer, options.dims)
    return Given(read, metric)


def refuse_for_a_recording(recording: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value != {}:
            raise UsageError(
                f"--{name.replace('_', '-')} is for one model, and {recording} is a program's "
                "recording; leave it out, or tune that model's file, with its folder in the "
                "recording as --samples"
            )


def plain_int(number: Any) -> Any:
    """NumPy's integers become Python's. Anything else is left for its option's own check."""
    return int(number) if isinstance(number, Integral) and not isinstance(number, bool) else number


def tasks_text(tasks: str | int | Iterable[int] | None) -> str | None:
    if tasks is None or isinstance(tasks, str):
        return tasks
    return ",".join(map(str, tasks)) if isinstance(tasks, Iterable) else str(tasks)


def paths_of(paths: Paths | None) -> list[Path]:
    if paths is None:
        return []
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(one) for one in paths]


def seconds_of(duration: float | str | None) -> float | None:
    from tunecli.reports.units import parse_duration

    if isinstance(duration, str):
        return parse_duration(duration)
    return None if duration is None else float(duration)


def shapes_text(shapes: Shapes | None) -> str | None:
    if shapes is None or isinstance(shapes, str):
        return shapes
    spelt = (f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items())
    return " ".join(spelt) or None


def samples_of(
    workload: str | bytes,
    source: SampleSource | None,
    text: StrPath | None,
    tokenizer: StrPath | None,
    dims: Dims | None,
) -> Samples | None:
    from tunecli.workloads.resolve import declared_inputs
    from tunecli.workloads.samples.sources import read_samples
    from tunecli.workloads.samples.text import read_text

    if text is not None:
        if source is not None:
            raise UsageError("--text makes the samples, so leave out --samples")
        return read_text(workload, text, tokenizer, sizes_of(workload, None, dims))
    if tokenizer is not None:
        raise UsageError("--tokenizer is for --text; give both, or neither")
    return None if source is None else read_samples(source, declared_inputs(workload))


def sizes_of(
    workload: str | bytes, samples: Samples | None, dims: Dims | None, shapes: str | None = None
) -> dict[str, int | str]:
    """Those that are named, and for the other axes those of the samples."""
    from tunecli.graph.loading.inputs.flags import parse_dims, parse_input_shapes
    from tunecli.workloads.resolve import declared_inputs
    from tunecli.workloads.samples.sizes import sample_calls, sample_dims

    named = parse_dims(f"{name}={_dim_text(size)}" for name, size in (dims or {}).items())
    if samples is None:
        return named
    inputs, shaped = declared_inputs(workload), parse_input_shapes(shapes) if shapes else {}
    return {**sample_dims(inputs, sample_calls(inputs, samples), shaped), **named}


def with_traffic(options: Options, samples: Samples | None) -> Options:
    if samples is None:
        return options
    from msgspec.structs import replace

    from tunecli.workloads.resolve import declared_inputs
    from tunecli.workloads.samples.sizes import sample_traffic

    inputs = declared_inputs(options.workload)
    return replace(options, traffic=sample_traffic(inputs, samples, options))


def _dim_text(size: object) -> str:
    if isinstance(size, range) and size.step == 1:
        return f"{size.start}..{size.stop - 1}"
    return ",".join(map(str, size)) if isinstance(size, list | tuple | range) else str(size)


def library_folder(library: StrPath | bool | None) -> Path | None:
    from tunecli.records.library import default_folder

    if library is False:
        return None
    return default_folder() if library is None or library is True else Path(library)
