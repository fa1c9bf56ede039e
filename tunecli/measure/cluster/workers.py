"""The cluster's workers, as they join, prove fit, and go."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from tunecli.errors import DeviceError
from tunecli.measure.cluster.dask_client import Answer, DaskClient
from tunecli.measure.cluster.matching import Share, Survey, allot, choose_model, mismatch, unfitness
from tunecli.measure.services import Setup
from tunecli.measure.worker import POLL_S
from tunecli.targets.machine import tunecli_commit, tunecli_version

logger = logging.getLogger(__name__)

PATIENCE_S = 15.0
"""How long a cluster may be without a usable worker: enough for Dask to restart one."""
_LATECOMERS_S = 5.0
_MOST_ERRORS = 3


@dataclass(eq=False)
class Request:
    """One of the two is called, unless the request is withdrawn."""

    on_value: Callable[[Any], None]
    on_loss: Callable[[], None] = lambda: None


@dataclass(eq=False)
class ClusterWorker:
    address: str
    name: str
    state: Literal["new", "surveying", "surveyed", "matched", "opening", "ready", "refused"] = "new"
    survey: Survey = field(default_factory=dict)
    share: Share = field(default_factory=Share)
    rivals: set["ClusterWorker"] = field(default_factory=set)
    """Those whose share overlaps this one's."""
    requests: dict[Request, Future[None]] = field(default_factory=dict)
    asked_at: float = 0.0
    errors: int = 0
    """In a row."""
    refusal: str = ""

    @property
    def has_turn(self) -> bool:
        return not any(rival.requests for rival in self.rivals)


