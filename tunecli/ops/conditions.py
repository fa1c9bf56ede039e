"""What a model assumes of its open sizes, which is checked once they are known."""

from dataclasses import dataclass
from typing import Literal

from tunecli.sizes import Size


@dataclass(frozen=True)
class Condition:
    left: Size
    relation: Literal["==", "<="]
    right: Size
    reason: str
    """What needs it, for the message of a run in which it is false."""
