"""RNN, GRU and LSTM as matmuls and elementwise operators, one step after another.

The input's share of every step is one large matmul, and all the steps share one small one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeAlias

from tunecli.graph.loading.control.unroll import Trip, repeat
from tunecli.graph.loading.emitter import Emitter, stack
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.protos import unrunnable
from tunecli.graph.semantics.shape_inference import misfit

_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_PASSES = {"forward": 1, "reverse": 1, "bidirectional": 2}
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("Affine", "HardSigmoid", "ScaledTanh"), ("alpha", "beta")),
}
_MOST_UNROLLED_STEPS = 1024
_X, _W, _R, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(8)

Multiply: TypeAlias = Callable[[str, int, int], str]
"""A value times the transposed weight at an input's position, for a direction."""


def expand_recurrence(
    node: Node, emitter: Emitter, multiply: Multiply | None = None
) -> list[str] | None:
    """The outputs of a recurrent node, or None if it is none or its loop has no generated code."""
    if not node.is_a(*_GATES):
        return None
    _check_weights(node, emitter)
    layout, direction = node.attributes["layout"], node.attributes["direction"]
    x = (
        emitter.emit(node, "Transpose", node.inputs[_X], perm=(1, 0, 2))
        if layout
        else node.inputs[_X]
    )
    passes = [
        _Pass(node, emitter, at, x, multiply or partial(_multiply, node, emitter)).run(
            backwards=bool(at) or direction == "reverse"
        )
        for at in range(_PASSES[direction])
    ]
    if not all(passes):
        return None
    steps, *last = zip(*passes, strict=True)
    y = stack(emitter, node, steps, 1)
    y = emitter.emit(node, "Transpose", y, perm=(2, 0, 1, 3)) if layout else y
    return [y, *(stack(emitter, node, states, layout) for states in last)]


def _multiply(node: Node, emitter: Emitter, x: str, position: int, direction: int) -> str:
    weight = emitter.emit(node, "Gather", node.inputs[position], emitter.constant(direction))
    return emitter.emit(node, "MatMul", x, emitter.emit(node, "Transpose", weight))


def _check_weights(node: Node, emitter: Emitter) -> None:
    graph, attributes = emitter.graph, node.attributes
    weight = graph.shape(node.inputs[_R])
    if len(weight) != 3 or weight[1] != _GATES[node.op_type] * weight[2]:
        raise misfit(node, graph, "the recurrent weight does not hold whole gates")
    if weight[0] != _PASSES.get(attributes["direction"]):
        raise misfit(node, graph, "the weights do not suit the direction")


