"""Tune the tiles of a Numba kernel.

python examples/kernels/tune_numba.py
"""

import numba
import numpy as np

import tunecli


@numba.njit(parallel=True)
def transpose(result, matrix, rows, columns):
    height, width = matrix.shape
    for band in numba.prange((height + rows - 1) // rows):
        for left in range(0, width, columns):
            for x in range(left, min(left + columns, width)):
                for y in range(band * rows, min((band + 1) * rows, height)):
                    result[x, y] = matrix[y, x]


if __name__ == "__main__":
    matrix = np.random.default_rng(0).random((2000, 2000), np.float32)
    sides = [1, 4, 8, 16, 32, 64, 128, 256]
    function = tunecli.Function(
        transpose,
        parameters={"rows": sides, "columns": sides},
        arguments=[np.zeros_like(matrix), matrix],
        expected=[matrix.T, None],
    )
    summary = tunecli.tune(function, output="transpose.jsonl", overwrite=True, trials=30)
    (task,) = summary.tasks
    print(f"{task.speedup:.1f} times the default's speed with {task.config}")
