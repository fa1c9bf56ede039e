"""Seeded random graphs, in which any value may have several readers and also be an output."""

import math

import numpy as np

from tests.graph.lowering.running import model

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 20, 33)
LARGEST = 60_000


def listed(numbers):
    return ", ".join(str(number) for number in numbers)


class RandomGraph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.lines, self.shapes = [], [], {}

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs.append(f"float[{listed(shape)}] {name}" if shape else f"float {name}")
        return name

    def constant(self, values, kind="int64"):
        values, name = np.asarray(values), f"c{len(self.inputs)}"
        shape = f"[{listed(values.shape)}]" if values.ndim else ""
        self.inputs.append(f"{kind}{shape} {name} = {{{listed(values.flat)}}}")
        return name

    def weight(self, shape):
        return self.constant(self.rng.normal(size=shape).round(2) / 4, "float")

    def add(self, call, shape):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {call}")
        if math.prod(shape) <= LARGEST:
            self.shapes[name] = tuple(int(size) for size in shape)
        return name

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def unary(self, x, shape):
        function = self.choose(("Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Erf", "Gelu", "Softplus"))
        self.add(f"{function}({x})", shape)

    def binary(self, x, shape):
        def fits(other):
            pairs = zip(other[::-1], shape[::-1], strict=False)
            return len(other) <= len(shape) and all(a in (1, b) for a, b in pairs)

        others = [name for name, other in self.shapes.items() if fits(other)]
        if self.rng.random() < 0.3:
            others = [self.input([self.choose((1, size)) for size in shape[self.axis(shape) :]])]
        operands = listed(self.rng.permutation([x, self.choose(others)]))
        self.add(f"{self.choose(('Add', 'Sub', 'Mul', 'Max'))}({operands})", shape)

    def transpose(self, x, shape):
        order = self.rng.permutation(len(shape))
        self.add(f"Transpose<perm=[{listed(order)}]>({x})", [shape[axis] for axis in order])

    def reshape(self, x, shape):
        left, sizes = math.prod(shape), []
        for _ in range(self.rng.integers(4)):
            sizes.append(self.choose([n for n in range(1, min(left, 64) + 1) if left % n == 0]))
            left //= sizes[-1]
        sizes = self.rng.permutation([*sizes, left])
        self.add(f"Reshape({x}, {self.constant(sizes)})", sizes)

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.choose((1, 1, 2, 3, -1, -2))
        start = int(self.rng.integers(shape[axis]))
        size = len(range(start, shape[axis] if step > 0 else -1, step))
        bounds = listed(self.constant([n]) for n in (start, 10**6 * step, axis, step))
        self.add(f"Slice({x}, {bounds})", resized(shape, axis, size))

    def concat(self, x, shape):
        axis = self.axis(shape)
        fitting = [
            n
            for n, s in self.shapes.items()
            if resized(s, axis, 0) == resized(shape, axis, 0) and len(s) == len(shape)
        ]
        parts = [x, *(self.choose(fitting) for _ in range(self.rng.integers(1, 3)))]
        size = sum(self.shapes[part][axis] for part in parts)
        self.add(f"Concat<axis={axis}>({listed(parts)})", resized(shape, axis, size))

    def pad(self, x, shape):
        mode = self.choose(("constant", "constant", "edge", "reflect", "wrap"))
        pads = [int(self.rng.integers(min(size, 3))) for size in shape * 2]
        padded = [size + pads[at] + pads[at + len(shape)] for at, size in enumerate(shape)]
        self.add(f'Pad<mode="{mode}">({x}, {self.constant(pads)})', padded)

    def tile(self, x, shape):
        repeats = [self.choose((1, 1, 2, 3)) for _ in shape]
        self.add(f"Tile({x}, {self.constant(repeats)})", np.multiply(shape, repeats))

    def gather(self, x, shape):
        axis, count = self.axis(shape), self.choose(SIZES)
        indices = self.constant(self.rng.integers(-shape[axis], shape[axis], count))
        self.add(f"Gather<axis={axis}>({x}, {indices})", resized(shape, axis, count))

    def reduce(self, x, shape):
        axes = sorted({self.axis(shape), self.axis(shape)})
        function = self.choose(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"))
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        self.add(f"{function}({x}, {self.constant(axes)})", kept)

    def softmax(self, x, shape):
        self.add(f"{self.choose(('Softmax', 'LogSoftmax'))}<axis={self.axis(shape)}>({x})", shape)

    def norm(self, x, shape):
        axis = self.axis(shape)
        scale = self.input(shape[axis:])
        self.add(f"LayerNormalization<axis={axis}, epsilon=0.1>({x}, {scale})", shape)

    def scan(self, x, shape):
        flags = f"exclusive={self.rng.integers(2)}, reverse={self.rng.integers(2)}"
        self.add(f"CumSum<{flags}>({x}, {self.constant(self.axis(shape))})", shape)

    def matmul(self, x, shape):
        if shape[-1] <= 64:
            size = (shape[-1], self.choose(SIZES))
            other = self.choose((self.weight, self.input))(size)
            self.add(f"MatMul({x}, {other})", (*shape[:-1], size[1]))

    def window(self, x, shape):
        if len(shape) not in (3, 4) or shape[1] > 20:
            return
        stride, rank = self.choose((1, 2)), len(shape) - 2
        window = f"kernel_shape={[3] * rank}, strides={[stride] * rank}, pads={[1] * 2 * rank}"
        sizes = [(size - 1) // stride + 1 for size in shape[2:]]
        if self.rng.random() < 0.5:
            pool = self.choose(("MaxPool", "AveragePool"))
            self.add(f"{pool}<{window}>({x})", (*shape[:2], *sizes))
        else:
            weight = self.weight((channels := self.choose(SIZES), shape[1], *[3] * rank))
            self.add(f"Conv<{window}>({x}, {weight})", (shape[0], channels, *sizes))

    def resize(self, x, shape):
        if len(shape) == 4:
            sizes = [*shape[:2], *(self.choose((2 * size, size + 3)) for size in shape[2:])]
            mode = self.choose(("nearest", "linear"))
            self.add(f'Resize<mode="{mode}">({x}, "", "", {self.constant(sizes)})', sizes)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def random_model(seed):
    graph = RandomGraph(seed)
    shape = [graph.choose(SIZES) for _ in range(graph.choose((1, 2, 3, 4, 4)))]
    while math.prod(shape) > LARGEST // 4:
        shape[np.argmax(shape)] //= 2
    graph.shapes[graph.input(shape)] = tuple(shape)
    common = [graph.unary, graph.binary, graph.binary, graph.transpose, graph.reshape, graph.window]
    rare = [graph.slice, graph.concat, graph.pad, graph.tile, graph.gather, graph.reduce]
    rare += [graph.softmax, graph.norm, graph.scan, graph.matmul, graph.resize]
    while len(graph.shapes) < 10:
        x = graph.choose(list(graph.shapes)[-graph.choose((1, 1, 4)) :])
        graph.choose(2 * common + rare)(x, graph.shapes[x])
    *values, last = list(graph.shapes)[1:]
    outputs = [name for name in values if graph.rng.random() < 0.2]
    return model(listed(graph.inputs), "\n".join(graph.lines), listed([*outputs, last]))
