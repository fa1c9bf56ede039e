"""What a model assumes of its open sizes, which is checked once they are known."""

from dataclasses import dataclass
from typing import Literal

from tunecli.sizes import Size, terms_of


@dataclass(frozen=True)
class Condition:
    left: Size
    relation: Literal["==", "<="]
    right: Size
    reason: str
    """What needs it, for the message of a run in which it is false."""

    @property
    def is_choice(self) -> bool:
        """Whether it says that a size is one of two others, as `(n - 1) * (n - m) == 0` does."""
        squares = (len(set(factors)) < len(factors) for _, factors in terms_of(self.left))
        return self.relation == "==" and self.right == 0 and any(squares)
