"""Keeping a program's steps in order: when symbols are set, what is checked, and what is dead."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tunecli.graph.program import CheckStep, IfStep, KernelStep, LoopStep, SizeStep, Slot, Step
from tunecli.ops.conditions import Condition
from tunecli.sizes import Symbol, symbols_in


class StepList:
    """The steps so far. A condition is checked as early as it can be."""

    def __init__(self, given: Iterable[Symbol]) -> None:
        self.steps: list[Step] = []
        self.conditions: list[Condition] = []
        """Those that are checked before a run."""
        self._given = frozenset(symbol.name for symbol in given)
        self._set = self._given
        self._waiting: list[Condition] = []
        self._checked: frozenset[Condition] = frozenset()
        self._depth = 0

    def append(self, step: Step) -> None:
        self.steps.append(step)

    def bind(self, symbols: Iterable[Symbol], label: str) -> None:
        """Notes that the last step has set these symbols."""
        self._set |= {symbol.name for symbol in symbols}
        waiting, self._waiting = self._waiting, []
        self.assume(waiting, label)

    def assume(self, conditions: Iterable[Condition], label: str) -> None:
        for condition in conditions:
            names = {symbol.name for symbol in symbols_in(condition)}
            if not names <= self._set:
                self._waiting.append(condition)
            elif condition not in self._checked:
                self._checked |= {condition}
                if names <= self._given and not self._depth:
                    self.conditions.append(condition)
                else:
                    self.append(CheckStep(condition, label))

    @contextmanager
    def body(self) -> Iterator[list[Step]]:
        """Collects the steps of a branch or a loop. What it sets and checks holds only inside."""
        outer = self.steps, self._set, self._waiting, self._checked
        self.steps, self._waiting = [], []
        self._depth += 1
        yield self.steps
        self._depth -= 1
        self.steps, self._set, self._waiting, self._checked = outer


def moved(steps: Iterable[Step], homes: Mapping[str, Slot]) -> tuple[Step, ...]:
    """The steps, with each of these buffers lying in another."""

    def slot(old: Slot) -> Slot:
        home = homes.get(old.buffer)
        return Slot(home.buffer, home.offset + old.offset) if home else old

    def one(step: Step) -> Step:
        match step:
            case KernelStep(_, inputs, outputs):
                return replace(
                    step, inputs=tuple(map(slot, inputs)), outputs=tuple(map(slot, outputs))
                )
            case SizeStep(_, Slot() as source):
                return replace(step, source=slot(source))
            case IfStep(condition, then, otherwise):
                then, otherwise = moved(then, homes), moved(otherwise, homes)
                flag = slot(condition) if isinstance(condition, Slot) else condition
                return replace(step, condition=flag, then=then, otherwise=otherwise)
            case LoopStep(_, _, condition, body):
                return replace(
                    step, condition=condition and slot(condition), body=moved(body, homes)
                )
        return step

    return tuple(map(one, steps))


def live_steps(steps: Sequence[Step], needed: set[str]) -> tuple[Step, ...]:
    """The steps that the needed buffers take. What those touch is added to `needed`."""
    kept = []
    for step in reversed(steps):
        if isinstance(step, IfStep):
            then, otherwise = live_steps(step.then, needed), live_steps(step.otherwise, needed)
            step = replace(step, then=then, otherwise=otherwise)
            live = bool(step.inner)
        elif isinstance(step, LoopStep):
            # Later sizes may count its trips, so a loop stays even where nothing in it does.
            step, live = _live_loop(step, needed), True
        else:
            # Any fallback may set symbols, and the passes have removed the dead ones.
            live = not isinstance(step, KernelStep) or not needed.isdisjoint(step.writes)
        if live:
            needed.update(step.reads, step.writes)
            kept.append(step)
    return tuple(reversed(kept))


def _live_loop(loop: LoopStep, needed: set[str]) -> LoopStep:
    """What one trip reads, the trip before it must write."""
    needed.update([loop.condition.buffer] if loop.condition else [])
    while True:
        count, body = len(needed), live_steps(loop.body, needed)
        if len(needed) == count:
            return replace(loop, body=body)
