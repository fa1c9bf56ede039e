import json

import pytest

from tests.made_up_logs import config, failed, header, timed, tunecli, whole_run, write_log
from tunecli.records.types import Block, ModelTiming, Reused


@pytest.fixture
def gate(tmp_path):
    def run(now, *flags, before=None):
        baseline = write_log(tmp_path / "main.jsonl", before or whole_run())
        return tunecli(
            "report", write_log(tmp_path / "now.jsonl", now), "--baseline", baseline, *flags
        )

    return run


@pytest.mark.parametrize(
    ("scale", "jitter", "limit", "verdict", "code"),
    [
        (1.0, 0.0, "0", "same", 0),
        (0.5, 0.0, "5", "faster", 0),
        (1.04, 0.0, "5", "slower", 0),
        (1.06, 0.0, "5", "slower", 1),
        (1.06, 0.0, " 10 %", "slower", 0),
        (1.2, 0.2, "5", "same", 0),
        (2.0, 0.2, "5", "slower", 1),
    ],
)
def test_a_regression_must_pass_both_the_limit_and_the_noise(
    gate, scale, jitter, limit, verdict, code
):
    result = gate(whole_run(scale, jitter), "--max-regression", limit, "--json")
    comparison = json.loads(result.stdout)["baseline"]
    assert result.exit_code == code
    assert ("noisy" in result.stderr) == bool(result.stderr) == (scale == 1.2)
    assert comparison["tasks"][0]["verdict"] == verdict
    assert comparison["tasks"][0]["slowdown"] == pytest.approx(scale - 1)
    assert comparison["regressions"] == ["conv"] * code


def paced(tuned=1.0, default=None, machine=1.0, jitter=0.0, doubtful=0.0):
    """A run on a machine that is slower by a factor, and whose tasks alone are slower still."""
    blocks = tuple(
        Block(
            default_s=2e-3 * (default or tuned) * machine,
            tuned_s=1e-3 * tuned * machine * (1 + jitter * step),
            yardstick_s=1e-4 * machine,
            doubtful=doubtful,
        )
        for step in (-2, -1, 0, 1, 2)
    )
    *lines, _, end = whole_run(scale=2 * machine - 1)
    return [*lines, ModelTiming(default_times_s=(2.0,), tuned_times_s=(1.0,), blocks=blocks), end]


@pytest.mark.parametrize(
    ("now", "code", "said"),
    [
        (paced(), 0, "Passed"),
        (paced(machine=1.2), 0, "Passed"),
        (paced(8.0, machine=2.0), 1, "Failed: the whole model regressed"),
        (paced(1.25), 1, "Failed: the whole model regressed"),
        (paced(machine=2.0), 0, "Inconclusive"),
        (paced(1.25, jitter=0.1), 0, "noise hides"),
        (paced(2.0, doubtful=0.6), 0, "the machine was busy"),
        (paced(8.0, doubtful=0.6), 1, "Failed"),
        (paced(1.25, default=1.0), 0, "the search found less"),
    ],
)
def test_the_whole_model_is_judged_against_the_yardstick(gate, now, code, said):
    result = gate(now, "--max-regression", "15", before=paced())
    assert result.exit_code == code and said in " ".join(result.stdout.split())
    document = json.loads(gate(now, "--max-regression", "15", "--json", before=paced()).stdout)
    assert document["baseline"]["inconclusive"] == ("Inconclusive" in result.stdout)


def test_a_baseline_from_a_busy_machine_passes_nothing_quietly(gate):
    result = gate(paced(), "--max-regression", "15", before=paced(2.0, doubtful=0.8))
    assert result.exit_code == 0 and "baseline's machine was busy" in " ".join(
        result.stdout.split()
    )


def test_more_equal_layers_regress_even_where_the_model_was_not_timed(gate):
    before, now = (
        [header([("dense", layers, 1)], whole_model=True), timed(1, "dense", 1e-4)]
        for layers in (2, 16)
    )
    result = gate(now, "--max-regression", "15", before=before)
    assert result.exit_code == 1 and "the sum of tasks regressed" in result.stdout


def test_the_table_names_the_task_that_regressed(gate):
    result = gate(whole_run(1.5), "--max-regression", "5")
    assert "conv 1.00 ms 1.50 ms +50.0% 0.0% REGRESSED" in " ".join(result.stdout.split())
    assert "Failed: 1 task regressed" in result.stdout


def test_without_a_limit_nothing_fails(gate):
    result = gate(whole_run(3.0))
    assert result.exit_code == 0 and "+200.0%" in result.stdout


def test_a_task_that_no_longer_works_is_a_regression(gate):
    result = gate([header(), failed(1, "conv"), timed(2, "dense", 5e-4)], "--max-regression", "5")
    assert result.exit_code == 1


def test_another_machine_is_warned_of_and_other_software_is_not(gate):
    machine = header().environment
    assert not gate(whole_run(environment={**machine, "python": "CPython 3.13.0"})).stderr
    other = {**machine, "cpu": {"model": "Example 2", "features": []}}
    assert "cpu.model: Example 1 against Example 2" in gate(whole_run(environment=other)).stderr
    assert "different machine" in gate(whole_run(target="llvm -num-cores=8")).stderr


def test_a_check_that_measured_nothing_does_not_pass_quietly(gate):
    copied = gate([header(), Reused(task="conv", config=config(1), best_s=1e-3)])
    assert "--retune" in copied.stderr and "no time for 1 task" in copied.stderr
    other = gate([header([("pool", 1, 1)]), timed(1, "pool", 1.0)], "--max-regression", "5")
    assert other.exit_code == 2 and "no timed task in common" in other.stderr


@pytest.mark.parametrize("limit", ["-1", "nan", "five"])
def test_a_bad_limit_is_refused(gate, limit):
    result = gate(whole_run(), "--max-regression", limit)
    assert result.exit_code == 2 and "not a percentage" in result.stderr
