"""A matmul and a fused one, seen alike: products of one input, which a norm may make."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.fused_matmul import NORM, FusedMatmul, Linear
from tunecli.ops.generic import Generic
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import NarrowMatmul
from tunecli.ops.quantisation import TOPS
from tunecli.ops.task import Task
from tunecli.sizes import Size, substitute, symbols_in

FEW_ROWS = 4
"""A call with no more rows than this only waits for its weights, and takes a single launch."""


@dataclass(frozen=True)
class Parts:
    products: tuple[Linear, ...]
    prefixes: tuple[str, ...] = ("",)
    """Before the names of each product's operands."""
    norm: Generic | None = None

    @classmethod
    def of(cls, task: Linear | FusedMatmul) -> "Parts":
        if not isinstance(task, FusedMatmul):
            return cls((task,))
        return cls(task.products, tuple(f"{at}." for at in range(len(task.products))), task.norm)

    @property
    def first(self) -> Linear:
        return self.products[0]

    def names(self, number: int) -> Mapping[str, str]:
        """The task's name for each operand of a product, but for `x` and `y`."""
        own = self.products[number].inputs[1:]
        return {operand.name: self.prefixes[number] + operand.name for operand in own}

    @property
    def norm_names(self) -> Mapping[str, str]:
        return {source.name: NORM + source.name for source in self.norm.inputs} if self.norm else {}


def may_have_few_rows(rows: Size) -> bool:
    least = {symbol.name: max(symbol.least, 1) for symbol in symbols_in(rows)}
    return substitute(rows, least) <= FEW_ROWS


def streams(task: Task) -> bool:
    """Whether its weights are packed for streaming.

    Weights in blocks always are. Others are if a call can have few rows.
    """
    if isinstance(task, FusedMatmul):
        return all(map(streams, task.products))
    if isinstance(task, NarrowMatmul):
        formats = task.formats
        in_floats = TOPS.keys().isdisjoint((formats.y, formats.residual))
        if formats.precision not in ("float16", "bfloat16") or not in_floats:
            return False
    if isinstance(task, Matmul):
        return task.k > 0 and task.n > 0 and may_have_few_rows(task.m)
    return isinstance(task, BlockwiseMatmul)
