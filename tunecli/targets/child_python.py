"""How to start a Python process that finds the same modules as this one."""

import os
import sys


def python_command(module: str, *arguments: str) -> list[str]:
    # Without -P, a numpy.py in the user's working folder would be imported in place of NumPy.
    return [sys.executable, "-P", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """This process's environment and module path, with NumPy's BLAS held to one thread."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "VECLIB_MAXIMUM_THREADS": "1",
    }
