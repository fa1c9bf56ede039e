"""The driver's connection to a Dask scheduler. The only module that imports Dask."""

import asyncio
import logging
import operator
import pickle
import pkgutil
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client

_logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10.0
_BENCH = "tunecli.measure.cluster.bench:Bench"
_ROLL_CALL_S = 0.5
_SILENCE_S = 30.0
_CLOSE_S = 1.0
_THREAD = "tunecli-dask"


@dataclass(frozen=True)
class Answer:
    value: Any = None
    error: str | None = None


Handler = Callable[[Answer], None]


def _not_ours(record: logging.LogRecord) -> bool:
    """Dask prints a traceback when it loses the scheduler, which the caller reports in a line."""
    if record.threadName == _THREAD:
        _logger.debug("%s: %s", record.name, record.getMessage(), exc_info=record.exc_info)
    return record.threadName != _THREAD


class DaskClient:
    """Calls methods of a `Bench` on chosen workers, without ever blocking the caller.

    Tasks name only the standard library and carry bytes, so the scheduler needs no tunecli, and a
    worker without it gives an ordinary error.
    """

    def __init__(self, address: str) -> None:
        self.workers: Mapping[str, str] | None = None
        """Names by address. None until the scheduler has answered."""
        self.error: str | None = None
        """Why the scheduler cannot be reached."""
        self._client: Any = None
        self._benches: dict[str, Any] = {}
        self._answers: queue.SimpleQueue[tuple[Handler, Answer]] = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: _logger.debug("asyncio: %s", context))
        # A logger's filter does not see its children's records, so each gets its own.
        for name in list(logging.root.manager.loggerDict):
            if name.partition(".")[0] in ("distributed", "tornado"):
                logging.getLogger(name).addFilter(_not_ours)
        self._life = self._loop.create_task(self._live(address))
        self._thread = threading.Thread(target=self._run, name=_THREAD, daemon=True)
        self._thread.start()

    def ask(
        self, worker: str, method: str, arguments: tuple[Any, ...], handler: Handler
    ) -> Future[None]:
        """Cancelling the result withdraws the request, unless the worker has begun it."""
        request = pickle.dumps((method, arguments))
        return asyncio.run_coroutine_threadsafe(self._ask(worker, request, handler), self._loop)

    def answers(self, wait_s: float) -> Iterator[tuple[Handler, Answer]]:
        with suppress(queue.Empty):
            yield self._answers.get(timeout=wait_s)
            while True:
                yield self._answers.get_nowait()

    def release(self, worker: str) -> None:
        """Let go of a worker's bench. The next request makes a new one."""
        self._loop.call_soon_threadsafe(self._benches.pop, worker, None)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._life.cancel)
        self._thread.join(2 * _CLOSE_S)

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._life)

    async def _live(self, address: str) -> None:
        try:
            place = {"scheduler_file" if address.endswith(".json") else "address": address}
            # TLS settings come from Dask's own configuration.
            self._client = Client(
                **place, asynchronous=True, set_as_default=False, timeout=CONNECT_TIMEOUT_S
            )
            await asyncio.wait_for(self._client, CONNECT_TIMEOUT_S + 1)
            await self._watch()
        except Exception as error:
            cause = error.__cause__ or error
            self.error = str(cause) or "it does not answer"
        finally:
            requests = asyncio.all_tasks() - {self._life}
            if self._client is not None:
                with suppress(Exception):
                    await asyncio.wait_for(self._client.close(), _CLOSE_S)
            for request in requests:
                request.cancel()
            await asyncio.sleep(0)

    async def _watch(self) -> None:
        while self._client.status == "running":
            asked = self._client.scheduler.ncores()
            addresses = await asyncio.wait_for(asked, _SILENCE_S)
            if self.workers is None or addresses.keys() != self.workers.keys():
                asked = self._client.scheduler.identity(n_workers=-1)
                workers = (await asyncio.wait_for(asked, _SILENCE_S))["workers"]
                self.workers = {address: str(one["name"]) for address, one in workers.items()}
            await asyncio.sleep(_ROLL_CALL_S)
        raise ConnectionError("the connection was closed")

    async def _ask(self, worker: str, request: bytes, handler: Handler) -> None:
        def submit(*call: Any) -> Any:
            return self._client.submit(*call, workers=[worker], pure=False)

        try:
            if worker not in self._benches:
                self._benches[worker] = submit(operator.call, submit(pkgutil.resolve_name, _BENCH))
            reply = await submit(operator.call, self._benches[worker], request)
            answer = Answer(pickle.loads(reply))
        except Exception as error:
            answer = Answer(error=f"{type(error).__name__}: {error}")
        self._answers.put((handler, answer))
