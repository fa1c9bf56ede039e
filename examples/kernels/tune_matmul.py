"""Tune a blocked matrix product in C, and write its best definitions to a header.

python examples/kernels/tune_matmul.py
"""

from pathlib import Path

import numpy as np

import tunecli

SIDE = 768


def matmul_kernel(side=SIDE):
    a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    return tunecli.Kernel(
        Path(__file__).with_name("matmul.c"),
        name="matmul",
        parameters={
            "MC": [16, 24, 48, 96, 192, 384],
            "NC": [16, 32, 64, 128, 192, 384],
            "KC": [16, 32, 64, 128, 256, 384],
            "MR": [1, 2, 3, 4, 6, 8],
            "NR": [4, 8, 16, 24, 32, 64],
        },
        conditions=["MC % MR == 0", "NC % NR == 0"],
        arguments=[np.zeros_like(a), a, b, side, side, side],
        expected=[a.astype(np.float64) @ b, None, None, None, None, None],
        flags=["-fopenmp"],
    )


if __name__ == "__main__":
    summary = tunecli.tune(matmul_kernel(), output="matmul.jsonl", overwrite=True, time_budget=20)
    (task,) = summary.tasks
    print(f"{task.speedup:.1f} times the default's speed with {task.config}")
    tunecli.report("matmul.jsonl", emit=".", html="matmul.html")
