"""A small but complete template: a register-tiled matmul on packed weights.

tunecli tune matmul:m=64,k=256,n=256 --plugin examples/plugins/row_matmul.py --trials 40
"""

from dataclasses import dataclass

import numpy as np

from tunecli.plugin import Features, Matmul, Template, Type, apply_epilogue, register


@dataclass(frozen=True)
class Panels:
    """Cuts `[k, n]` weights into zero-padded `[k, width]` panels.

    As a frozen dataclass it compares by value, so configs of one width share their packed weights.
    """

    width: int

    def __call__(self, weight):
        padded = np.pad(weight, [(0, 0), (0, -weight.shape[1] % self.width)])
        return np.ascontiguousarray(padded.reshape(len(weight), -1, self.width).swapaxes(0, 1))


@register
class RowMatmul(Template):
    name = "row_matmul"

    def supports(self, task, target):
        return isinstance(task, Matmul) and task.dtype == "float32"

    def knobs(self, task, target):
        return {"rows": [1, 2, 3, 4, 6, 8], "vectors": [1, 2, 3, 4]}

    def rejects(self, task, config, target):
        if registers_needed(config) > target.registers:
            return "the tile does not fit in the registers"
        return "the tile has more rows than the matrix" if config["rows"] > task.m else None

    def features(self, task, config, target):
        rows, vectors = config["rows"], config["vectors"]
        return Features(
            register_use=registers_needed(config) / target.registers,
            loads_per_fma=(rows + vectors) / (rows * vectors),
        )

    def packers(self, task, config, target):
        return {"weight": Panels(config["vectors"] * target.lanes)}

    def emit(self, k, task, config, target):
        rows, width = config["rows"], config["vectors"] * target.lanes
        row_tiles, panels = -(-task.m // rows), -(-task.n // width)
        vector = Type("float32", target.lanes)
        offsets = range(0, width, target.lanes)
        with k.parallel(panels * row_tiles) as item:
            panel = item // row_tiles
            # The last tile moves up to end with the matrix, and stores only its own rows.
            first_own = item % row_tiles * rows
            top = k.minimum(first_own, task.m - rows)
            x = k.operands["x"] + top * task.k
            weight = k.operands["weight"] + panel * (task.k * width)
            sums = [[k.variable(0, vector) for _ in offsets] for _ in range(rows)]
            with k.loop(task.k) as step:
                weights = [k.load(weight + (step * width + at), target.lanes) for at in offsets]
                for row, row_sums in enumerate(sums):
                    value = k.load(x + (step + row * task.k))
                    for total, one in zip(row_sums, weights, strict=True):
                        total.set(k.fma(value, one, total.get()))
            for row, row_sums in enumerate(sums):
                with k.when(top + row >= first_own):
                    for total, at in zip(row_sums, offsets, strict=True):
                        store(k, task, total.get(), top + row, panel * width + at)


def registers_needed(config):
    return (config["rows"] + 1) * config["vectors"] + 1


def store(k, task, total, row, column):
    """The fused bias, residual and activation, on the lanes that lie within the row."""
    lanes, place = total.type.lanes, row * task.n + column
    mask = k.lane_mask(task.n - column, lanes)
    if task.epilogue.bias:
        total += k.load(k.operands["bias"] + column, lanes, mask)
    residual = None
    if task.epilogue.residual != "none":
        residual = k.load(k.operands["residual"] + place, lanes, mask)
    k.store(k.operands["y"] + place, apply_epilogue(k, task.epilogue, total, residual), mask)
