import platform
from dataclasses import replace
from functools import cache

import pytest

from tests import models
from tests.models import FLOAT, INT64, assert_close, expected_outputs, inputs_of, node
from tunecli.compiler.compile import compile_program
from tunecli.errors import TargetError, UsageError
from tunecli.runtime.model import Model, load
from tunecli.runtime.variants import best_variant
from tunecli.targets.cpu import host
from tunecli.targets.parse import parse_target, parse_targets

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
TABLE_BYTES = 4 * 4000 * 16


def embedding():
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("MatMul", ["rows", "w"], ["y"])]
    types = {"ids": (INT64, [6])}, {"y": (FLOAT, [6, 70])}
    return models.make_model(nodes, *types, table=(4000, 16), w=(16, 70))


@cache
def portable():
    return parse_targets(["portable"], 1)


def pretend(monkeypatch, target):
    monkeypatch.setattr(host, "_host", lambda: target)


@on_x86
def test_a_file_for_several_cpus_shares_weights_and_runs_the_best_variant(tmp_path, monkeypatch):
    targets = portable()[:2]
    builds = [compile_program(models.program_of(embedding(), one), one) for one in targets]
    Model.combined(builds).save(tmp_path / "both.tcm")
    assert (tmp_path / "both.tcm").stat().st_size < 1.5 * TABLE_BYTES
    for target in [one for one in targets if not host.why_not_runnable(one)]:
        pretend(monkeypatch, target)
        model = load(tmp_path / "both.tcm")
        assert (model.target, model.targets) == (target, targets)
        inputs = inputs_of(model)
        assert_close(model.run(None, inputs), expected_outputs(embedding(), inputs))
    model.save(tmp_path / "again.tcm")
    assert (tmp_path / "again.tcm").read_bytes() == (tmp_path / "both.tcm").read_bytes()
    with pytest.raises(UsageError, match="one target"):
        Model.combined(builds).export_c(tmp_path)
    pretend(monkeypatch, replace(targets[0], features=("sse2",)))
    with pytest.raises(TargetError, match=r"x86-64-v2.*lacks popcnt"):
        load(tmp_path / "both.tcm")


@on_x86
def test_each_portable_variant_is_the_best_on_a_cpu_like_it(monkeypatch):
    targets = portable()
    for at, target in enumerate(targets):
        pretend(monkeypatch, replace(target, features=(*target.features, "gfni")))
        assert best_variant(targets) == at
        assert best_variant(targets[::-1]) == len(targets) - 1 - at


def test_portable_takes_a_triple_and_threads_and_repeats_count_once():
    targets = parse_targets([" Portable -mtriple=aarch64-linux-gnu -num-cores=3"] * 2)
    assert [(one.threads, "dotprod" in one.features) for one in targets] == [
        (3, False),
        (3, True),
        (3, True),
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([], "no target"),
        ([""], "unknown target"),
        (["portable -mcpu=haswell"], "its own -mcpu"),
        (["llvm", "cuda -arch=sm_90"], "only CPU targets"),
    ],
)
def test_targets_that_cannot_share_a_file_are_explained(texts, message):
    with pytest.raises(TargetError, match=message):
        parse_targets(texts)


def test_portable_is_no_single_target():
    with pytest.raises(TargetError, match="only compile takes"):
        parse_target("portable")
