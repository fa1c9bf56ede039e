"""Building a C or C++ kernel into a shared library with one entry point.

The entry point is compiled with the kernel. So the compiler itself converts the scalars, and the
kernel may be static, mangled or an instance of a template.
"""

import os
import re
import subprocess
from pathlib import Path

from tunecli.errors import BuildError
from tunecli.ops.user_kernel import Argument, UserKernel
from tunecli.schedules.backend import Binary
from tunecli.schedules.template import Config
from tunecli.targets.compilers import compiler_command
from tunecli.targets.cpu.host import host_target
from tunecli.targets.target import CpuTarget

ENTRY_POINT = "tunecli_call"
"""It takes the arguments' addresses, `clock_gettime`, a clock, and room for two readings."""
C_TYPES = {
    "bool": "unsigned char",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "_Float16",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}
# Visible, the statics of C++'s inline functions would be shared by all the loaded candidates.
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-pipe")
_REDEFINED = re.compile(r"""(?m)^(.*): warning: ["'](\w+)["'] (?:macro )?redefined""")
"""GCC has no flag that makes this one warning an error."""
_CALLER = """\
#include "{source}"
#line 1 "the call of {function}"
#ifdef __cplusplus
struct tunecli_pointer {{
    void *tunecli_address;
    explicit tunecli_pointer(void *tunecli_given) : tunecli_address(tunecli_given) {{}}
    template <class tunecli_type> operator tunecli_type *() const {{
        return static_cast<tunecli_type *>(tunecli_address);
    }}
}};
extern "C"
#else
#define tunecli_pointer(tunecli_given) tunecli_given
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#pragma GCC diagnostic error "-Wint-conversion"
#endif
__attribute__((visibility("default"))) {signature};
{signature} {{
    (void)tunecli_places;
    tunecli_read(tunecli_clock, tunecli_start);
    {function}({arguments});
    tunecli_read(tunecli_clock, tunecli_end);
}}
"""
_SIGNATURE = (
    f"void {ENTRY_POINT}(void **tunecli_places, int (*tunecli_read)(int, void *), "
    "int tunecli_clock, void *tunecli_start, void *tunecli_end)"
)


class CBuilder:
    """`source` lies in a scratch folder of this process's own."""

    def __init__(self, task: UserKernel, source: Path, target: CpuTarget) -> None:
        self._task, self._folder = task, source.parent
        caller = source.with_name(f"{ENTRY_POINT}.{'c' if task.language == 'c' else 'cpp'}")
        text = _CALLER.format(
            source=source.name,
            function=task.function,
            signature=_SIGNATURE,
            arguments=", ".join(map(_passed, range(len(task.arguments)), task.arguments)),
        )
        caller.write_bytes(os.fsencode(text))
        self._library = source.with_name(f"{ENTRY_POINT}.so")
        # The user's flags come last, where they override these and where libraries belong.
        self._command = [
            *compiler_command(task.language),
            *("-O3", _chip_flag(target), *_LIBRARY_FLAGS),
            *(caller.name, "-o", self._library.name, *task.flags, "-lm"),
        ]

    def build(self, config: Config) -> Binary:
        macros = [f"-D{name}={text}" for name, text in self._task.definitions(config).items()]
        self._library.unlink(missing_ok=True)
        compiler = subprocess.run(
            [*self._command, *macros],
            cwd=self._folder,
            # A compiler that is killed cannot clear its temporary files away.
            env={**os.environ, "TMPDIR": str(self._folder), "LC_ALL": "C"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if compiler.returncode:
            status = f"the compiler ended with status {compiler.returncode}"
            raise BuildError.quoting(compiler.stdout or status)
        for place, name in _REDEFINED.findall(compiler.stdout):
            if name in self._task.definitions(config):
                raise BuildError(
                    f"{place} defines {name} itself, so this config would not get its own value; "
                    f"put the definition under #ifndef {name}"
                )
        return Binary(self._library.read_bytes(), None)


def _passed(place: int, argument: Argument) -> str:
    if argument.kind == "array":
        return f"tunecli_pointer(tunecli_places[{place}])"
    return f"*({C_TYPES[argument.dtype]} *)tunecli_places[{place}]"


def _chip_flag(target: CpuTarget) -> str:
    """The compiler may be too old to know this machine's chip by its name."""
    chip = "native" if target.cpu == host_target().cpu else target.cpu
    return f"-march={chip}" if target.architecture == "x86_64" else f"-mcpu={chip}"
