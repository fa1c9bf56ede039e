"""The first pages that a user reads are run as they stand, on a small model with few trials."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests import models

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def shortened(command):
    return re.sub(r"--time-budget \w+", "--trials 4", command)


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_a_page_leads_to_a_model_that_runs(page, tmp_path):
    onnx.save(models.dense(), tmp_path / "model.onnx")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    commands = re.findall(r"(?m)(?:^|&& )(tunecli .*)", "".join(blocks(page, "sh")))
    # The small model has no symbols to bind.
    script = "\n".join(shortened(command) for command in commands if "--dim" not in command)
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    (program,) = blocks(page, "python")
    shown = subprocess.check_output(
        [sys.executable, "-c", f"{program}print(len(outputs))"], cwd=tmp_path, text=True
    )
    assert int(shown) == len(models.dense().graph.output)


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"&& (pytest.*)", "".join(blocks("README.md", "sh")))
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
