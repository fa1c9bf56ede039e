"""Seeded random graphs, in which any value may have several readers and also be an output."""

import math
import operator

import numpy as np

from tests.graph.lowering.running import model
from tunecli.sizes import Symbol, Symbolic, substitute, typical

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

    def input(self, shape, kind="float"):
        name = f"x{len(self.inputs)}"
        self.inputs.append(f"{kind}[{listed(shape)}] {name}" if shape else f"{kind} {name}")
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
        shape = tuple(size if isinstance(size, Symbolic) else int(size) for size in shape)
        if typical(math.prod(shape)) <= LARGEST:
            self.shapes[name] = shape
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
        self.add(f"Tile({x}, {self.constant(repeats)})", map(operator.mul, shape, repeats))

    def gather(self, x, shape):
        axis, count = self.axis(shape), self.choose(SIZES)
        indices = self.constant(self.rng.integers(-shape[axis], shape[axis], count))
        self.add(f"Gather<axis={axis}>({x}, {indices})", resized(shape, axis, count))

    def look_up(self, x, shape):
        """At indices that come with the inputs, which are from -3 to 2."""
        axis, count = self.axis(shape), self.choose(SIZES)
        if shape[axis] >= 3:
            indices = self.input([count], "int64")
            self.add(f"Gather<axis={axis}>({x}, {indices})", resized(shape, axis, count))

    def mask(self, x, shape):
        condition = self.input([self.choose((1, size)) for size in shape], "bool")
        self.add(f"Where({condition}, {x}, {self.input(())})", shape)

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

    def operators(self):
        common = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.window]
        rare = [self.slice, self.concat, self.pad, self.tile, self.gather, self.look_up, self.mask]
        rare += [self.reduce, self.softmax, self.norm, self.scan, self.matmul, self.resize]
        return 2 * common + rare

    def first_shape(self):
        shape = [self.choose(SIZES) for _ in range(self.choose((1, 2, 3, 4, 4)))]
        while math.prod(shape) > LARGEST // 4:
            shape[np.argmax(shape)] //= 2
        return tuple(shape)

    def model(self):
        shape = self.first_shape()
        self.shapes[self.input(shape)] = shape
        while len(self.shapes) < 10:
            x = self.choose(list(self.shapes)[-self.choose((1, 1, 4)) :])
            self.choose(self.operators())(x, self.shapes[x])
        *values, last = list(self.shapes)[1:]
        outputs = [name for name in values if self.rng.random() < 0.2]
        return model(listed(self.inputs), "\n".join(self.lines), listed([*outputs, last]))


class ExactGraph(RandomGraph):
    """Given whole numbers, every value is one, and any change in rounding shows in a step."""

    def weight(self, shape):
        return self.constant(self.rng.integers(-1, 2, shape), "float")

    def unary(self, x, shape):
        self.add(f"{self.choose(('Relu', 'Neg', 'Abs', 'Sign'))}({x})", shape)

    def window(self, x, shape):
        if len(shape) == 4 and shape[1] <= 20:
            weight = self.weight((channels := self.choose(SIZES), shape[1], 3, 3))
            y = self.add(f"Conv<pads={[1] * 4}>({x}, {weight})", resized(shape, 1, channels))
            self.step(y, resized(shape, 1, channels))

    def step(self, x, shape):
        self.lines.append(f"q{x}_{len(self.lines)} = Div({x}, {self.divisor()})")
        quotient = self.lines[-1].partition(" ")[0]
        self.add(f"{self.choose(('Floor', 'Ceil', 'Round'))}({quotient})", shape)

    def divisor(self):
        return self.constant(self.choose((3, 6, 7, 41, 49)), "float")

    def operators(self):
        views = [self.transpose, self.reshape, self.slice, self.concat, self.pad]
        return [*views, self.unary, self.binary, self.matmul, self.window, self.window, self.step]


