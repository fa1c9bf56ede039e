"""The faulty example's configs, and watching processes come and go."""

import ast
import re
import time
from pathlib import Path

import psutil

from tunecli.ops.matmul import Matmul

PLUGIN = Path(__file__).parents[2] / "examples/plugins/faulty.py"
STATUSES = ast.literal_eval(re.search(r"^STATUSES = (\{.*?\})", PLUGIN.read_text(), re.S | re.M)[1])
TASK = Matmul(6, 64, 20)


def config(fault="none", columns=1):
    return {"template": "faulty_matmul", "version": 1, "fault": fault, "columns": columns}


def eventually(condition, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
