"""What import takes to be true of open sizes, and the arithmetic that this simplifies."""

from tunecli import sizes
from tunecli.ops.conditions import Condition


class Assumptions:
    """The conditions of one graph. Those of the graphs around it hold in it too."""

    def __init__(self, outer: "Assumptions | None" = None) -> None:
        self.conditions: list[Condition] = []
        self._not_negative: dict[int, frozenset[sizes.Symbol]] = (
            dict(outer._not_negative) if outer else {}
        )

    def holds(self, left: int, right: int) -> bool:
        """Whether `left <= right` is sure. False says nothing."""
        gap = right - left
        if isinstance(gap, int):
            return gap >= 0
        if gap in self._not_negative or sizes.at_most(0, gap):
            return True
        symbols = frozenset(sizes.symbols_in(gap))
        facts = (fact for fact, own in self._not_negative.items() if own == symbols)
        return any(sizes.at_most(fact, gap) for fact in facts)

    def note(self, left: int, right: int) -> None:
        """Take `left <= right` as given, because something else makes sure of it."""
        if not isinstance(gap := right - left, int):
            self._not_negative[gap] = frozenset(sizes.symbols_in(gap))

    def at_most(self, left: int, right: int, reason: str) -> bool:
        """Assume `left <= right`. False if it cannot be."""
        if self.holds(left, right):
            return True
        return not self.holds(right + 1, left) and self.add(Condition(left, "<=", right, reason))

    def equal(self, left: int, right: int, reason: str) -> bool:
        """Assume `left == right`. False if it cannot be."""
        if self.holds(left, right) and self.holds(right, left):
            return True
        if self.holds(left + 1, right) or self.holds(right + 1, left):
            return False
        return self.add(Condition(left, "==", right, reason))

    def add(self, condition: Condition) -> bool:
        self.conditions.append(condition)
        self.note(condition.left, condition.right)
        if condition.relation == "==":
            self.note(condition.right, condition.left)
        return True

    def minimum(self, left: int, right: int) -> int:
        if self.holds(left, right):
            return left
        return right if self.holds(right, left) else sizes.minimum(left, right)

    def maximum(self, left: int, right: int) -> int:
        if self.holds(left, right):
            return right
        return left if self.holds(right, left) else sizes.maximum(left, right)

    def less(self, left: int, right: int) -> int:
        """1 where `left < right`, and otherwise 0."""
        if self.holds(left + 1, right):
            return 1
        return self.minimum(self.maximum(right - left, 0), 1)

    def equals(self, left: int, right: int) -> int:
        """1 where the two are equal, and otherwise 0."""
        if self.holds(left + 1, right) or self.holds(right + 1, left):
            return 0
        return 1 - self.less(left, right) - self.less(right, left)
