"""The files that tuning or compiling a workload reads, which no output may replace."""

import os
from collections.abc import Iterator
from pathlib import Path

from tunecli.graph.loading.onnx_file import model_files
from tunecli.records.library import library_files
from tunecli.workloads.samples.recording import is_recording, read_recording


def files_read(workload: object, *others: object) -> Iterator[Path]:
    """`others` are logs, plugins and folders of samples or of configs. Only paths count."""
    if isinstance(workload, str | os.PathLike) and os.path.isfile(workload):
        yield from model_files(Path(workload).absolute())
    elif isinstance(workload, str | os.PathLike) and is_recording(workload):
        yield from Path(workload).glob("*.json")
        for model in read_recording(Path(workload)):
            yield from (*model_files(model.path), *model.folder.iterdir())
    for other in others:
        if isinstance(other, str | os.PathLike):
            path = Path(other).absolute()
            yield path
            if os.path.isdir(path):
                yield from path.glob("*.[nN][pP][zZ]")
                yield from path.glob("test_data_set_*/*")
                yield from library_files(path)
