"""The emulator's `ldmatrix` and `mma.sync`, as functions like those of `emulator_memory`.

Each is in two halves. Every lane first puts its share in the exchange, and once they all have, it
takes its part of the result from there.
"""

from tunecli.ir.gpu.emulator_memory import WHOLE_WARP, shared_access_by
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.gpu.mma import LANES_PER_LINE, LINE_BYTES, LINES
from tunecli.ir.gpu.state import Field, State
from tunecli.ir.types import Type
from tunecli.ir.values import Value

_DEEPEST = 32
_VECTOR = 8


def put_line(state: State, number: Value, address: Value, site: Value) -> None:
    """This lane's line of the numbered four matrices."""
    k, size = state.k, state.k.constant(LINE_BYTES)
    allowed = shared_access_by(
        state, k.constant(WHOLE_WARP), address, size, size, k.constant(0), site
    )
    place = (number * WARP + state[Field.THREAD] % WARP) * LANES_PER_LINE
    k.store(state.exchange(0, "int32") + place, k.load(k.pointer(allowed, "int32"), LANES_PER_LINE))


def take_words(state: State, words: Value, count: Value, transposed: Value) -> None:
    """This lane's word of each of `count` matrices of 16-bit elements."""
    k, (line, word) = state.k, _place(state)
    first = k.select(transposed.ne(0), 2 * word * LINES + line, line * LINES + 2 * word)
    elements, step = state.exchange(1, "int16") + first, k.select(transposed.ne(0), LINES, 1)
    with k.loop(count) as matrix:
        for half in range(2):
            element = k.load(elements + (matrix * (LINES * LINES) + step * half))
            k.store(k.pointer(words, "int16") + (2 * matrix + half), element)


def put_operand(
    state: State, elements: Value, first: Value, down: Value, deep: Value, per_word: Value
) -> None:
    """This lane's elements of an operand, as float32, to the lines of the matrices from `first`."""
    k, (line, word) = state.k, _place(state)
    lines = state.exchange(0, "float32")
    with k.loop(deep) as along, k.loop(down) as matrix, k.loop(per_word) as at:
        value = k.load(k.pointer(elements, "float32") + ((along * down + matrix) * per_word + at))
        depth = (along * LANES_PER_LINE + word) * per_word + at
        k.store(lines + (((first + matrix) * LINES + line) * _DEEPEST + depth), value)


def take_products(
    state: State, products: Value, a_count: Value, down: Value, b_count: Value, depth: Value
) -> None:
    """This lane's elements of each `a` times each `b`. The lines of every `a` come first."""
    k, (row, pair) = state.k, _place(state)
    lines, result = state.exchange(1, "float32"), k.pointer(products, "float32")
    with k.loop(a_count) as a, k.loop(b_count) as b, k.loop(down) as matrix:
        left = lines + ((a * down + matrix) * LINES + row) * _DEEPEST
        for column in range(2):
            right = lines + ((a_count * down + b) * LINES + 2 * pair + column) * _DEEPEST
            total = k.variable(0.0, Type("float32", _VECTOR))
            with k.loop(0, depth, _VECTOR) as at:
                total.set(
                    k.fma(k.load(left + at, _VECTOR), k.load(right + at, _VECTOR), total.get())
                )
            place = ((a * b_count + b) * down + matrix) * 2 + column
            k.store(result + place, k.fold_lanes(total.get(), Value.__add__))


FUNCTIONS = (put_line, take_words, put_operand, take_products)


def _place(state: State) -> tuple[Value, Value]:
    lane = state[Field.THREAD] % WARP
    return lane // LANES_PER_LINE, lane % LANES_PER_LINE