class ClusterWorkers:
    def __init__(self, address: str, target_text: str, threads: int | None, timed: bool) -> None:
        self._address, self._timed = address, timed
        self._question = target_text, threads, timed
        self._version = {"version": tunecli_version(), "commit": tunecli_commit()}
        self._seats: dict[str, ClusterWorker] = {}
        self._opening: tuple[Setup, int] | None = None
        self._hopeful_at: float | None = None
        self._first_survey_at: float | None = None
        self.model: Survey | None = None
        """The survey that every worker's must match, once it has been chosen."""
        self._link = DaskClient(address)

    @property
    def ready(self) -> list[ClusterWorker]:
        return [seat for seat in self._seats.values() if seat.state == "ready"]

    def open(self, setup: Setup, weight_bytes: int) -> None:
        """From now on, start the measurer on every worker that matches."""
        self._opening = setup, weight_bytes

    def ask(self, seat: ClusterWorker, request: Request, method: str, *arguments: Any) -> None:
        handler = partial(self._answered, seat, request)
        seat.requests[request] = self._link.ask(seat.address, method, arguments, handler)
        seat.asked_at = time.monotonic()

    def withdraw_work(self) -> None:
        for seat in self.ready:
            while seat.requests:
                seat.requests.popitem()[1].cancel()

    def advance(self) -> None:
        """Wait a moment for answers. Raises DeviceError without a scheduler or a usable worker."""
        for handler, answer in self._link.answers(POLL_S):
            handler(answer)
        if self._link.error:
            lost = self._link.workers is not None
            raise DeviceError(
                f"{'lost' if lost else 'cannot reach'} the Dask scheduler at {self._address}: "
                f"{self._link.error}. Check that `dask scheduler` runs there, and the TLS settings"
            )
        if (workers := self._link.workers) is None:
            return
        for address in self._seats.keys() - workers.keys():
            seat = self._seats.pop(address)
            if seat.state != "refused":
                logger.warning("worker %s has left the cluster", seat.name)
            self._unseat(seat)
        for address in sorted(workers.keys() - self._seats.keys()):
            self._seats[address] = ClusterWorker(address, workers[address])
        self._choose_model()
        for seat in self._seats.values():
            self._admit(seat)
        self._require_hope()

    def close(self) -> None:
        self._link.close()

    def _admit(self, seat: ClusterWorker) -> None:
        if seat.state == "new":
            seat.state = "surveying"
            self.ask(seat, Request(partial(self._surveyed, seat)), "survey", *self._question)
        if seat.state == "surveyed" and self.model and self._opening:
            if reason := mismatch(seat.survey, self.model, self._timed):
                self._refuse(seat, reason)
            else:
                self._give_share(seat, self._opening[0])
        if seat.state == "matched" and self._opening and seat.has_turn:
            seat.state = "opening"
            opened = Request(lambda _: setattr(seat, "state", "ready"))
            self.ask(seat, opened, "open", *self._opening, seat.share.cpus, seat.share.gpus)

    def _surveyed(self, seat: ClusterWorker, survey: Survey) -> None:
        if reason := unfitness(survey, self._version, self._timed):
            self._refuse(seat, reason)
        else:
            seat.state, seat.survey = "surveyed", survey
            self._first_survey_at = self._first_survey_at or time.monotonic()

    def _choose_model(self) -> None:
        if self.model or self._first_survey_at is None:
            return
        seats = sorted(self._seats.values(), key=lambda seat: seat.name)
        surveys = [seat.survey for seat in seats if seat.state == "surveyed"]
        awaited = any(seat.state in ("new", "surveying") for seat in seats)
        if surveys and (not awaited or time.monotonic() > self._first_survey_at + _LATECOMERS_S):
            self.model = choose_model(surveys)

    def _give_share(self, seat: ClusterWorker, setup: Setup) -> None:
        others = self._seats.values()
        taken = {resource for other in others for resource in other.share.resources}
        share = allot(seat.survey, setup.target, self._timed, taken)
        seat.rivals = {other for other in others if other.share.resources & share.resources}
        seat.state, seat.share = "matched", share
        for rival in seat.rivals:
            rival.rivals.add(seat)
        if seat.rivals:
            logger.warning(
                "worker %s has the same cores or GPU as %s, so they take turns; "
                "lower --threads or give each its own",
                seat.name,
                ", ".join(sorted(rival.name for rival in seat.rivals)),
            )

    def _answered(self, seat: ClusterWorker, request: Request, answer: Answer) -> None:
        if request not in seat.requests:
            return
        if answer.error is None:
            del seat.requests[request]
            if seat.state == "ready":
                seat.errors = 0
            request.on_value(answer.value)
            return
        logger.debug("worker %s failed: %s", seat.name, answer.error)
        seat.errors += 1
        self._unseat(seat)
        if seat.errors >= _MOST_ERRORS:
            missing = "No module named 'tunecli" in answer.error
            self._refuse(seat, "it lacks this version of tunecli" if missing else answer.error)

    def _unseat(self, seat: ClusterWorker) -> None:
        """Take everything back from a worker, which has to prove itself again."""
        requests, seat.requests = seat.requests, {}
        for rival in seat.rivals:
            rival.rivals.discard(seat)
        seat.state, seat.share, seat.rivals = "new", Share(), set()
        self._link.release(seat.address)
        for request, future in requests.items():
            future.cancel()
            request.on_loss()

    def _refuse(self, seat: ClusterWorker, reason: str) -> None:
        seat.state, seat.refusal = "refused", reason
        self._link.release(seat.address)
        logger.warning("not using worker %s: %s", seat.name, reason)

    def _require_hope(self) -> None:
        seats, now = self._seats.values(), time.monotonic()
        if self._hopeful_at is None or any(seat.state != "refused" for seat in seats):
            self._hopeful_at = now
        # At the start, workers that are all wrong are a mistake in the set-up: say so at once.
        if now - self._hopeful_at > PATIENCE_S or (
            not self.model and seats and all(seat.state == "refused" for seat in seats)
        ):
            reasons = "; ".join(f"{seat.name}: {seat.refusal}" for seat in list(seats)[:5])
            raise DeviceError(
                f"the cluster at {self._address} has no usable worker"
                f"{f' ({reasons})' if reasons else ''}. Start one with `dask worker "
                f"{self._address}` where tunecli {self._version['version']} is installed"
            )