def _activations(node: Node, emitter: Emitter) -> list[Callable[[str], str]]:
    """Every direction's activations in order. Each takes the next alpha and beta that it needs."""
    wanted = _ACTIVATIONS[node.op_type] * _PASSES[node.attributes["direction"]]
    numbers = {key: iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    functions: list[Callable[[str], str]] = []
    names = {name.lower(): name for name in _PARAMETERS}
    for spelt in node.attributes.get("activations", wanted)[: len(wanted)]:
        if (name := names.get(spelt.lower())) is None:
            raise unrunnable(node, f" with the activation {spelt!r}")
        given = {key: value for key in _PARAMETERS[name] for value in islice(numbers[key], 1)}
        functions.append(partial(_activation, node, emitter, name, given))
    if len(functions) < len(wanted):
        raise misfit(node, emitter.graph, f"it needs {len(wanted)} activations")
    return functions


def _activation(node: Node, emitter: Emitter, name: str, given: dict[str, float], x: str) -> str:
    emit = partial(emitter.emit, node)
    if name not in ("Affine", "ScaledTanh"):
        return emit(name, x, **given)
    usual = {"alpha": 1.0, "beta": float(name == "ScaledTanh")}
    dtype = emitter.graph.types[x].dtype
    alpha, beta = (emitter.constant(number, dtype) for number in (usual | given).values())
    if name == "Affine":
        return emit("Add", emit("Mul", x, alpha), beta)
    return emit("Mul", emit("Tanh", emit("Mul", x, beta)), alpha)


class _Pass:
    """One direction over the sequence."""

    def __init__(
        self, node: Node, emitter: Emitter, direction: int, x: str, multiply: Multiply
    ) -> None:
        self._node, self._emitter, self._direction = node, emitter, direction
        self._emit = partial(emitter.emit, node)
        self._steps, self._batch, _ = emitter.graph.shape(x)
        self._size = emitter.graph.shape(node.inputs[_R])[2]
        self._activations = _activations(node, emitter)[
            direction * len(_ACTIVATIONS[node.op_type]) :
        ]
        self._dtype = emitter.graph.types[x].dtype
        self._multiply = multiply
        gates = _GATES[node.op_type]
        self._projected = multiply(x, _W, direction)
        self._bias = ""
        if node.input(_BIAS):
            self._projected = self._emit(
                "Add", self._projected, self._gate(self._own(_BIAS), 0, gates)
            )
            self._bias = self._gate(self._own(_BIAS), gates, gates)

    def run(self, backwards: bool) -> list[str]:
        """The hidden states of all the steps, and then the last step's states, if it can run."""
        cells: dict[str, Callable[..., list[str]]] = {
            "RNN": self._rnn,
            "GRU": self._gru,
            "LSTM": self._lstm,
        }
        state = [
            self._initial(at)
            for at in ((_HIDDEN, _CELL) if self._node.is_a("LSTM") else (_HIDDEN,))
        ]

        def advance(trip: int, state: Sequence[str]) -> Trip:
            step = self._steps - 1 - trip if backwards else trip
            given = self._emit("Gather", self._projected, self._emitter.constant(step))
            updated = cells[self._node.op_type](given, *state)
            kept = [self._while_running(step, *pair) for pair in zip(updated, state, strict=True)]
            return Trip(kept, [self._while_running(step, updated[0], self._number(0))])

        made = repeat(
            self._emitter,
            self._node,
            self._steps,
            Trip(state, []),
            advance,
            _MOST_UNROLLED_STEPS,
            backwards=[0] if backwards else [],
        )
        if not isinstance(made, Trip):
            return []
        return [*made.rows, *(self._while_running(0, one, self._number(0)) for one in made.carried)]

    def _rnn(self, given: str, hidden: str) -> list[str]:
        return [self._activate(0, self._recur(hidden, 0, 1), given)]

    def _gru(self, given: str, hidden: str) -> list[str]:
        emit, gate = self._emit, self._gate
        reset_last = self._node.attributes["linear_before_reset"]
        recurred = self._recur(hidden, 0, 3 if reset_last else 2)
        update, reset = (self._activate(0, gate(recurred, at), gate(given, at)) for at in (0, 1))
        if reset_last:
            remembered = emit("Mul", reset, gate(recurred, 2))
        else:
            remembered = self._recur(emit("Mul", reset, hidden), 2, 1)
        new = self._activate(1, remembered, gate(given, 2))
        return [emit("Add", new, emit("Mul", update, emit("Sub", hidden, new)))]

    def _lstm(self, given: str, hidden: str, cell: str) -> list[str]:
        emit = self._emit
        sums = emit("Add", self._recur(hidden, 0, 4), given)

        def opening(at: int, seen: str) -> str:
            if not self._node.input(_PEEPHOLES):
                return self._activate(0, self._gate(sums, at))
            peep = emit("Mul", self._gate(self._own(_PEEPHOLES), at), seen)
            return self._activate(0, self._gate(sums, at), peep)

        # The gates are in the order input, output, forget, cell.
        write = opening(0, cell)
        coupled = self._node.attributes["input_forget"]
        keep = emit("Sub", self._number(1), write) if coupled else opening(2, cell)
        written = emit("Mul", write, self._activate(1, self._gate(sums, 3)))
        cell = emit("Add", emit("Mul", keep, cell), written)
        return [emit("Mul", opening(1, cell), self._activations[2](cell)), cell]

    def _activate(self, which: int, *terms: str) -> str:
        total = self._emit("Add", *terms) if len(terms) > 1 else terms[0]
        if (limit := self._node.attributes.get("clip")) is not None:
            total = self._emit("Clip", total, self._number(-limit), self._number(limit))
        return self._activations[which](total)

    def _while_running(self, step: int, value: str, otherwise: str) -> str:
        """The value for the sequences that are longer than `step`."""
        if not (lengths := self._node.input(_LENGTHS)):
            return value
        column = self._emit("Unsqueeze", lengths, self._emitter.constant([1]))
        running = self._emit("Greater", column, self._emitter.constant(step, "int32"))
        return self._emit("Where", running, value, otherwise)

    def _number(self, value: float) -> str:
        return self._emitter.constant(value, self._dtype)

    def _recur(self, hidden: str, first: int, count: int) -> str:
        """The hidden state's share of some neighbouring gates."""
        if count == _GATES[self._node.op_type]:
            product = self._multiply(hidden, _R, self._direction)
        else:
            weight = self._gate(self._emit("Transpose", self._own(_R)), first, count)
            product = self._emit("MatMul", hidden, weight)
        return (
            self._emit("Add", product, self._gate(self._bias, first, count))
            if self._bias
            else product
        )

    def _gate(self, value: str, first: int, count: int = 1) -> str:
        bounds = ([first * self._size], [(first + count) * self._size], [-1])
        return self._emit("Slice", value, *map(self._emitter.constant, bounds))

    def _own(self, position: int, axis: int = 0) -> str:
        """This direction's part of an input."""
        index = self._emitter.constant(self._direction)
        return self._emit("Gather", self._node.inputs[position], index, axis=axis)

    def _initial(self, position: int) -> str:
        if self._node.input(position):
            return self._own(position, self._node.attributes["layout"])
        return self._emit(
            "Expand", self._number(0), self._emitter.constant([self._batch, self._size])
        )
