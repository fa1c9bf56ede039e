"""How a decoder is called: its inputs for a prompt, and for the tokens that follow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.errors import ModelError
from tunecli.graph.passes.last_logits import LOGITS
from tunecli.graph.program import Program
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Checked
from tunecli.ops.task import Array, Shape, numpy_type
from tunecli.sizes import Symbolic, bounds

IDS = "input_ids"
MERGED = "use_cache_branch"
_OTHER_INPUTS = (
    "attention_mask",
    "position_ids",
    "cache_position",
    "token_type_ids",
    MERGED,
    "num_logits_to_keep",
)
_FEWEST_POSITIONS = 16
"""A table with fewer rows is of something else, such as the types of token."""
_POSITION_OFFSET = 2
"""Some families count their positions from here."""


@dataclass(frozen=True)
class Decoder:
    inputs: Mapping[str, tuple[Shape, str]]
    """Each one's shape and dtype."""
    presents: Mapping[str, str]
    """For each input of the cache, the output that is fed back into it."""
    vocabulary: int
    positions: int
    """The longest text that it is sure to take."""

    @classmethod
    def of(cls, program: Program) -> "Decoder":
        """Raises ModelError for any other kind of model."""
        presents = _presents(program.inputs, program.outputs)
        buffers = {name: program.buffers[name] for name in program.inputs}
        inputs = {name: (buffer.shape or (), buffer.dtype) for name, buffer in buffers.items()}
        logits, ids = program.buffers[program.outputs[LOGITS]].shape or (), inputs[IDS][0]
        if len(logits) != 3 or isinstance(logits[2], Symbolic) or len(ids) != 2:
            raise _no_decoder(f"{LOGITS!r} is not [batch, position, token]")
        if not isinstance(ids[1], Symbolic):
            raise _no_decoder(
                f"{IDS!r} has a fixed length, and must take both a prompt and a token"
            )
        vocabulary = int(logits[2])
        lengths = (size for shape, _ in inputs.values() for size in shape[1:] if size != ids[0])
        ends = (bounds(size)[1] for size in lengths if isinstance(size, Symbolic))
        return cls(inputs, presents, vocabulary, min(*ends, _table_rows(program, vocabulary)))

    def prompt(self, ids: Array) -> dict[str, Array]:
        """The first call, for `[batch, position]` tokens."""
        empty = {
            name: np.zeros(self._cache_shape(name, len(ids), 0), numpy_type(self.inputs[name][1]))
            for name in self.presents
        }
        return self._step(ids, 0) | empty

    def following(self, ids: Array, past: int, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The call after one that gave these outputs, and left `past` tokens in the cache."""
        cache = {name: outputs[present] for name, present in self.presents.items()}
        return self._step(ids, past) | cache

    def token_shapes(self, past: int) -> dict[str, Shape]:
        """Those of a call with one token."""
        step = self._step(np.zeros((1, 1), np.int64), past)
        cache = {name: self._cache_shape(name, 1, past) for name in self.presents}
        return {name: array.shape for name, array in step.items()} | cache

    def _cache_shape(self, name: str, batch: int, past: int) -> tuple[int, ...]:
        """An input of fixed size is the state of a recurrent layer."""
        rows, _ = self.inputs[IDS][0]
        return tuple(
            (batch if size == rows or not axis else past) if isinstance(size, Symbolic) else size
            for axis, size in enumerate(self.inputs[name][0])
        )

    def _step(self, ids: Array, past: int) -> dict[str, Array]:
        new = ids.shape[1]
        positions = np.arange(past, past + new)
        values = (
            np.ones((len(ids), past + new)),
            np.broadcast_to(positions, ids.shape),
            positions,
            np.zeros_like(ids),
            np.full((1,) * len(self.inputs.get(MERGED, ((),))[0]), past > 0),
            np.full((1,) * len(self.inputs.get("num_logits_to_keep", ((),))[0]), new),
        )
        known = {IDS: ids, **dict(zip(_OTHER_INPUTS, values, strict=True))}
        return {
            name: known[name].astype(numpy_type(dtype), order="C")
            for name, (_, dtype) in self.inputs.items()
            if name in known
        }


def _presents(inputs: Sequence[str], outputs: Collection[str]) -> dict[str, str]:
    if IDS not in inputs:
        raise _no_decoder(f"it has no input {IDS!r}")
    if LOGITS not in outputs:
        raise _no_decoder(f"it has no output {LOGITS!r}")
    presents = {}
    for name in inputs:
        spellings = (name.replace(past, "present", 1) for past in ("past_key_values", "past"))
        if present := next((new for new in spellings if new != name and new in outputs), None):
            presents[name] = present
        elif name not in (IDS, *_OTHER_INPUTS):
            raise _no_decoder(f"its input {name!r} cannot be made from text")
    if not presents:
        raise _no_decoder("it has no cache")
    return presents


def _no_decoder(cause: str) -> ModelError:
    return ModelError(
        f"--text is for a decoder, and this model is none: {cause}. Export one with "
        f"{IDS}, past_key_values.*, {LOGITS} and present.*, or give --samples instead."
    )


def _table_rows(program: Program, vocabulary: int) -> int:
    """The positions that its tables of embeddings or of rotations have room for."""
    rows = {len(array) for array in program.constants.values() if array.ndim == 2}
    limits = [
        node.limit - _POSITION_OFFSET
        for step in program.kernels()
        if isinstance(step.task, Generic)
        for nest in step.task.nests
        for node in nest.nodes
        if isinstance(node, Checked) and isinstance(node.limit, int) and node.limit in rows
        if _FEWEST_POSITIONS <= node.limit != vocabulary
    ]
    return min(limits, default=2**31)
