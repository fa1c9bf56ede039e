"""Calls into NVIDIA's driver through cuda-bindings 12 or 13, with every result checked."""

from functools import cache
from importlib import import_module
from typing import Any

from tunecli.errors import DeviceError

WITHOUT_A_GPU = (
    "To build and check kernels without a GPU, "
    'run tune with --target "cuda -arch=sm_90" --no-measure'
)
_OLDEST_DRIVER = 12_000
# From version 13 on, the bindings time events through an entry point that came with CUDA 12.8.
_OLDEST_DRIVER_FOR_BINDINGS_13 = 12_080


class CudaError(DeviceError):
    """A driver call that failed. After a fault, every later call in the process fails too."""

    def __init__(self, function: str, code: str, detail: str) -> None:
        super().__init__(function, code, detail)
        self.code = code
        """The driver's name for the result, such as CUDA_ERROR_OUT_OF_MEMORY."""

    def __str__(self) -> str:
        return "{} failed with {}: {}".format(*self.args)


class Driver:
    """The initialised driver. Having one does not make a context."""

    def __init__(self, api: Any) -> None:
        self.api = api
        """The module `cuda.bindings.driver`, for its enumerations."""

    def call(self, function: str, *arguments: object) -> Any:
        """The function's one output, a tuple where it has several, or None."""
        result, *outputs = getattr(self.api, function)(*arguments)
        if result != self.api.CUresult.CUDA_SUCCESS:
            _, text = self.api.cuGetErrorString(result)
            raise CudaError(function, result.name, (text or b"no description").decode())
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    @property
    def version(self) -> int:
        """12080 for a driver that supports CUDA 12.8."""
        return self.call("cuDriverGetVersion")


def version_name(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def unavailable(cause: str) -> DeviceError:
    return DeviceError(f"{cause}. {WITHOUT_A_GPU}")


@cache
def open_driver() -> Driver:
    """Raises DeviceError naming what is missing: the extra, the driver or a GPU."""
    try:
        driver = Driver(import_module("cuda.bindings.driver"))
    except ImportError as error:
        raise unavailable(
            "the cuda extra (cuda-bindings) is not installed; run: pip install 'tunecli[cuda]'"
        ) from error
    try:
        version = driver.version
        driver.call("cuInit", 0)
    except (RuntimeError, OSError) as error:
        # The bindings open the driver's library at their first call.
        raise unavailable(
            "no NVIDIA driver of release 525 or newer was found (libcuda.so.1); install one, "
            "or start the container with access to the GPU"
        ) from error
    except CudaError as error:
        if error.code == "CUDA_ERROR_NO_DEVICE":
            cause = "no GPU is visible to the NVIDIA driver; check CUDA_VISIBLE_DEVICES"
        else:
            cause = f"the NVIDIA driver does not start ({error}); see what nvidia-smi says"
        raise unavailable(cause) from error

    supports = f"the NVIDIA driver supports only CUDA {version_name(version)}"
    if version < _OLDEST_DRIVER:
        raise unavailable(f"{supports}; update it to release 525 or newer")
    if driver.api.CUDA_VERSION >= 13_000 and version < _OLDEST_DRIVER_FOR_BINDINGS_13:
        raise unavailable(f"{supports}; update it, or run: pip install 'cuda-bindings<13'")
    return driver
