"""Learning from the default config what a kernel writes, and then judging the others."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress

import numpy as np

from tunecli.measure.device import WrongAnswerError
from tunecli.measure.user.answers import Answer, data_in
from tunecli.measure.user.arguments import Arguments
from tunecli.measure.user.calls import Call, Outcome
from tunecli.ops.task import Array, is_floating
from tunecli.records.user_workload import Archive

_RESULT = "the result"
_STALE_SHARE = 0.1


class Judge:
    """`bind_default` loads the default config. `returns` is what a function should return."""

    def __init__(
        self, archive: Archive, bind_default: Callable[[Arguments], Call], returns: object
    ) -> None:
        self._task = task = archive.manifest.task
        self._bind_default = bind_default
        self._initial = {
            place: archive.array(f"arguments/{place}", argument)
            for place, argument in enumerate(task.arguments)
            if f"arguments/{place}" in archive
        }
        expected = {
            place: archive.array(f"expected/{place}", argument)
            for place, argument in enumerate(task.arguments)
            if f"expected/{place}" in archive
        }
        arguments, outcome, self.first_call_s = self._run_default(self._initial)
        changed = {place for place in self._initial if arguments.changed(place)}
        scratch = {place for place in self._initial if task.arguments[place].scratch}
        self._by_default = not archive.manifest.has_expected
        wanted = self._data(outcome) if self._by_default else data_in(returns, _RESULT)
        self._results = self._result_answers(dict(wanted), outcome)
        if self._by_default:
            unchanged = self._initial.keys() - changed - scratch
            changed.update(self._rewritten(unchanged, integers=not (changed or self._results)))
            expected = {place: arguments.buffers[place].array for place in changed - scratch}
        self._written = sorted({*changed, *expected, *scratch})
        self._answers = {place: self._answer(place, expected[place]) for place in sorted(expected)}
        for place in self._answers:
            self._replace_if_stale(place)
        self._arguments: Arguments | None = None

    @property
    def checks_anything(self) -> bool:
        return bool(self._answers or self._results)

    @property
    def held_bytes(self) -> int:
        answers = sum(
            answer.nbytes for answer in (*self._answers.values(), *self._results.values())
        )
        return answers + 2 * sum(values.nbytes for values in self._initial.values())

    @property
    def arguments(self) -> Arguments:
        if self._arguments is None:
            self._arguments = Arguments(self._task, self._initial, self._written)
        return self._arguments

    def forget_arguments(self) -> None:
        """The next candidate must not be blamed for what this one did to the buffers."""
        self._arguments = None

    def require(self, arguments: Arguments, outcome: Outcome) -> None:
        for place, answer in self._answers.items():
            answer.require(arguments.buffers[place].array)
        got = dict(self._data(outcome)) if self._results else {}
        if missing := self._results.keys() - got.keys():
            raise WrongAnswerError(f"{min(missing)} is missing")
        if self._by_default and (extra := got.keys() - self._results.keys()):
            raise WrongAnswerError(f"the default config gives nothing like {min(extra)}")
        for name, answer in self._results.items():
            answer.require(got[name])

    def _run_default(self, initial: dict[int, Array]) -> tuple[Arguments, Outcome, float]:
        arguments = Arguments(self._task, initial, written=initial)
        with closing(self._bind_default(arguments)) as call:
            began = time.monotonic()
            return arguments, call.run(), time.monotonic() - began

    def _answer(self, place: int, values: Array) -> Answer:
        argument, task = self._task.arguments[place], self._task
        return Answer(argument.name, values, task.rtol, task.atol, argument.column_major)

    def _data(self, outcome: Outcome) -> Iterator[tuple[str, Array]]:
        yield from data_in(outcome.returned, _RESULT)
        for place, container in outcome.containers:
            if not (argument := self._task.arguments[place]).scratch:
                yield from data_in(container, argument.name)

    def _result_answers(self, wanted: dict[str, Array], outcome: Outcome) -> dict[str, Answer]:
        """A reference in float64 is held only to the precision that the function computes in."""
        for name, got in self._data(outcome) if wanted else ():
            if name in wanted and is_floating(got) and wanted[name].dtype.kind in "fiu":
                wanted[name] = wanted[name].astype(got.dtype, copy=False)
        task = self._task
        return {name: Answer(name, array, task.rtol, task.atol) for name, array in wanted.items()}

    def _rewritten(self, places: Collection[int], integers: bool) -> list[int]:
        """Of arrays that look like inputs, those that only held their answer already.

        Floats move by their last bits. Integers may be indices, and are disturbed only if asked.
        """
        nudged = {
            place: _nudged(values, place) if is_floating(values) else _resampled(values)
            for place in places
            if (values := self._initial[place]).size
            and self._task.arguments[place].kind == "array"
            and (is_floating(values) or integers)
        }
        ran = self._probe(nudged) if nudged else None
        return [place for place in nudged if ran and ran[0].changed(place)]

    def _replace_if_stale(self, place: int) -> None:
        """An output may hold its answer from an earlier call, and a config that skipped it pass.

        Other values take its place if the default does not read it. One that is filled with a
        single value stays, since some configs may add to the zeros that others overwrite.
        """
        before = self._initial[place]
        filled = not before.size or (before == before.flat[0]).all()
        if self._answers[place].share_right(before) < (1 if filled else _STALE_SHARE):
            return
        other = {place: _resampled(before)}
        with suppress(WrongAnswerError):
            if ran := self._probe(other):
                self.require(*ran)
                self._initial = self._initial | other

    def _probe(self, changes: dict[int, Array]) -> tuple[Arguments, Outcome] | None:
        """The default on other values, which a Python function may refuse."""
        with suppress(ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError):
            return self._run_default(self._initial | changes)[:2]
        return None


def _nudged(values: Array, seed: int) -> Array:
    """At random, or an output that copies its input would move just as that does."""
    bits = np.random.default_rng(seed).integers(1, 8, values.shape, np.uint8)
    flipped = (values.view(f"u{values.itemsize}") ^ bits).view(values.dtype)
    return np.where(np.isfinite(values), flipped, values)


def _resampled(values: Array) -> Array:
    """Other values, which are in the range of the given ones unless those are all equal."""
    if not values.size or (values == values.flat[0]).all():
        return np.asarray(values == 0).astype(values.dtype)
    return np.random.default_rng(0).choice(values.ravel(), values.shape)
