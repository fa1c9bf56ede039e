"""The compilers that build users' own kernels."""

import os
import shlex
import subprocess

from tunecli.errors import DeviceError

COMPILED_LANGUAGES = ("c", "c++", "cuda")
_COMMANDS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}
_ANSWER_S = 30


def compiler_command(language: str) -> list[str]:
    variable, usual = _COMMANDS[language]
    return shlex.split(os.environ.get(variable, "")) or [usual]


def compiler_version(language: str) -> str:
    """The compiler's name and release. Raises DeviceError where there is none."""
    if language == "cuda":
        from tunecli.targets.cuda.nvrtc import nvrtc_version

        return nvrtc_version()
    variable, usual = _COMMANDS[language]
    try:
        command = compiler_command(language)
        said = subprocess.run(
            [*command, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_S,
            check=True,
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise DeviceError(
            f"cannot run the {language.upper()} compiler {os.environ.get(variable) or usual!r}: "
            f"{cause}; install GCC or Clang, or name a compiler in the variable {variable}"
        ) from error
    # Flags in the variable change the code as much as a release does.
    flags = [word for word in command[1:] if word.startswith("-")]
    return " ".join([said.strip().partition("\n")[0] or command[0], *flags])
