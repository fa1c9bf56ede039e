"""Small logs with known figures, for the tests of everything that reads one."""

import msgspec
from click.testing import CliRunner

from tunecli.cli.main import main
from tunecli.records.types import (
    End,
    Failure,
    Final,
    Finalist,
    ModelTiming,
    Options,
    Run,
    TaskInfo,
    Trial,
)

TRACEBACK = 'Traceback (most recent call last):\n  File "mine.py", line 7, in emit\nKeyError: 3'


def config(rows):
    return {"template": "tiled", "version": 1, "rows": rows}


def header(tasks=(("conv", 4, 2_000_000), ("dense", 1, 1_000_000)), **fields):
    defaults = {
        "format_version": 1,
        "command": "tunecli tune net.onnx --seed 7",
        "seed": 7,
        "options": Options(workload="net.onnx"),
        "target": "llvm -mcpu=haswell -num-cores=2",
        "environment": {"python": "CPython 3.11.0", "cpu": {"model": "Example 1", "features": []}},
        "import_s": 1.0,
        "peak_flops": 8e9,
    }
    infos = tuple(TaskInfo(name=n, weight=w, flops=f, definition={}) for n, w, f in tasks)
    return Run(**{**defaults, "tasks": infos, **fields})


def timed(number, task, time_s, **fields):
    spent = {"search_s": 0.25, "build_s": 0.5, "run_s": 1.0, "elapsed_s": 2.0 * number}
    fields = {"config": config(number), "times_s": (time_s,) * 3, **spent, **fields}
    return Trial(number=number, task=task, status="ok", **fields)


def failed(number, task, status="build_error", message="no row 3", traceback=TRACEBACK):
    error = Failure(status.partition("_")[0], message, traceback)
    return Trial(number=number, task=task, config=config(number), status=status, error=error)


def whole_run(scale=1.0, jitter=0.0, **fields):
    """`conv` goes from 2 ms to 1 ms by its second timing, and `dense` stays at 0.5 ms."""

    def samples(time_s):
        return tuple(time_s * scale * (1 + jitter * step) for step in (-2, -1, 0, 1, 2))

    finalists = (
        Finalist(config=config(1), times_s=samples(2e-3), default=True),
        Finalist(config=config(4), times_s=samples(1e-3)),
    )
    return [
        header(**fields),
        timed(1, "conv", 2.2e-3, default=True),
        timed(2, "dense", 5e-4, default=True),
        failed(3, "conv"),
        timed(4, "conv", 0.9e-3),
        failed(5, "dense", "run_timeout", "took over 5 s", ""),
        failed(6, "dense", message="no row 17"),
        Final(task="conv", finalists=finalists, winner=1, run_s=0.5, elapsed_s=13.0),
        ModelTiming(default_times_s=(0.01,), tuned_times_s=(0.005,), run_s=1.0, elapsed_s=14.0),
        End(status="complete", reason="trials", elapsed_s=15.0),
    ]


def encoded(records):
    return b"".join(msgspec.json.encode(record) + b"\n" for record in records)


def write_log(path, records):
    path.write_bytes(encoded(records))
    return path


def tunecli(*arguments, stdin=None):
    """The command's result. An exception that would be a traceback fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