class OpenGraph(RandomGraph):
    """Some axes are the open sizes `a` and `b`."""

    OPEN = (Symbol("a", typical=20).size, Symbol("b", typical=20).size)

    def first_shape(self):
        shape = [self.choose(SIZES[:9]) for _ in range(self.choose((1, 2, 3, 4, 4)))]
        for size in self.OPEN:
            shape[self.axis(shape)] = size
        return tuple(shape)

    def input(self, shape, kind="float"):
        return super().input(
            [n if n in self.OPEN or isinstance(n, int) else 1 for n in shape], kind
        )

    def reshape(self, x, shape):
        """Merges neighbouring axes, or takes the shape that a transpose would give."""
        name, order = f"s{len(self.lines)}", self.rng.permutation(len(shape))
        self.lines.append(f"{name} = Shape({x})")
        if self.rng.random() < 0.4:
            self.lines.append(f"{name}n = Gather({name}, {self.constant(order)})")
            self.add(f"Reshape<allowzero=1>({x}, {name}n)", [shape[axis] for axis in order])
        else:
            axis = self.axis(shape)
            self.add(f"Flatten<axis={axis}>({x})", map(math.prod, (shape[:axis], shape[axis:])))

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.choose((1, 2, 3, -1, -2))
        bounds = listed(self.constant([n]) for n in (-(step < 0), 2**60 * step, axis, step))
        self.add(f"Slice({x}, {bounds})", resized(shape, axis, -(-shape[axis] // abs(step))))

    def pad(self, x, shape):
        mode = self.choose(("constant", "constant", "edge", "reflect", "wrap"))
        pads = [int(self.rng.integers(2)) * (size != 1) for size in shape * 2]
        padded = [size + pads[at] + pads[at + len(shape)] for at, size in enumerate(shape)]
        self.add(f'Pad<mode="{mode}">({x}, {self.constant(pads)})', padded)

    def gather(self, x, shape):
        axis, count = self.axis(shape), self.choose((1, 1, 5))
        indices = self.constant(self.rng.integers(-1, 1, count))
        self.add(f"Gather<axis={axis}>({x}, {indices})", resized(shape, axis, count))

    look_up = gather

    def matmul(self, x, shape):
        if isinstance(shape[-1], int):
            super().matmul(x, shape)
        elif len(shape) > 1:
            name, order = f"t{len(self.lines)}", [*range(len(shape) - 2), len(shape) - 1]
            self.lines.append(f"{name} = Transpose<perm={[*order, len(shape) - 2]}>({x})")
            self.add(f"MatMul({x}, {name})", resized(shape, len(shape) - 1, shape[-2]))

    def window(self, x, shape):
        if len(shape) > 1 and isinstance(shape[1], int):
            super().window(x, shape)

    def resize(self, x, shape):
        if len(shape) == 4:
            mode, scale = self.choose(("nearest", "linear")), self.choose((2, 1.5))
            scales = self.constant([1, 1, scale, scale], "float")
            sizes = [*shape[:2], *(size * int(2 * scale) // 2 for size in shape[2:])]
            self.add(f'Resize<mode="{mode}">({x}, "", {scales})', sizes)


class BroadcastGraph(OpenGraph):
    """Further inputs have open axes of their own, each of which a call makes 1 or as long."""

    def __init__(self, seed):
        super().__init__(seed)
        self.partners = {}
        """The size that each of those axes is broadcast with."""

    def broadcast_input(self, shape, kind="float"):
        axes = []
        for size in shape[self.axis(shape) :]:
            axes.append(self.choose((1, f"p{len(self.partners)}", f"p{len(self.partners)}")))
            if axes[-1] != 1:
                self.partners[axes[-1]] = size
        return RandomGraph.input(self, axes, kind)

    def binary(self, x, shape):
        other = self.broadcast_input(shape)
        if self.rng.random() < 0.3:
            self.lines.append(f"{other}n = Tanh({other})")
            other += "n"
        operands = listed(self.rng.permutation([x, other]))
        self.add(f"{self.choose(('Add', 'Sub', 'Mul', 'Max'))}({operands})", shape)

    def mask(self, x, shape):
        condition, other = self.broadcast_input(shape, "bool"), self.broadcast_input(shape)
        self.add(f"Where({condition}, {x}, {other})", shape)

    def expand(self, x, shape):
        name = f"s{len(self.lines)}"
        pair = self.rng.permutation([x, self.broadcast_input(shape)])
        self.lines.append(f"{name} = Shape({pair[0]})")
        self.add(f"Expand({pair[1]}, {name})", shape)

    def operators(self):
        return [*super().operators(), *[self.binary, self.mask, self.expand] * 2]

    def sizes(self, a, b, rng):
        """Where the first input is 1 along an axis, the others may have any length there."""
        given = {"a": a, "b": b}
        lengths = {name: substitute(size, given) for name, size in self.partners.items()}
        wide = int(rng.choice((0, 1, 3, 7)))
        return given | {
            name: int(rng.choice((1, wide if length == 1 else length)))
            for name, length in lengths.items()
        }


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])
