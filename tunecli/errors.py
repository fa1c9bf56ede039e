"""The errors that a user can see. Each message names the cause and the remedy."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

_COMPLAINT = re.compile(r"(?m)^.*(?:\berror\b|undefined reference).*$")


class TunecliError(Exception):
    """Bad usage, bad input or a missing device. The commands print it and exit 2."""


class UsageError(TunecliError):
    """An option, shape, operator spec or duration that cannot be used."""


class ModelError(TunecliError):
    """An ONNX file or compiled model that cannot be read."""


class UnsupportedError(ModelError):
    """A valid model that holds something which tunecli cannot run as asked."""


class InputError(TunecliError):
    """Arrays that a compiled model cannot be run on."""


class SizeError(InputError):
    """Sizes that a compiled model does not take, though another build of its ONNX file might."""


class MissingInputError(InputError, ValueError):
    """A feed that lacks an input, for which ONNX Runtime raises ValueError."""


class TargetError(TunecliError):
    """A target that is malformed, unknown, or not runnable on this machine."""


class DeviceError(TunecliError):
    """A device, driver, worker or cluster that cannot be opened."""


class LogError(TunecliError):
    """A log that cannot be read, written or resumed."""


class LibraryError(TunecliError):
    """A config library that cannot be read or written."""


class PluginError(TunecliError):
    """A plugin file that cannot be loaded."""


class InvalidScheduleError(TunecliError):
    """A config that a template cannot apply to a task."""


class BuildError(TunecliError):
    """A config of a user's kernel that does not build. It ends one trial, and never the run."""

    @classmethod
    def quoting(cls, said: str) -> "BuildError":
        """The compiler's first complaint, with all that it said in the traceback."""
        complaint = _COMPLAINT.search(said)
        error = cls(complaint[0].strip() if complaint else said.strip().partition("\n")[0])
        error.add_note(f"The compiler said:\n{said.rstrip()}")
        return error


class OutOfMemoryError(TunecliError, MemoryError):
    """A model that does not fit in the memory that this process may use."""


@contextmanager
def memory_for(work: str) -> Iterator[None]:
    """Explain a failed allocation, which Python, NumPy and mmap each report in their own way."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        if isinstance(error, OutOfMemoryError):
            raise
        raise OutOfMemoryError(
            f"there is not enough memory to {work}; free some, raise this process's limit, "
            "or use a smaller model"
        ) from error


def cause_of(error: BaseException) -> str:
    """One short line without the remedy, for where tunecli has dealt with the error itself."""
    if not isinstance(error, TunecliError):
        return f"tunecli failed ({error!r:.200})"
    return str(error).partition("\n")[0].partition("; ")[0].partition(". ")[0][:300]
