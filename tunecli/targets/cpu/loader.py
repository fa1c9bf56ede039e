"""Object code loaded into this process."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import llvmlite.binding as llvm

from tunecli.targets.cpu.compile import initialise_llvm
from tunecli.targets.cpu.system import amx_permitted
from tunecli.targets.forks import no_fork


class LoadedCode:
    """Loaded through ORC, which raises RuntimeError on an unresolved symbol where MCJIT crashes.

    The code is unloaded by `close`, or when it is collected.
    """

    def __init__(
        self,
        objects: Sequence[bytes],
        symbols: Iterable[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        for symbol, address in (imports or {}).items():
            builder.import_symbol(symbol, address)
        with no_fork, ExitStack() as loaded:
            initialise_llvm()
            amx_permitted()
            # A JIT never frees the tables of a library that it unloads, so each has its own. The
            # default linker aborts the process when code and constants land over 2 GiB apart.
            jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            loaded.enter_context(jit)
            self._tracker = loaded.enter_context(builder.link(jit, "tunecli"))
            self.close = weakref.finalize(self, loaded.pop_all().close)
        # Daemon threads may still be running the code when the interpreter exits.
        self.close.atexit = False

    def __getitem__(self, symbol: str) -> int:
        """An exported symbol's address."""
        return self._tracker[symbol]
