"""Arrays that a caller supplies for a model's outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunecli.errors import InputError
from tunecli.ops.task import Array, Shape


def _host_bounds(array: Any) -> tuple[int, int] | None:
    """The first and the end address of an array in the host's memory."""
    filled = isinstance(array, np.ndarray) and array.size
    return np.lib.array_utils.byte_bounds(array) if filled else None


def require_apart(
    given: Mapping[str, Any],
    inputs: Mapping[str, Any],
    bounds: Callable[[Any], tuple[int, int] | None] = _host_bounds,
) -> None:
    """A kernel may write any of its output before it has read all of its inputs."""
    spans = sorted(
        (*span, role, name)
        for role, arrays in (("input", inputs), ("output", given))
        for name, array in arrays.items()
        if (span := bounds(array))
    )
    furthest = {"input": (0, ""), "output": (0, "")}
    for start, end, role, name in spans:
        for other, (reached, owner) in furthest.items():
            if start < reached and "output" in (role, other):
                raise InputError(
                    f"the arrays for {other} {owner!r} and {role} {name!r} overlap; "
                    "give each output an array of its own"
                )
        furthest[role] = max(furthest[role], (end, name))


def checked_output(name: str, array: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    if not isinstance(array, np.ndarray) or not array.flags.carray:
        raise InputError(
            f"the array for output {name!r} is no dense, writable NumPy array; use np.empty"
        )
    if array.shape != shape or array.dtype != dtype:
        raise InputError(
            f"the array for output {name!r} is {array.dtype} {list(array.shape)} but these inputs "
            f"give {dtype} {list(shape)}; make it with that type and shape"
        )
    return array


def filled_output(name: str, given: Mapping[str, Any], result: Any) -> Any:
    """The result, in the caller's array if there is one."""
    if name not in given or given[name] is result:
        return result
    result = np.asarray(result)
    np.copyto(checked_output(name, given[name], result.shape, result.dtype), result)
    return given[name]
