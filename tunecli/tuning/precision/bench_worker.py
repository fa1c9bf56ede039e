"""The worker's end of the precision stage, which keeps a bench between calls."""

from typing import Any

from tunecli.errors import TunecliError
from tunecli.tuning.precision.bench import Bench, Job
from tunecli.tuning.precision.decoder_bench import DecoderBench

_bench: Bench | None = None


def serve(job: Job | None, method: str, *arguments: Any) -> Any:
    """Call the bench, which a job starts. A user's error comes back as a value.

    NotImplemented asks for the job again, as a new worker has no bench.
    """
    global _bench
    try:
        if job is not None:
            _bench = None
            _bench = DecoderBench(job) if job.decoder else Bench(job)
        return NotImplemented if _bench is None else getattr(_bench, method)(*arguments)
    except TunecliError as error:
        return error
