"""Arrays that a caller supplies for a model's outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tunecli.artifact.plan import Plan
from tunecli.errors import InputError
from tunecli.ops.task import Array, Shape
from tunecli.runtime.arrays import address_of
from tunecli.targets.cuda.dlpack import DeviceArray


def _host_bounds(array: Any) -> tuple[int, int] | None:
    """The first and the end address of an array in the host's memory."""
    if not isinstance(array, np.ndarray) or not array.size:
        return None
    if array.flags.carray:
        return (start := address_of(array)), start + array.nbytes
    return np.lib.array_utils.byte_bounds(array)


def overlaps(
    given: Mapping[str, Any],
    inputs: Mapping[str, Any],
    bounds: Callable[[Any], tuple[int, int] | None] = _host_bounds,
) -> Iterator[tuple[tuple[str, str], tuple[str, str]]]:
    """Pairs of arrays that share memory, of which at least one is an output, by role and name."""
    spans = sorted(
        (*span, role, name)
        for role, arrays in (("input", inputs), ("output", given))
        for name, array in arrays.items()
        if (span := bounds(array))
    )
    reaching: list[tuple[int, str, str]] = []
    for start, end, role, name in spans:
        reaching = [earlier for earlier in reaching if start < earlier[0]]
        for _, other, owner in reaching:
            if "output" in (role, other):
                yield (other, owner), (role, name)
        reaching.append((end, role, name))


def require_apart(
    given: Mapping[str, Any],
    inputs: Mapping[str, Any],
    bounds: Callable[[Any], tuple[int, int] | None] = _host_bounds,
) -> None:
    """A kernel may write any of its output before it has read all of its inputs."""
    for (other, owner), (role, name) in overlaps(given, inputs, bounds):
        raise InputError(
            f"the arrays for {other} {owner!r} and {role} {name!r} overlap; "
            "give each output an array of its own"
        )


def unshared_inputs(
    plan: Plan, given: Mapping[str, Any], inputs: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Without the pasts that are also given as their own presents, to be updated in place."""
    if plan.cache is None or plan.cache.branch:
        return inputs
    presents = {plan.outputs.get(name): array for name, array in given.items()}
    shared = {
        tensor.past
        for tensor in plan.cache.tensors
        if _is_same_array(inputs.get(tensor.past), presents.get(tensor.buffer))
    }
    return {name: array for name, array in inputs.items() if name not in shared}


def _is_same_array(first: Any, second: Any) -> bool:
    if isinstance(first, DeviceArray) and isinstance(second, DeviceArray):
        return (first.address, first.shape) == (second.address, second.shape)
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return False
    return first is second or (
        (first.shape, first.strides) == (second.shape, second.strides)
        and address_of(first) == address_of(second)
    )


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
