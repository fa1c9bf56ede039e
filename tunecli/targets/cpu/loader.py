"""Object code loaded into this process."""

import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tunecli.targets.cpu.compile import initialise_llvm

_numbers = itertools.count()
_linking = threading.Lock()


@cache
def _jit() -> Any:
    initialise_llvm()
    return llvm.create_lljit_compiler(suppress_errors=True)


class LoadedCode:
    """Loaded through ORC, which raises RuntimeError on an unresolved symbol where MCJIT crashes.

    The code is unloaded by `close`, or when the library is collected.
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
        with _linking:
            self._tracker = builder.link(_jit(), f"tunecli{next(_numbers)}")

    def __getitem__(self, symbol: str) -> int:
        """An exported symbol's address."""
        return self._tracker[symbol]

    def close(self) -> None:
        self._tracker.close()
