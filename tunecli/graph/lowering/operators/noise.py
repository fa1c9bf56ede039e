"""Random numbers. Each is a hash of a seed and its own position, so any thread can make any."""

import math
import struct
from collections.abc import Callable

from tunecli.graph.lowering.expression import Expr, apply, cast, constant, reduce, working_dtype
from tunecli.graph.lowering.indices import Index, Indices, as_value, flatten, new_axes, variables
from tunecli.graph.lowering.operators.joins import scalar
from tunecli.graph.lowering.operators.reductions import scanned
from tunecli.graph.lowering.operators.rows import Row
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, row_major
from tunecli.ops.generic import RUN

# The constants of SplitMix64.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_DIGITS = {"float16": 11, "float32": 24, "float64": 53}


def _mixed(state: Expr) -> Expr:
    for shift, factor in _ROUNDS:
        state = apply("xor", state, apply("shift_right", state, shift)) * factor
    return state


def _bits(call: Call, seed: float | None) -> Callable[[Indices], Expr]:
    """64 random bits for each output element. Without a seed, each run takes one from the clock."""
    if seed is None:
        # Two nodes may read the same tick.
        state = apply("clock", constant(0, "uint64")) + (len(call.builder.buffers) << 40)
    else:
        state = constant(int.from_bytes(struct.pack("<d", seed), "little"), "uint64")
        state = _mixed(state) + constant(RUN.size, "uint64")
    for counter in call.builder.counters:
        state = _mixed(state) + constant(counter.size, "uint64")
    start = Tensor((), "uint64", lambda _: _mixed(state), nodes=(call.node,))
    first, shape = scalar(call.builder.store(start)), call.output_shape
    return lambda at: _mixed(first + cast(as_value(flatten(at, shape)), "uint64") * _INCREMENT)


def _fraction(bits: Expr, digits: int, dtype: str) -> Expr:
    """The top bits as a number from 0 up to, but never, 1."""
    whole = cast(apply("shift_right", bits, 64 - digits), "int32" if digits < 32 else "int64")
    return cast(whole, dtype) * 2.0**-digits


@lowers("RandomUniform", "RandomUniformLike", attributes=("dtype", "shape"))
def uniform(
    call: Call, *, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    bits, dtype = _bits(call, seed), call.output_dtype
    call.require(dtype in _DIGITS)
    return call.result(lambda at: _fraction(bits(at), _DIGITS[dtype], dtype) * (high - low) + low)


@lowers("RandomNormal", "RandomNormalLike", attributes=("dtype", "shape"))
def normal(
    call: Call, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    """Box and Muller's transform of the two halves of the bits."""
    bits, dtype = _bits(call, seed), working_dtype(call.output_dtype)
    call.require(dtype in _DIGITS)

    def element(at: Indices) -> Expr:
        halves = bits(at), apply("shift_left", bits(at), 32)
        first, second = (_fraction(half, min(_DIGITS[dtype], 32), dtype) for half in halves)
        radius = apply("sqrt", apply("log", 1 - first) * -2)
        return radius * apply("sin", (second - 0.5) * math.tau) * scale + mean

    return call.result(element)


@lowers("Multinomial", attributes=("dtype", "sample_size"))
def multinomial(call: Call, *, seed: float | None = None) -> Tensor:
    logits, bits = call.stored(0), _bits(call, seed)
    classes = logits.shape[1]
    call.assume_elements(classes)

    def weight(at: Indices) -> Expr:
        return cast(apply("exp", logits(at) - Row(logits, at, [1]).reduce("peak")), "float64")

    weights = call.reusable(Tensor(logits.shape, "float64", weight))
    totals = scanned(call, weights, 1, "add", row_major(2))

    def element(at: Indices) -> Expr:
        drawn = _fraction(bits(at), _DIGITS["float64"], "float64")
        (other,) = new_axes([classes])
        passed = totals((at[0], other)) <= drawn * totals((at[0], Index(classes - 1)))
        return reduce("add", cast(passed, call.output_dtype), variables([other]))

    return call.result(element)
