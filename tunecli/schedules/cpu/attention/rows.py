"""Where attention's keys and values lie, and how they become float32."""

from tunecli.ir.values import Index, Pointer
from tunecli.ops.attention import Attention
from tunecli.schedules.cpu.blocks import vector_steps
from tunecli.schedules.cpu.floats import load_floats
from tunecli.schedules.indexing import dot
from tunecli.sizes import Size
from tunecli.targets.cpu.kernel import CpuKernel


class KeyRows:
    """The operands `k` and `v`. A position is an (image, key head, key)."""

    def __init__(self, k: CpuKernel, task: Attention) -> None:
        self.k, self.task = k, task
        self.depths = {"k": task.key_depth, "v": task.value_depth}
        self._strides = {"k": task.k_strides, "v": task.v_strides}

    def at(self, name: str, *position: Index) -> Pointer:
        return self.k.operands[name] + dot(position, self._strides[name])

    def pitch(self, name: str) -> Size:
        return self._strides[name][2]

    def scales(self, name: str, *position: Index) -> Pointer | None:
        """The factors of the rows from this one on, side by side. None where rows are floats."""
        if not self.task.is_scaled:
            return None
        return self.k.operands[f"{name}_scales"] + dot(position, self.task.scale_strides(name))

    def copy(self, destination: Pointer, name: str, *position: Index) -> None:
        """One row, as float32."""
        k, source, scales = self.k, self.at(name, *position), self.scales(name, *position)
        for column, mask in vector_steps(k, self.depths[name]):
            floats = load_floats(k, source + column, mask)
            k.store(destination + column, floats * k.load(scales) if scales else floats, mask)
