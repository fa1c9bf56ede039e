"""The machine and the software that a result came from."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import psutil

from tunecli.errors import DeviceError
from tunecli.targets.compilers import compiler_version
from tunecli.targets.cpu.cores import allowed_cpus, cpu_quota, usable_cores
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cuda.devices import describe_gpus
from tunecli.targets.parse import target_text

# Named one by one: a prefix such as CUDA_ would also copy somebody's token into every log.
_SPEED_VARIABLES = (
    "CUDA_CACHE_DISABLE",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "GLIBC_TUNABLES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
    "LD_PRELOAD",
    "MALLOC_ARENA_MAX",
    "MKL_NUM_THREADS",
    "NUMPY_MADVISE_HUGEPAGE",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "OMP_PLACES",
    "OMP_PROC_BIND",
    "OMP_WAIT_POLICY",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_OPTIONAL_PACKAGES = ("cuda-bindings", "dask", "distributed", "onnxruntime")
_PACKAGE = Path(__file__).resolve().parents[1]


def describe_machine(languages: Iterable[str] = ()) -> dict[str, Any]:
    """Plain data, with null for what cannot be found out. `languages` adds their compilers."""
    host = host_target()
    compilers = {language: _compiler(language) for language in languages}
    return {
        "tunecli": {"version": tunecli_version(), "commit": tunecli_commit()},
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "os": platform.platform(),
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        **({"compilers": compilers} if compilers else {}),
        "dependencies": _dependencies(),
        "target": target_text(host),
        "cpu": {
            "model": _cpu_model() or host.cpu,
            "name": host.cpu,
            "triple": host.triple,
            "features": list(host.features),
            "caches": {
                "l1_bytes": host.l1_bytes,
                "l2_bytes": host.l2_bytes,
                "l3_bytes": host.l3_bytes,
            },
            "logical_cpus": os.cpu_count(),
            "allowed_cpus": len(allowed_cpus()),
            "quota_cores": cpu_quota(),
            "usable_cores": usable_cores(),
        },
        "memory_bytes": psutil.virtual_memory().total,
        "cuda": describe_gpus(),
        "environment_variables": {
            name: os.environ[name] for name in _SPEED_VARIABLES if name in os.environ
        },
    }


def tunecli_version() -> str:
    return _version("tunecli") or "unknown"


def tunecli_commit() -> str | None:
    """From the checkout that is running, the wheel's build, or the git URL that was installed."""
    if (_PACKAGE.parent / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command, cwd=_PACKAGE, capture_output=True, text=True, timeout=5, check=True
            ).stdout.strip()
    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        distribution = metadata.distribution("tunecli")
        if built := distribution.read_text("extra_metadata/commit"):
            return built.strip()
        return json.loads(distribution.read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    return None


def _compiler(language: str) -> str | None:
    with suppress(DeviceError):
        return compiler_version(language)
    return None


def _dependencies() -> dict[str, str]:
    names = set(_OPTIONAL_PACKAGES)
    with suppress(metadata.PackageNotFoundError):
        required = [line for line in metadata.requires("tunecli") or [] if "extra ==" not in line]
        names.update(re.split(r"[^\w.-]", line)[0] for line in required)
    return {name: version for name in sorted(names) if (version := _version(name))}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cpu_model() -> str | None:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1].strip()
    return None
