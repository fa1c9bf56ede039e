"""Finds GPUs and their limits. Nothing here makes a context, so a tuner's parent may call it."""

from contextlib import suppress
from typing import Any

from tunecli.errors import DeviceError
from tunecli.targets.cuda.architectures import OLDEST_CAPABILITY, architecture_target
from tunecli.targets.cuda.driver import Driver, open_driver, unavailable, version_name
from tunecli.targets.target import CudaTarget

_NAME_BYTES = 256
_FIRST_DRIVER_TO_OVERLAP = 12_030


def visible_gpus() -> list[CudaTarget]:
    """Each GPU that this process may use, by its ordinal."""
    driver = open_driver()
    return [_read_gpu(driver, ordinal) for ordinal in range(driver.call("cuDeviceGetCount"))]


def detect_target(capability: int | None = None) -> CudaTarget:
    """The first GPU that kernels can be built for, or the first of one architecture."""
    gpus = visible_gpus()
    for gpu in gpus:
        if gpu.capability >= OLDEST_CAPABILITY and capability in (None, gpu.capability):
            return gpu
    raise _no_gpu(f"sm_{capability}" if capability else f"sm_{OLDEST_CAPABILITY} or newer", gpus)


def cuda_target(capability: int | None) -> CudaTarget:
    """The target that `cuda` or `cuda -arch=...` means here. Only the first needs a GPU."""
    if capability is None:
        return detect_target()
    try:
        return detect_target(capability)
    except DeviceError:
        return architecture_target(capability)


def matching_gpus(target: CudaTarget) -> list[int]:
    """The ordinals of the GPUs to time kernels on. They are all one model, so times compare."""
    gpus = visible_gpus()
    wanted = target if target.device else detect_target(target.capability)
    ordinals = [ordinal for ordinal, gpu in enumerate(gpus) if gpu == wanted]
    if not ordinals:
        raise _no_gpu(wanted.device, gpus)
    return ordinals


def gpu_that_runs(target: CudaTarget) -> int:
    """The ordinal of a GPU that can run the target's code: the same model, or else a later one."""
    gpus = visible_gpus()
    able = [ordinal for ordinal, gpu in enumerate(gpus) if gpu.capability >= target.capability]
    if not able:
        raise _no_gpu(f"sm_{target.capability} or newer", gpus)
    return min(
        able, key=lambda ordinal: (gpus[ordinal].device != target.device, gpus[ordinal].capability)
    )


def can_overlap(target: CudaTarget, ordinal: int) -> bool:
    """Whether a GPU is of the target's model, and can record programmatic launches in a graph."""
    return (
        target.may_overlap_launches
        and visible_gpus()[ordinal].device == target.device
        and open_driver().version >= _FIRST_DRIVER_TO_OVERLAP
    )


def gpu_identity(ordinal: int) -> str:
    """What names a GPU in every process, whatever ordinal each gives it."""
    driver = open_driver()
    return driver.call("cuDeviceGetUuid", driver.call("cuDeviceGet", ordinal)).bytes.hex()


def describe_gpus() -> dict[str, Any]:
    """The driver and the GPUs as plain data, empty where there are none."""
    description: dict[str, Any] = {"driver_version": None, "gpus": []}
    with suppress(DeviceError):
        driver = open_driver()
        description["driver_version"] = version_name(driver.version)
        description["gpus"] = [
            {
                "name": gpu.device,
                "capability": gpu.capability,
                "memory_bytes": driver.call("cuDeviceTotalMem", driver.call("cuDeviceGet", index)),
                "multiprocessors": gpu.multiprocessors,
            }
            for index, gpu in enumerate(visible_gpus())
        ]
    return description


def _no_gpu(wanted: str, gpus: list[CudaTarget]) -> DeviceError:
    found = ", ".join(f"{gpu.device} (sm_{gpu.capability})" for gpu in gpus) or "none"
    return unavailable(f"no visible GPU is {wanted}; this machine has: {found}")


def _read_gpu(driver: Driver, ordinal: int) -> CudaTarget:
    device = driver.call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        key = getattr(driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return driver.call("cuDeviceGetAttribute", key, device)

    name = driver.call("cuDeviceGetName", _NAME_BYTES, device)
    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    return CudaTarget(
        capability=10 * major + minor,
        device=name.partition(b"\0")[0].decode(errors="replace").strip(),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_block=attribute("MAX_THREADS_PER_BLOCK"),
        registers_per_block=attribute("MAX_REGISTERS_PER_BLOCK"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
    )
