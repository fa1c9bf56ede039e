"""The errors that a user can see. Each message names the cause and the remedy."""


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
