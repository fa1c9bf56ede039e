"""The user's own kernel that a run tuned."""

from contextlib import suppress

import msgspec

from tunecli.ops.user_kernel import UserKernel
from tunecli.records.types import Run


def kernel_of(run: Run) -> UserKernel | None:
    """None for any other workload, and for a definition that is damaged."""
    if len(run.tasks) == 1 and run.tasks[0].definition.get("kind") == UserKernel.kind:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(run.tasks[0].definition, UserKernel)
    return None


def is_replay(run: Run) -> bool:
    return (task := kernel_of(run)) is not None and task.language == "recorded"
