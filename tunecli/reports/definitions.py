"""A config of a user's kernel, as a file for the user's own build."""

import msgspec

from tunecli.errors import LogError
from tunecli.ops.user_kernel import UserKernel
from tunecli.records.types import StoredConfig
from tunecli.reports.text import printable


def definitions_file(task: UserKernel, config: StoredConfig, target: str) -> dict[str, str]:
    """By the file's suffix: a header, or for a Python function its keywords as JSON."""
    if task.language == "python":
        return {".json": msgspec.json.format(msgspec.json.encode(task.values_of(config)).decode())}
    origin = "a replay" if task.language == "recorded" else f"{task.function} on {target}"
    notes = [f"Tuned by tunecli for {origin}.", task.compiler, " ".join(task.flags)]
    lines = [f"/* {printable(note).replace('*/', '* /')} */" for note in notes if note]
    for name, text in task.definitions(config).items():
        if not name.isidentifier() or not text.isprintable() or text.endswith("\\"):
            raise LogError(f"{name}={text!r} cannot be a macro")
        # So the kernel may include this file, and still be tuned again.
        lines += [f"#ifndef {name}", f"#define {name} {text}", "#endif"]
    return {".h": "\n".join(lines) + "\n"}
