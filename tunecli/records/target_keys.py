"""The key that keeps one target's results from another's."""

import hashlib
import re

from tunecli.errors import LogError
from tunecli.records.types import Run
from tunecli.targets.codec import decode_target
from tunecli.targets.cpu.features import identifying_features
from tunecli.targets.target import CpuTarget, Target


def run_target(run: Run) -> Target:
    try:
        return decode_target(run.hardware)
    except ValueError as error:
        raise LogError(
            f"the log of {run.options.workload} does not say what it was measured on ({error}); "
            "restore its first line, or tune again"
        ) from error


def chip_key(target: Target) -> str:
    """Equal for the same chip with the same instruction sets, and safe in a file's name."""
    if isinstance(target, CpuTarget):
        listed = ",".join(sorted(identifying_features(target)))
        features = hashlib.sha256(listed.encode()).hexdigest()[:8]
        words = f"{target.kind} {target.architecture} {target.cpu} {features}"
    else:
        words = f"{target.kind} sm_{target.capability} {target.device}"
    return "-".join(re.findall(r"[a-z0-9_]+", words.lower()))


def target_key(target: Target) -> str:
    """Equal where one target's timings hold for the other."""
    threads = f"-{target.host_threads}t" if target.host_threads else ""
    return chip_key(target) + threads


def is_for(run: Run, target: Target) -> bool:
    return target_key(run_target(run)) == target_key(target)
