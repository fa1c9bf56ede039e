"""A user's kernel built and run in this process, as the workers would."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

import tunecli
from tunecli.measure.protocol import MeasureOptions
from tunecli.measure.stages import StageBoard
from tunecli.measure.trials import Built
from tunecli.measure.user.builder import UserBuilder
from tunecli.measure.user.runner import UserRunner
from tunecli.measure.user.scratch import Scratch
from tunecli.schedules.user.space import UserSpace
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cpu.system import nameless_file
from tunecli.workloads.user.resolve import user_workload

VALUES = np.linspace(1, 2, 64, dtype=np.float32)
DOUBLING = """
void twice(float *y, const float *x, int n) {
    for (int i = 0; i < n; i += STEP)
        for (int j = i; j < i + STEP; j++) y[j] = 2 * x[j];
}
"""


def kernel(text=DOUBLING, file="twice.c", **given):
    Path(file).write_text(text)
    usual = {"parameters": {"STEP": [1, 2, 4]}, "arguments": [np.zeros_like(VALUES), VALUES, 64]}
    return tunecli.Kernel(file, **usual | given)


@contextmanager
def trials_of(given, target=None, timed=False):
    """A function that tries one config, and gives its samples or raises."""
    workload, target = user_workload(given, 0), target or host_target(1)
    default, scratch = UserSpace(workload.task, target).default(), Scratch(workload.archive)
    with nameless_file() as file, mock.patch.dict(os.environ), threadpool_limits(1):
        file.truncate(StageBoard.SIZE)
        board = StageBoard(file.fileno())
        told = board, target, MeasureOptions(timed=timed), scratch.folder, default
        board.reset("start")
        builder, runner = UserBuilder(*told), UserRunner(*told, 0)

        def trial(**values):
            config = {**default, **values}
            built = Built(config, builder.build(workload.task, config))
            return runner.trial(workload.task, [built], 0)

        try:
            yield trial
        finally:
            scratch.close()
