"""Loading code never ends, hangs or swells the process. Each case runs in one of its own."""

import subprocess
import sys

import pytest

from tests import models

START = """
import mmap, os, signal, sys, threading
import numpy as np, psutil
import tunecli

def load_and_run():
    with tunecli.load(sys.argv[1]) as model:
        return model.run(None, {"x": np.ones((5, 12), np.float32)})[0].tolist()
"""
LARGE_HEAP = """
expected = load_and_run()
heap, pages = np.empty(3 << 30, np.uint8), []
while not pages or np.frombuffer(pages[-1], np.uint8).ctypes.data > heap.ctypes.data:
    pages.append(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE))
    if len(pages) > 100_000:  # This system does not map from the top down.
        break
# With these the only free pages above the heap, a kernel's code and constants can land either side.
for page in pages[:20:2]:
    page.close()
    assert load_and_run() == expected
"""
FORK_DURING_LOADS = """
def keep_loading():
    while True:
        load_and_run()

threading.Thread(target=keep_loading, daemon=True).start()
for _ in range(12):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        load_and_run()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
MANY_LOADS = """
def resident_after(loads):
    for _ in range(loads):
        load_and_run()
    return psutil.Process().memory_info().rss

settled = resident_after(60)
assert resident_after(120) - settled < 1 << 20
"""


def with_constants():
    """Its kernel has constants of its own, for the tanh."""
    types = {"x": (models.FLOAT, [5, 12])}, {"y": (models.FLOAT, [5, 12])}
    return models.make_model([models.node("Tanh", ["x"], ["y"])], *types)


@pytest.mark.parametrize(
    "script",
    [LARGE_HEAP, FORK_DURING_LOADS, MANY_LOADS],
    ids=["large heap", "fork", "no leak"],
)
def test_the_process_survives(script, tmp_path):
    models.compiled(with_constants).save(tmp_path / "model.tcm")
    command = [sys.executable, "-W", "ignore", "-c", START + script, tmp_path / "model.tcm"]
    subprocess.run(command, check=True, timeout=300)
