"""The first pages that a user reads are run as they stand, on a small model with few trials."""

import re
import shlex
from pathlib import Path

import onnx
import pytest

from tests import models
from tests.made_up_logs import tunecli
from tunecli.cli.main import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def shortened(command):
    command = re.sub(r"--time-budget \w+", "--trials 2", command)
    return command.replace("tunecli run", "tunecli run --duration 0.05s")


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_a_page_leads_to_a_model_that_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.dense(), "model.onnx")
    for command in re.findall(r"(?m)(?:^|&& )(tunecli .*)", "".join(blocks(page, "sh"))):
        name, *arguments = shlex.split(shortened(command), comments=True)[1:]
        if re.search(r"model\.|run\.jsonl", command) and not re.search("--dim|--samples", command):
            assert tunecli(name, *arguments).exit_code == 0, command
        else:
            # It needs a larger model, or symbols or samples that the small one lacks.
            main.get_command(None, name).make_context(name, arguments)
    (program,) = blocks(page, "python")
    exec(program, names := {})
    assert len(names["outputs"]) == len(models.dense().graph.output)


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"&& (pytest.*)", "".join(blocks("README.md", "sh")))
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
