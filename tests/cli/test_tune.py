import io
import json
import shlex

import pytest
from rich.console import Console

from tests.made_up_logs import tunecli, whole_run
from tests.simulation import SimulatedMachine, layers_model, lines_of, toy_plugin
from tunecli.cli.live import ProgressView
from tunecli.cli.tune import command
from tunecli.schedules.plugins import load_plugins
from tunecli.search.searcher import STRATEGIES


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SimulatedMachine(monkeypatch)
    model = layers_model(tmp_path / "my layers.onnx")
    yield (model.name, "--plugin", toy_plugin(tmp_path), "--tuner", "GA", "-o", "run.jsonl")
    load_plugins([])


def test_every_strategy_can_be_chosen():
    (option,) = (one for one in command.params if one.name == "tuner")
    assert list(option.type.choices) == list(STRATEGIES)


def test_json_is_alone_on_standard_output_and_progress_is_plain_lines(simulated):
    result = tunecli("tune", *simulated, "--trials", 60, "--json")
    assert json.loads(result.stdout)["trials"]["ok"] == 60
    assert " of 60 trials, " in result.stderr
    assert "\x1b" not in result.stderr
    more = tunecli("resume", "run.jsonl", "--trials", 40, "--json")
    assert json.loads(more.stdout)["trials"]["ok"] == 100
    assert " of 100 trials" in more.stderr
    assert json.loads(more.stdout) == json.loads(tunecli("report", "run.jsonl", "--json").stdout)


def test_the_run_closes_with_the_command_that_compiles_it(simulated):
    last = tunecli("tune", *simulated, "--trials", 6, "--threads", 1).stdout.splitlines()[-1]
    words = shlex.split(last.removeprefix("Next: "))
    assert words[:5] == ["tunecli", "compile", "my layers.onnx", "--records", "run.jsonl"]
    assert words[words.index("--target") + 1] == lines_of("run.jsonl", "run")[0]["target"]
    assert "--plugin" in words


def test_tasks_are_listed_without_a_log(simulated, tmp_path):
    listed = json.loads(tunecli("tune", *simulated, "--tasks", "list", "--json").stdout)
    assert listed["tasks"][1] == {
        "index": 1,
        "name": "matmul_16x256x256",
        "weight": 2,
        "flops": 2 * 16 * 256 * 256,
    }
    assert "2,097,152" in tunecli("tune", *simulated, "--tasks", "list").stdout
    assert not (tmp_path / "run.jsonl").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("resume", "missing.jsonl"),
        ("resume", "."),
        ("resume", "-"),
        ("tune", "missing.onnx"),
        ("tune", "matmul:m=1,k=1,n=1", "--dim", "a=1"),
        ("tune", "matmul:m=1,k=1,n=1", "--records", "missing.jsonl"),
        ("tune", "matmul:m=1,k=1,n=1", "--library", "my layers.onnx"),
        ("tune", "matmul:m=1,k=1,n=1", "-o", "."),
    ],
)
def test_bad_input_gets_exit_2_and_leaves_no_file(simulated, tmp_path, arguments):
    before = set(tmp_path.iterdir())
    assert tunecli(*arguments).exit_code == 2
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("width", [30, 100])
def test_a_terminal_gets_a_live_table(monkeypatch, width):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=True, width=width, height=24)
    monkeypatch.setattr("tunecli.cli.live.stderr_console", lambda: console)
    monkeypatch.setattr("tunecli.cli.live._REDRAW_S", 0)
    with ProgressView(verbose=False) as view:
        for record in whole_run():
            view(record)
    screen = console.file.getvalue()
    assert all(part in screen for part in ("conv", "2.00x", "left"))
