"""Scaled dot-product attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.formats import FORMATS, require_elementwise
from tunecli.ops.strided import span, view
from tunecli.ops.task import Array, Operand, Shape, Task, dimensions, join_name, numpy_type
from tunecli.sizes import Size

NEGLIGIBLE = -1e9
"""A score this far down gets no weight beside any that a model really computes."""
DROPPING = -1e20
"""With `mask_drops`, a mask value at or below this takes the score's place."""
LEAST_RANGE = 1e-30
"""Smaller operands are scaled as if they reached this, so that no factor is infinite."""
SUMMED_KEYS = 128
"""The keys whose weighted values an int32 can sum."""
_LARGEST_SUM = (1 << 31) - 1


@dataclass(frozen=True)
class Levels:
    """The integer that the largest magnitude of each operand becomes."""

    scores: int
    """Of a query, and of a key."""
    values: int
    """Of one channel of a head's values."""
    weights: int
    """Of a query's softmax."""


@dataclass(frozen=True)
class Attention(Task):
    """`y[batch, query, head, :] = softmax(scale * q @ k.T + mask) @ v`.

    `q`, `k` and `v` are flat buffers. Their strides are for (batch, head, position), and their
    last axis is contiguous. The mask's strides are for (batch, head, query, key), the last 0 or 1.
    """

    kind: ClassVar[str] = "attention"
    batch: Size
    heads: int
    queries: Size
    keys: Size
    key_depth: int
    value_depth: int
    scale: float
    q_strides: Shape
    k_strides: Shape
    v_strides: Shape
    mask_strides: Shape | None = None
    causal: bool = False
    """Query `i` sees only the keys up to `i + keys - queries`. Needs `keys >= queries`."""
    heads_per_key: int = 1
    """Neighbouring query heads that share one key and value head."""
    zero_masked_rows: bool = False
    """A query whose scores are all minus infinity gives zeros rather than NaN."""
    dtype: str = "float32"
    mask_drops: bool = False
    """The mask comes from a `Where`: a score that it drops has no effect, even if not finite."""
    rounding: str = "float32"
    """The format to which both products' operands are rounded."""
    storage: str = ""
    """The dtype of `k` and `v`, if they have one of their own. Rows of integers lie side by side,
    and each is multiplied by its element of `k_scales` or `v_scales`."""
    cap: float = 0.0
    """If it is not zero, a score is `cap * tanh(scale * q @ k.T)` before it is masked."""
    sinks: bool = False
    """Each head's softmax has one more score, from the operand `sinks`, whose value is zero."""

    def __post_init__(self) -> None:
        require_elementwise(self.rounding)

    @property
    def name(self) -> str:
        sizes = (self.batch, self.heads, self.queries, self.keys, self.key_depth)
        return join_name(
            self.kind,
            dimensions(sizes),
            "mask" * (self.mask_strides is not None),
            "causal" * self.causal,
            "capped" * bool(self.cap),
            "sinks" * self.sinks,
            self.storage and f"kv_{self.storage}",
            self.precision * (self.precision != "float32"),
            digest(self),
            dtype=self.dtype,
        )

    @property
    def flops(self) -> int:
        pairs = self.batch * self.heads * self.queries * self.keys
        return 2 * pairs * (self.key_depth + self.value_depth)

    @property
    def key_heads(self) -> int:
        return self.heads // self.heads_per_key

    @property
    def precision(self) -> str:
        return self.rounding

    @property
    def levels(self) -> Levels | None:
        """None where the precision is a float format."""
        if self.precision == "int8":
            return Levels(127, 127, 255)
        if self.precision == "int16":
            return Levels(min(math.isqrt(_LARGEST_SUM // self.key_depth), 32767), 4095, 4095)
        return None

    @property
    def rounding_error(self) -> float:
        return FORMATS[self.precision].tolerances.attention

    @property
    def widens(self) -> bool:
        return bool(self.storage)

    @property
    def has_plain_softmax(self) -> bool:
        return not (self.cap or self.sinks)

    @property
    def is_scaled(self) -> bool:
        return self.storage.startswith("int")

    def scale_strides(self, name: str) -> Shape:
        """Of the factors of `k` or `v`."""
        strides = self.k_strides if name == "k" else self.v_strides
        return tuple(stride // strides[2] for stride in strides)

    def _views(self) -> dict[str, tuple[Shape, Shape]]:
        queries = self.batch, self.heads, self.queries
        keys = self.batch, self.key_heads, self.keys
        views: dict[str, tuple[Shape, Shape]] = {
            "q": ((*queries, self.key_depth), (*self.q_strides, 1)),
            "k": ((*keys, self.key_depth), (*self.k_strides, 1)),
            "v": ((*keys, self.value_depth), (*self.v_strides, 1)),
        }
        if self.mask_strides is not None:
            views["mask"] = ((*queries, self.keys), self.mask_strides)
        if self.sinks:
            views["sinks"] = ((self.heads,), (1,))
        if self.is_scaled:
            views |= {f"{name}_scales": (keys, self.scale_strides(name)) for name in "kv"}
        return views

    @property
    def inputs(self) -> tuple[Operand, ...]:
        dtypes = dict.fromkeys("kv", self.storage or self.dtype)
        return tuple(
            Operand(name, (span(*layout),), dtypes.get(name, self.dtype))
            for name, layout in self._views().items()
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        shape = self.batch, self.queries, self.heads, self.value_depth
        return (Operand("y", shape, self.dtype),)

    def sample_inputs(self, rng: "np.random.Generator") -> dict[str, Array]:
        inputs = super().sample_inputs(rng)
        for name in "kv" if self.is_scaled else ():
            level, scales = np.iinfo(self.storage).max, inputs[f"{name}_scales"]
            inputs[name] = rng.integers(-level, level, inputs[name].shape).astype(self.storage)
            inputs[f"{name}_scales"] = (1 + np.abs(scales)) / np.float32(level)
        return inputs

    def deviation(self, operand: Operand) -> float:
        spread = abs(self.scale) * self.key_depth**0.5
        return 1 / spread if operand.name == "q" and spread else 1.0

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        seen = {name: view(inputs[name], *layout) for name, layout in self._views().items()}
        for name in "kv" if self.is_scaled else ():
            seen[name] = seen[name] * seen[f"{name}_scales"][..., None]
        levels = self.levels
        if levels:
            seen["q"], seen["k"] = (_on_levels(seen[name], levels.scores, -1) for name in "qk")
            seen["v"] = _on_levels(seen["v"], levels.values, -2)
        elif self.precision != "float32":
            seen |= {
                name: seen[name].astype(numpy_type(self.precision)).astype(np.float64)
                for name in "qkv"
            }
        visible = np.tri(self.queries, self.keys, self.keys - self.queries, dtype=bool)
        y = np.empty(self.outputs[0].shape)
        for batch, head in np.ndindex(self.batch, self.heads):
            shared = batch, head // self.heads_per_key
            scores = self.scale * seen["q"][batch, head] @ seen["k"][shared].T
            if self.cap:
                scores = self.cap * np.tanh(scores)
            if "mask" in seen:
                mask = seen["mask"][batch, head]
                scores = np.where(self.mask_drops & (mask <= DROPPING), 0, scores) + mask
            if self.causal:
                scores[~visible] = -np.inf
            if self.sinks:
                scores = np.pad(scores, ((0, 0), (0, 1)), constant_values=seen["sinks"][head])
            top = scores.max(axis=1, keepdims=True, initial=-np.inf)
            with np.errstate(invalid="ignore"):
                weights = np.exp(scores - top)
            if levels:
                weights = np.rint(weights * levels.weights)
            elif self.precision != "float32":
                weights = weights.astype(numpy_type(self.precision)).astype(np.float64)
            weights /= weights.sum(axis=1, keepdims=True)
            if self.zero_masked_rows:
                weights[np.isneginf(top[:, 0])] = 0
            y[batch, :, head] = weights[:, : self.keys] @ seen["v"][shared]
        return {"y": y}


def _on_levels(x: Array, level: int, axis: int) -> Array:
    """Rounded to whole steps, of which the largest magnitude along an axis has `level`."""
    single = x.astype(np.float32)
    reach = np.abs(single).max(axis, keepdims=True, initial=np.float32(LEAST_RANGE))
    return np.rint(single * (np.float32(level) / reach)) * (reach.astype(np.float64) / level)
