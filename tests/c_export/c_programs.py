"""Builds and runs the example C program around an exported model."""

import re
import subprocess
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "run_model.c"


def build_example(folder, compiler="cc", link=("model.o",)):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-I."]
    command = [compiler, *flags, EXAMPLE, *link, "-lpthread", "-lm", "-o", "example"]
    subprocess.run(command, cwd=folder, check=True)


def run_example(folder, model, inputs, launcher=()):
    """The finished process, and the outputs if it succeeded."""
    files = []
    for position, tensor in enumerate(model.get_inputs()):
        array = inputs[tensor.name]
        array.tofile(folder / f"in{position}")
        opened = any(isinstance(axis, str) for axis in tensor.shape)
        files.append(f"in{position}" + opened * f":{'x'.join(map(str, array.shape))}")
    files += [f"out{position}" for position in range(len(model.get_outputs()))]
    command = [*launcher, "./example", "model.weights", *files]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    shapes = [re.findall(r"\d+", line.rpartition(" ")[2]) for line in process.stdout.splitlines()]
    outputs = [
        np.fromfile(folder / f"out{at}", tensor.dtype).reshape(list(map(int, shapes[at])))
        for at, tensor in enumerate(model.get_outputs())
        if process.returncode == 0
    ]
    return process, outputs
