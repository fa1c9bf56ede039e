"""Which rows of a decoder's cache a kernel has to write, for any back end."""

import operator
from collections.abc import Mapping
from functools import reduce

from tunecli.ir.builder import Builder
from tunecli.ir.values import Pointer, Value
from tunecli.ops.cache import Append


def rows_to_write(k: Builder, task: Append, operands: Mapping[str, Pointer]) -> tuple[Value, Value]:
    """The first and the end. There are none after a fault."""
    addresses = {name: k.address(operand) for name, operand in operands.items()}
    in_place = reduce(
        operator.and_, (addresses[f"past{at}"].eq(addresses[f"present{at}"]) for at in task.cached)
    )
    is_kept = in_place & k.compare(">", task.spare, 0)
    is_written = is_kept if task.packing else in_place
    if task.used is None:
        return k.select(is_written, task.past, 0), k.unify(task.keys)[0]
    earliest, latest = k.variable(task.past), k.variable(0)
    with k.loop(task.batch) as image:
        start = k.load(operands["starts"] + image)
        earliest.set(k.minimum(earliest.get(), start))
        latest.set(k.maximum(latest.get(), start))
    fits = earliest.get() >= k.select(is_kept, task.past, 0)
    fits &= latest.get() <= k.minimum(task.past, task.used - task.new)
    k.store(operands["fault"], 1, mask=~fits)
    stop = k.select(in_place, task.used, task.keys)
    return k.select(fits, k.select(is_written, earliest.get(), 0), stop), stop
