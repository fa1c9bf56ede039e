import math
from functools import partial
from itertools import islice
from statistics import mean

import numpy as np
import pytest

from tests.search.recorded import recorded_spaces
from tests.simulation import Toy, true_time_s
from tunecli.ops.matmul import Matmul
from tunecli.schedules.space import Space
from tunecli.schedules.template import Features
from tunecli.search.cost_model import CostModel, labels
from tunecli.search.encoding import KNOB_SLOTS, WIDTH, Encoder
from tunecli.search.history import History, config_key
from tunecli.search.replay import replay
from tunecli.search.scheduler import Prospect, next_task
from tunecli.search.searcher import STRATEGIES, Searcher
from tunecli.search.similarity import transfers
from tunecli.targets.target import CpuTarget

TARGET = CpuTarget("x86_64-linux-gnu", "haswell", ("avx",), 2)
TASK = Matmul(64, 64, 64)
TIME_OF = partial(true_time_s, TASK)


def space_of(task=TASK, **methods):
    return Space(task, TARGET, [type("Changed", (Toy,), methods)()])


def valid_configs(space):
    return [space[at] for at in range(space.size) if space.rejects(space[at]) is None]


def mean_trials_to_best(space, tuner, seeds=12):
    goal = 1.03 * min(filter(None, map(space.time_of, space.configs)))
    runs = (enumerate(replay(space, space.time_of, tuner, seed), 1) for seed in range(seeds))
    return mean(
        next(count for count, one in run if (space.time_of(one) or math.inf) <= goal)
        for run in runs
    )


def test_guided_strategies_need_fewer_trials_than_random_on_real_kernels():
    spaces = recorded_spaces(TARGET)
    random, genetic, guided = (
        sum(mean_trials_to_best(space, tuner) for space in spaces)
        for tuner in ("random", "ga", "xgb")
    )
    assert guided < 0.5 * random
    assert genetic < random


@pytest.mark.parametrize("tuner", STRATEGIES)
def test_a_space_is_tried_once_through_and_no_rejected_config_with_it(tuner):
    knobs = {**Toy().knobs(TASK, TARGET), "depth": [64], "unroll": [2], "order": ["rows"]}
    space = space_of(knobs=lambda *_: knobs)
    found = list(replay(space, TIME_OF, tuner, seed=1))
    assert found[0] == space.defaults[0]
    assert sorted(map(config_key, found)) == sorted(map(config_key, valid_configs(space)))


@pytest.mark.parametrize("tuner", STRATEGIES)
def test_sampling_ends_when_nothing_in_a_vast_space_is_valid(tuner, monkeypatch):
    monkeypatch.setattr("tunecli.search.history._WALK", 1000)
    knobs = {f"knob{at}": range(100) for at in range(6)}
    space = space_of(knobs=lambda *_: knobs, rejects=lambda *_: "never")
    assert list(replay(space, TIME_OF, tuner, seed=0)) == []


@pytest.mark.parametrize("tuner", ["xgb", "ga", "random"])
def test_the_seed_decides_the_order(tuner):
    first, again, other = (
        list(islice(replay(space_of(), TIME_OF, tuner, seed), 30)) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("time_s", [None, 1.0, 0.0, math.nan, math.inf])
def test_useless_times_do_not_stop_the_model(time_s):
    assert len(list(islice(replay(space_of(), lambda _: time_s, "xgb", 0), 40))) == 40


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0, 0.0, 1e300])
def test_useless_features_do_not_stop_the_model(value):
    space = space_of(features=lambda *_: Features(estimate_s=value, work=value))
    assert len(list(islice(replay(space, TIME_OF, "xgb", 0), 40))) == 40


def test_rows_keep_their_width_however_many_knobs_there_are():
    knobs = {f"knob{at}": [1, "two"] for at in range(KNOB_SLOTS + 5)}
    wide = space_of(knobs=lambda *_: knobs, rejects=lambda *_: None, features=lambda *_: Features())
    encoder = Encoder()
    for space in (space_of(), wide):
        assert encoder.rows(space, [space[0], space[1]]).shape == (2, WIDTH)


def test_what_one_task_teaches_ranks_another_better_than_the_estimate():
    encoder, model = Encoder(), CostModel(0, pytest.fail)
    _, taught, new = recorded_spaces(TARGET)
    unseen = list(filter(new.time_of, new.configs))
    times = labels(np.log([new.time_of(config) for config in unseen]))
    before = np.std(model.predict(encoder.rows(new, unseen)) - times)
    for config, row in zip(taught.configs, encoder.rows(taught, taught.configs), strict=True):
        model.add(0, row, taught.time_of(config))
    model.refresh()
    assert np.std(model.predict(encoder.rows(new, unseen)) - times) < 0.9 * before


def test_a_strategy_that_raises_gives_way_to_sampling():
    class Broken:
        def propose(self, history):
            raise KeyError("propose")

        def observe(self, history):
            raise KeyError("observe")

    faults = []
    searcher = Searcher(Broken(), lambda failure, *_: faults.append(failure.message))
    history = History(space_of(), seed=0)
    batch = searcher.propose(history, 3)
    searcher.observe(history, batch[0].config, 1.0)
    assert len(batch) == 3
    assert faults == ["KeyError: 'propose'", "KeyError: 'observe'"]


def test_the_nearest_task_of_the_same_dtype_lends_its_config():
    space = space_of()
    near, far, half = ({**space.defaults[0], "unroll": unroll} for unroll in (2, 4, 8))
    tuned = [
        (Matmul(1024, 1024, 1024), far),
        (Matmul(64, 64, 64, dtype="float16"), half),
        (Matmul(60, 64, 80), near),
    ]
    assert transfers(space, tuned, 3) == [near, far]


def test_the_scheduler_visits_every_task_and_then_follows_the_latency():
    heavy, light = Prospect(4, 100, 5, 2, 1.0, 0.1), Prospect(1, 100, 5, 2, 1.0, 0.1)
    stuck = Prospect(4, 100, 200, 150, 1.0, 0.1)
    assert next_task([heavy, Prospect(1, 1, 0, 0, None, 0.1)]) == 1
    assert next_task([light, heavy]) == 1
    assert next_task([stuck, light]) == 1
    assert next_task([light, Prospect(1, 1, 1, 1, None, 0.1)]) == 1
    assert next_task([light, Prospect(9, 900, 30, 30, None, 0.1)]) == 0
