"""ONNX Runtime's names for the errors that tunecli raises in their place, and for a binding."""

from tunecli.errors import DeviceError, InputError, ModelError, TunecliError, UnsupportedError
from tunecli.session.values import IOBinding

SessionIOBinding = IOBinding
Fail = RuntimeException = TunecliError
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoSuchFile = ModelError
NotImplemented = UnsupportedError
EPFail = DeviceError
