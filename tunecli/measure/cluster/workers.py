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
from tunecli.measure.protocol import MeasureOptions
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
    def __init__(
        self, address: str, target_text: str, threads: int | None, options: MeasureOptions
    ) -> None:
        self._address, self._timed = address, options.timed
        self._question = target_text, threads, options.timed, options.languages
        self._version = {"version": tunecli_version(), "commit": tunecli_commit()}
        self._by_address: dict[str, ClusterWorker] = {}
        self._opening: tuple[Setup, int] | None = None
        self._hopeful_at: float | None = None
        self._first_survey_at: float | None = None
        self.model: Survey | None = None
        """The survey that every worker's must match, once it has been chosen."""
        self._client = DaskClient(address)

    @property
    def ready(self) -> list[ClusterWorker]:
        return [worker for worker in self._by_address.values() if worker.state == "ready"]

    def open(self, setup: Setup, weight_bytes: int) -> None:
        """From now on, start the measurer on every worker that matches."""
        self._opening = setup, weight_bytes

    def ask(self, worker: ClusterWorker, request: Request, method: str, *arguments: Any) -> None:
        handler = partial(self._answered, worker, request)
        worker.requests[request] = self._client.ask(worker.address, method, arguments, handler)
        worker.asked_at = time.monotonic()

    def withdraw_work(self) -> None:
        for worker in self.ready:
            while worker.requests:
                worker.requests.popitem()[1].cancel()

    def advance(self) -> None:
        """Wait a moment for answers. Raises DeviceError without a scheduler or a usable worker."""
        for handler, answer in self._client.answers(POLL_S):
            handler(answer)
        if self._client.error:
            lost = self._client.workers is not None
            raise DeviceError(
                f"{'lost' if lost else 'cannot reach'} the Dask scheduler at {self._address}: "
                f"{self._client.error}. Check that `dask scheduler` runs there, and the TLS "
                "settings"
            )
        if (workers := self._client.workers) is None:
            return
        for address in self._by_address.keys() - workers.keys():
            worker = self._by_address.pop(address)
            if worker.state != "refused":
                logger.warning("worker %s has left the cluster", worker.name)
            self._reset(worker)
        for address in sorted(workers.keys() - self._by_address.keys()):
            self._by_address[address] = ClusterWorker(address, workers[address])
        self._choose_model()
        for worker in self._by_address.values():
            self._admit(worker)
        self._require_hope()

    def close(self) -> None:
        self._client.close()

    def _admit(self, worker: ClusterWorker) -> None:
        if worker.state == "new":
            worker.state = "surveying"
            self.ask(worker, Request(partial(self._surveyed, worker)), "survey", *self._question)
        if worker.state == "surveyed" and self.model and self._opening:
            if reason := mismatch(worker.survey, self.model, self._timed):
                self._refuse(worker, reason)
            else:
                self._give_share(worker, self._opening[0])
        if worker.state == "matched" and self._opening and worker.has_turn:
            worker.state = "opening"
            opened = Request(lambda _: setattr(worker, "state", "ready"))
            self.ask(worker, opened, "open", *self._opening, worker.share.cpus, worker.share.gpus)

    def _surveyed(self, worker: ClusterWorker, survey: Survey) -> None:
        if reason := unfitness(survey, self._version, self._timed):
            self._refuse(worker, reason)
        else:
            worker.state, worker.survey = "surveyed", survey
            self._first_survey_at = self._first_survey_at or time.monotonic()

    def _choose_model(self) -> None:
        if self.model or self._first_survey_at is None:
            return
        workers = sorted(self._by_address.values(), key=lambda worker: worker.name)
        surveys = [worker.survey for worker in workers if worker.state == "surveyed"]
        awaited = any(worker.state in ("new", "surveying") for worker in workers)
        if surveys and (not awaited or time.monotonic() > self._first_survey_at + _LATECOMERS_S):
            self.model = choose_model(surveys)

    def _give_share(self, worker: ClusterWorker, setup: Setup) -> None:
        others = self._by_address.values()
        taken = {resource for other in others for resource in other.share.resources}
        share = allot(worker.survey, setup.target, self._timed, taken)
        worker.rivals = {other for other in others if other.share.resources & share.resources}
        worker.state, worker.share = "matched", share
        for rival in worker.rivals:
            rival.rivals.add(worker)
        if worker.rivals:
            logger.warning(
                "worker %s has the same cores or GPU as %s, so they take turns; "
                "lower --threads or give each its own",
                worker.name,
                ", ".join(sorted(rival.name for rival in worker.rivals)),
            )

    def _answered(self, worker: ClusterWorker, request: Request, answer: Answer) -> None:
        if request not in worker.requests:
            return
        if answer.error is None:
            del worker.requests[request]
            if worker.state == "ready":
                worker.errors = 0
            request.on_value(answer.value)
            return
        logger.debug("worker %s failed: %s", worker.name, answer.error)
        worker.errors += 1
        self._reset(worker)
        if worker.errors >= _MOST_ERRORS:
            missing = "No module named 'tunecli" in answer.error
            self._refuse(worker, "it lacks this version of tunecli" if missing else answer.error)

    def _reset(self, worker: ClusterWorker) -> None:
        """Take everything back from a worker, which has to prove itself again."""
        requests, worker.requests = worker.requests, {}
        for rival in worker.rivals:
            rival.rivals.discard(worker)
        worker.state, worker.share, worker.rivals = "new", Share(), set()
        self._client.release(worker.address)
        for request, future in requests.items():
            future.cancel()
            request.on_loss()

    def _refuse(self, worker: ClusterWorker, reason: str) -> None:
        worker.state, worker.refusal = "refused", reason
        self._client.release(worker.address)
        logger.warning("not using worker %s: %s", worker.name, reason)

    def _require_hope(self) -> None:
        workers, now = self._by_address.values(), time.monotonic()
        if self._hopeful_at is None or any(worker.state != "refused" for worker in workers):
            self._hopeful_at = now
        # At the start, workers that are all wrong are a mistake in the set-up: say so at once.
        if now - self._hopeful_at > PATIENCE_S or (
            not self.model and workers and all(worker.state == "refused" for worker in workers)
        ):
            reasons = "; ".join(f"{worker.name}: {worker.refusal}" for worker in list(workers)[:5])
            raise DeviceError(
                f"the cluster at {self._address} has no usable worker"
                f"{f' ({reasons})' if reasons else ''}. Start one with `dask worker "
                f"{self._address}` where tunecli {self._version['version']} is installed"
            )
