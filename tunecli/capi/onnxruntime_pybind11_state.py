"""ONNX Runtime's names for the errors that tunecli raises in their place."""

from tunecli.errors import DeviceError, InputError, ModelError, TunecliError, UnsupportedError

Fail = RuntimeException = TunecliError
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoSuchFile = ModelError
NotImplemented = UnsupportedError
EPFail = DeviceError
