"""The first pages that a user reads are run as they stand, on a small model with few trials."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import models
from tests.made_up_logs import tunecli
from tunecli.cli.main import main

ROOT = Path(__file__).parents[2]


def blocks(page):
    """Each with its language, in order."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())


def shortened(command):
    command = re.sub(r"--time-budget \w+", "--trials 2", command)
    command = re.sub(r"(tunecli tune .*)--max-error", r"\1--precision int8 --max-error", command)
    return command.replace("tunecli run", "tunecli run --duration 0.05s")


def run_commands(block):
    for command in re.findall(r"(?m)(?:^|&& )(tunecli .*)", block):
        name, *arguments = shlex.split(shortened(command), comments=True)[1:]
        is_of_a_program = re.search(r"\bcalls\b|app\.py", command)
        if (
            re.search(r"model\.|run\.jsonl", command)
            and not is_of_a_program
            and "--dim" not in command
        ):
            result = tunecli(name, *arguments)
            assert result.exit_code == 0, f"{command}\n{result.output}"
        else:
            # It needs a program, a larger model, or symbols that the small one lacks.
            main.get_command(None, name).make_context(name, arguments)


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_a_page_leads_to_a_model_that_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.dense(), "model.onnx")
    feeds = [{"x": x} for x in np.random.default_rng(0).standard_normal((12, 5, 12), np.float32)]
    Path("inputs").mkdir()
    for index, feed in enumerate(feeds):
        np.savez(f"inputs/{index}.npz", **feed)
    names = {"np": np, "feed": feeds[0], "feeds": feeds}
    for language, block in blocks(page):
        if language == "sh":
            run_commands(block)
        elif language == "python":
            exec(block, names)
    assert len(names["outputs"]) == len(models.dense().graph.output)


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"&& (pytest.*)", (ROOT / "README.md").read_text())
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
