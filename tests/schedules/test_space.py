import numpy as np
import pytest

from tests.kernel_harness import host_targets
from tunecli.errors import UnsupportedError
from tunecli.ops.matmul import Matmul
from tunecli.schedules.space import Space
from tunecli.schedules.template import Features, Template


class Bowl(Template):
    name, version = "bowl", 2

    def supports(self, task, target):
        return task.dtype == "float32"

    def knobs(self, task, target):
        return {"rows": (1, 2, 4, 8), "order": ("up", "down")}

    def rejects(self, task, config, target):
        return "too tall" if config["rows"] > task.m else None

    def features(self, task, config, target):
        return Features(estimate_s=1 / config["rows"] + (config["order"] == "up"))

    def migrate(self, config):
        return {"template": self.name, "rows": config["height"], "order": "up"}

    def emit(self, k, task, config, target):
        raise NotImplementedError


class Only(Bowl):
    name, exclusive = "only", True


def space_of(*templates, dtype="float32"):
    return Space(Matmul(4, 1, 1, dtype=dtype), host_targets()[0], templates or [Bowl()])


def bowl(rows, order="up", version=2):
    return {"template": "bowl", "version": version, "rows": rows, "order": order}


def test_every_index_is_another_member():
    space = space_of()
    configs = [space[index] for index in range(space.size)]
    assert len({str(config) for config in configs}) == 8
    assert all(config in space for config in [*configs, space.sample(np.random.default_rng(0))])
    assert list(space.neighbours(bowl(2))) == [bowl(1), bowl(4), bowl(8), bowl(2, "down")]


def test_the_default_is_the_best_estimate_that_is_not_rejected():
    assert space_of().defaults == (bowl(4, "down"),)


def test_stored_configs_are_migrated_or_stale_and_never_reinterpreted():
    space = space_of()
    assert space.current({"template": "bowl", "version": 1, "height": 2}) == bowl(2)
    for stale in (bowl(2, version=3), bowl(3), bowl(8), {**bowl(2), "extra": 1}, {}):
        assert space.current(stale) is None


def test_another_shapes_config_snaps_to_the_nearest_choices():
    assert space_of().nearest(bowl(5, "sideways")) == bowl(4)
    assert space_of().nearest(bowl(64)) is None


def test_an_exclusive_template_displaces_the_others():
    assert list(space_of(Bowl(), Only()).families) == ["only"]


def test_a_task_without_a_template_is_named():
    with pytest.raises(UnsupportedError, match="matmul_4x1x1_float16"):
        space_of(dtype="float16")
