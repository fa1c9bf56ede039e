"""No kernel runs on a GPU before it has matched its reference on that model of GPU and driver.

The verdicts are kept in the cache. Trials add theirs, so a tuned model has few kernels to check.
"""

import logging
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import msgspec
import xxhash

from tunecli.artifact.cache import Cache
from tunecli.artifact.plan import Artifact, Kernel
from tunecli.errors import ModelError
from tunecli.ir.gpu.launch import Launches
from tunecli.targets.cuda.devices import visible_gpus
from tunecli.targets.cuda.driver import open_driver

_logger = logging.getLogger(__name__)
_CHECKER = "tunecli.measure.first_use:with_checked_kernels"
"""It needs the compiler, which is imported only for a kernel that has not passed yet."""


class Verdicts:
    """What checks have found on GPUs like this one. A line is a kernel's digest and its failure."""

    def __init__(self, ordinal: int) -> None:
        gpu = visible_gpus()[ordinal]
        self.device = gpu.device
        identity = f"{gpu.device} sm_{gpu.capability} {open_driver().version}"
        self._path = Cache().checks_file(xxhash.xxh3_128_hexdigest(identity.encode()))

    def passed(self, digest: str) -> bool:
        return self._known.get(digest) == ""

    def failure(self, digest: str) -> str | None:
        return self._known.get(digest) or None

    def record(self, digest: str, failure: str = "") -> None:
        """A cache that cannot be written costs only the next start's time."""
        if self.failure(digest) or self._known.get(digest) == failure:
            return
        self._known[digest] = failure
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                file.write(b"\n" + msgspec.json.encode((digest, failure)))

    @cached_property
    def _known(self) -> dict[str, str]:
        known: dict[str, str] = {}
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError):  # A writer may have been killed in mid-line.
                    digest, failure = msgspec.json.decode(line, type=tuple[str, str])
                    # A race passes most of the time, so one failure outweighs any passes.
                    known[digest] = known.get(digest) or failure
        return known


def kernel_digest(task: str, code: bytes, launches: Launches) -> str:
    """Equal for a trial's kernel and a model's, which differ only in their symbols."""
    whole = task.encode() + code + msgspec.json.encode(launches)
    for launch in reversed(launches.grids):
        whole = whole.replace(launch.symbol.encode(), b"")
    return xxhash.xxh3_128_hexdigest(whole)


def launches_of(kernel: Kernel) -> Launches:
    try:
        return msgspec.convert(kernel.launch, Launches)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the launch of {kernel.task} is damaged ({error}); compile the model again"
        ) from error


def checked(artifact: Artifact, ordinal: int) -> Artifact:
    """The artifact, with another config's kernel in place of any that is wrong on this GPU.

    Raises DeviceError for a task that has no right kernel.
    """
    verdicts, kernels = Verdicts(ordinal), artifact.plan.kernels
    if not all(kernel.definition for kernel in kernels):
        _logger.warning(
            "an earlier release compiled this model, so its kernels cannot be checked on this GPU; "
            "compile it again"
        )
        return artifact
    unchecked = [
        number
        for number, (kernel, code) in enumerate(zip(kernels, artifact.code, strict=True))
        if not verdicts.passed(kernel_digest(kernel.task, code, launches_of(kernel)))
    ]
    if not unchecked:
        return artifact
    check: Callable[..., Artifact] = pkgutil.resolve_name(_CHECKER)
    return check(artifact, unchecked, ordinal, verdicts)
