"""Defaults and kernels for more threads than the tests' machine has cores."""

from dataclasses import replace

import pytest

from tests.kernel_harness import assert_matches_reference, host_targets
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.schedules.registry import space_for
from tunecli.sizes import Symbol

FINISH = Epilogue(True, "before", "silu")


@pytest.mark.parametrize(
    "task",
    [
        Matmul(1, 1536, 384),
        Matmul(1, 512, 1000),
        Matmul(128, 384, 384),
        Conv(1, (Axis(7, 3, 1, 1, 1),) * 2, 512, 512),
        Conv(1, (Axis(14, 1),) * 2, 384, 96),
    ],
    ids=lambda task: task.name,
)
def test_more_threads_never_raise_a_defaults_estimate(task):
    estimates = []
    for threads in (2, 16, 64):
        space = space_for(task, replace(host_targets()[0], threads=threads))
        features = space.features(space.defaults[0])
        assert features.team <= round(features.work_items * threads)
        estimates.append(features.estimate_s)
    assert estimates == sorted(estimates, reverse=True)


@pytest.mark.parametrize(
    ("task", "calls"),
    [
        (Matmul(3, 301, 45, FINISH), [None]),
        (Conv(1, (Axis(3, 3, 1, 1, 1),) * 2, 40, 19, epilogue=FINISH), [None]),
        (Matmul(Symbol("m").size, 301, 45, FINISH), [{"m": rows} for rows in (0, 1, 64, 65)]),
    ],
)
def test_split_k_matches_the_reference(task, calls):
    target = replace(host_targets()[0], threads=16)
    space = space_for(task, target)
    config = {**space.families["direct"][0], "order": "split", "depth": 64, "prefetch": "weights"}
    assert space.current(config)
    for sizes in calls:
        assert_matches_reference(task, config, target, at=sizes)


def test_k_is_split_where_rows_and_columns_give_too_few_items():
    space = space_for(Matmul(1, 8192, 64), replace(host_targets()[0], threads=16))
    assert space.defaults[0]["order"] == "split"
