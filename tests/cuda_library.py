"""Puts the driver's double behind a `libcuda.so.1`, so that NVIDIA's own bindings call it.

This is for a whole process: `environment` has every Python that it starts call `install` first.
"""

import ctypes
import os
import subprocess
from pathlib import Path

from tests.cuda_double import Card, Driver, recording_sources
from tunecli.schedules.cuda import render

# The bindings ask for every other function through this one.
SOURCE = """
#include <string.h>
void *(*look_up)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? look_up(name) : (void *)cuGetProcAddress_v2;
    if (status) *status = !*function;
    return 0;
}
"""
TYPES = {"i": ctypes.c_int, "w": ctypes.c_uint64, "f": ctypes.c_float, "s": ctypes.c_char_p}
# Each function's parameters as cuda.h declares them: an int, a 64-bit word, a float or a string.
# A capital is a pointer to an output.
# fmt: off
SIGNATURES = {
    "cuInit": "i", "cuDriverGetVersion": "I", "cuDeviceGetCount": "I", "cuDeviceGet": "Ii",
    "cuDeviceGetName": "Sii", "cuDeviceTotalMem": "Wi", "cuDeviceGetAttribute": "Iii",
    "cuDeviceGetUuid": "Si", "cuDevicePrimaryCtxRetain": "Wi", "cuDevicePrimaryCtxRelease": "i",
    "cuCtxPushCurrent": "w", "cuCtxPopCurrent": "W", "cuMemAlloc": "Ww", "cuMemFree": "w",
    "cuMemAllocHost": "Ww", "cuMemFreeHost": "w",
    "cuMemcpyHtoDAsync": "wwww", "cuMemcpyDtoHAsync": "wwww", "cuMemcpyDtoDAsync": "wwww",
    "cuMemsetD8Async": "wiww", "cuModuleLoadDataEx": "Wwiww", "cuModuleUnload": "w",
    "cuModuleGetFunction": "Wws", "cuFuncGetAttribute": "Iiw", "cuFuncSetAttribute": "wii",
    "cuLaunchKernel": "wiiiiiiiwww", "cuStreamCreate": "Wi", "cuStreamDestroy": "w",
    "cuStreamSynchronize": "w", "cuStreamBeginCapture": "wi", "cuStreamEndCapture": "wW",
    "cuGraphInstantiateWithFlags": "Www", "cuGraphLaunch": "ww", "cuGraphDestroy": "w",
    "cuGraphExecDestroy": "w", "cuEventCreate": "Wi", "cuEventDestroy": "w",
    "cuEventRecordWithFlags": "wwi", "cuLaunchKernelEx": "wwww", "cuMemcpy2DAsync": "ww",
    "cuEventRecord": "ww", "cuEventElapsedTime": "Fww", "cuGetErrorString": "iW",
}
# fmt: on
DESCRIPTION = ctypes.create_string_buffer(b"the double refused")
_kept = []
installed = None


def _structure(*fields):
    """From pairs of a type and the names that have it."""
    pairs = [(name, kind) for kind, names in fields for name in names.split()]
    return type("Structure", (ctypes.Structure,), {"_fields_": pairs})


_WORD, _INT = ctypes.c_uint64, ctypes.c_int
_VALUE = _structure((_INT, "programmaticStreamSerializationAllowed"), (_INT * 15, "rest"))
_ATTRIBUTE = _structure((_INT, "id padding"), (_VALUE, "value"))
# The first parameter of each of these points to a structure, laid out as in cuda.h.
STRUCTURES = {
    "cuLaunchKernelEx": _structure(
        (_INT, "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes"),
        (_WORD, "hStream"),
        (ctypes.POINTER(_ATTRIBUTE), "attrs"),
        (_INT, "numAttrs"),
    ),
    "cuMemcpy2DAsync": _structure(
        (_WORD, "srcXInBytes srcY"),
        (_INT, "srcMemoryType"),
        (_WORD, "srcHost srcDevice srcArray srcPitch dstXInBytes dstY"),
        (_INT, "dstMemoryType"),
        (_WORD, "dstHost dstDevice dstArray dstPitch WidthInBytes Height"),
    ),
}


def environment(folder, gpus):
    """Builds the library in a folder, where each process then lists the contexts that it made."""
    (folder / "cuda.c").write_text(SOURCE)
    build = "cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 cuda.c"
    subprocess.run(build.split(), cwd=folder, check=True)
    (folder / "sitecustomize.py").write_text(
        f"from tests.cuda_library import install\ninstall({str(folder)!r}, {gpus})\n"
    )
    paths = [folder, Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}


class ListingDriver(Driver):
    def cuDevicePrimaryCtxRetain(self, device):
        (self.sources / f"context-{os.getpid()}-{device}").touch()
        return super().cuDevicePrimaryCtxRetain(device)


def install(folder, gpus):
    global installed
    installed = driver = ListingDriver(folder, [Card(capability=90)] * gpus, version=13_000)
    # A tuner's graphs only repeat a kernel that has already been checked.
    driver.emulates_graphs = False
    render._emitted = recording_sources(folder)
    functions = {name.encode(): _function(driver, name) for name in SIGNATURES}

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def look_up(name):
        return ctypes.cast(functions.get(name), ctypes.c_void_p).value

    library = ctypes.CDLL(str(Path(folder, "libcuda.so.1")))
    ctypes.c_void_p.in_dll(library, "look_up").value = ctypes.cast(look_up, ctypes.c_void_p).value
    _kept.append(look_up)


def _function(driver, name):
    letters = SIGNATURES[name]

    @ctypes.CFUNCTYPE(ctypes.c_int, *(TYPES.get(letter, ctypes.c_uint64) for letter in letters))
    def function(*arguments):
        pairs = list(zip(letters, arguments, strict=True))
        inputs = [value for letter, value in pairs if letter.islower()]
        if name in STRUCTURES:
            inputs[0] = STRUCTURES[name].from_address(inputs[0])
        if name == "cuModuleLoadDataEx":
            count, options, values = inputs[1:]
            inputs[2] = list((ctypes.c_int * count).from_address(options))
            inputs[3] = list((ctypes.c_uint64 * count).from_address(values))
        if name == "cuGetErrorString":
            result, output = 0, ctypes.addressof(DESCRIPTION)
        else:
            result, output = driver.call(
                name.replace("InstantiateWithFlags", "Instantiate"), *inputs
            )
        for letter, address in pairs:
            if letter == "S" and not result:
                text = getattr(output, "bytes", output)
                ctypes.memmove(address, text, len(text))
            elif letter.isupper() and not result:
                TYPES[letter.lower()].from_address(address).value = output
        return result

    return function
