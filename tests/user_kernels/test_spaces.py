"""Conditions, and searching a space that has no estimate."""

import itertools
import math
from itertools import islice

import numpy as np
import pytest

from tunecli.ops.user_kernel import UserKernel
from tunecli.schedules.user.expressions import Expression
from tunecli.schedules.user.space import UserSpace
from tunecli.search.history import config_key
from tunecli.search.replay import replay
from tunecli.targets.target import CpuTarget
from tunecli.workloads.user.parameters import parameters_of

TARGET = CpuTarget("x86_64-linux-gnu", "haswell", ("avx",), 2)


def space_of(values, *conditions):
    parameters = parameters_of(values)
    task = UserKernel(function="f", language="c", parameters=parameters, conditions=conditions)
    return UserSpace(task, TARGET)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("b == 0 or a % b == 0", lambda a, b, word: b == 0 or a % b == 0),
        ("a // b > 1", lambda a, b, word: b and a // b > 1),
        ("-2 < a - b <= 1 != a", lambda a, b, word: -2 < a - b <= 1 != a),
        ("word in ('x', 'y') and a & 1", lambda a, b, word: word != "z" and a & 1),
        ("a if word == 'x' else not b", lambda a, b, word: a if word == "x" else not b),
        ("gcd(a, b) == 2 or ceil(a / 2) == 3", lambda a, b, word: math.gcd(a, b) == 2 or a == 5),
        ("all(v % 2 for v in [a, b])", lambda a, b, word: a % 2 and b % 2),
        ("sum([a, b]) > max([a, 3]) + [1, 2][0]", lambda a, b, word: a + b > max(a, 3) + 1),
        ("any([v == b for v in range(a) if v])", lambda a, b, word: 0 < b < a),
        ("(2 ** (60 + a) + b) % 2", lambda a, b, word: a >= -60 and b % 2),
        ("word[0] == 'x' and 1 << b > a", lambda a, b, word: word == "x" and 1 << b > a),
    ],
)
def test_a_condition_means_what_it_means_in_python(text, holds):
    values = {"a": range(-2, 6), "b": range(5), "word": ["x", "y", "z"]}
    found = replay(space_of(values, text), lambda config: 1.0, "grid", 0)
    rows = sorted(tuple(map(config.get, values)) for config in found)
    assert rows == [row for row in itertools.product(*values.values()) if holds(*row)]


def test_common_conditions_are_tested_for_many_configs_at_once():
    for text in ("all(v % 2 for v in [a, 3])", "gcd(a, 6) == 1", "min(a, 2) * ceil(a / 2) == 1"):
        kept = Expression(text, ["a"], "the condition").may_hold({"a": np.array([1.0, 2.0])})
        assert kept.tolist() == [True, False]


def test_a_billion_configs_of_which_one_in_a_thousand_is_valid():
    weights = dict(zip("abcdefghi", (7, 31, 101, 53, 211, 17, 389, 97, 593), strict=True))
    total = " + ".join(f"{name} * {weight}" for name, weight in weights.items())
    space = space_of(dict.fromkeys(weights, range(10)), f"({total}) % 1000 == 7")

    def time_of(config):
        return 1 + sum((config[name] - weight % 10) ** 2 for name, weight in weights.items()) / 100

    best_s = {}
    for tuner in ("random", "xgb"):
        configs = list(islice(replay(space, time_of, tuner, 0), 80))
        assert len(set(map(config_key, configs))) == 80
        assert not any(map(space.rejects, configs))
        best_s[tuner] = min(map(time_of, configs))
    assert best_s["xgb"] < best_s["random"]
