"""Packing an activation as the right operand of a product, at run time."""

from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cpu.blocks import vector_steps
from tunecli.schedules.indexing import round_up
from tunecli.sizes import Size
from tunecli.targets.cpu.kernel import CpuKernel


def panel_rows(k: CpuKernel, depth: Size) -> Size:
    """The rows that `pack_panel` may write. It transposes in whole blocks."""
    return round_up(depth, k.target.lanes)


def pack_panel(
    k: CpuKernel,
    panel: Pointer,
    width: int,
    source: Pointer,
    shape: tuple[Index, Index],
    strides: tuple[Size, Size],
    scale: float = 1.0,
    prefetch: bool = False,
) -> None:
    """Copy a strided `shape` into rows of `width`.

    A row's last vector is filled with zeros or with its last column. `prefetch` asks for the
    next panel's source meanwhile.
    """
    lanes, (depth, columns), (depth_stride, column_stride) = k.target.lanes, shape, strides

    def scaled(value: Value) -> Value:
        return value if scale == 1 else value * scale

    if depth_stride != 1 or column_stride == 1:
        with k.loop(depth) as row:
            for first, mask in vector_steps(k, columns):
                at = source + (row * depth_stride + first * column_stride)
                if column_stride == 1:
                    value = k.load(at, lanes, mask)
                    if prefetch:
                        k.prefetch(at + width, level=2)
                else:
                    value = k.gather(at, k.vector(range(lanes), "int64") * column_stride, mask)
                k.store(panel + (row * width + first), scaled(value))
        return
    whole = isinstance(columns, int) and columns % lanes == 0
    with k.loop(0, columns, lanes) as column:
        sources = [
            source + (at if whole else k.minimum(at, columns - 1)) * column_stride
            for at in (column + lane for lane in range(lanes))
        ]
        for top, mask in vector_steps(k, depth):
            # Short columns end before the hardware has taken them for streams.
            for start in sources if prefetch else ():
                k.prefetch(start + (width * column_stride + top), level=2)
            block = k.transpose([k.load(one + top, lanes, mask) for one in sources])
            for line, value in enumerate(block):
                k.store(panel + ((top + line) * width + column), scaled(value))
