"""Builds and runs the example C program around an exported model."""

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
        files.append(f"in{position}")
        inputs[tensor.name].tofile(folder / files[-1])
    files += [f"out{position}" for position in range(len(model.get_outputs()))]
    command = [*launcher, "./example", "model.weights", *files]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    outputs = [
        np.fromfile(folder / f"out{position}", tensor.dtype).reshape(tensor.shape)
        for position, tensor in enumerate(model.get_outputs())
        if process.returncode == 0
    ]
    return process, outputs
