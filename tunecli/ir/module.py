"""Functions gathered into the text of one LLVM module."""

from tunecli.ir.builder import Builder
from tunecli.ir.values import Value


class Module:
    def __init__(self) -> None:
        self._declarations: dict[str, str] = {}
        self._functions: dict[str, str] = {}

    def add(self, name: str, header: str, body: Builder, result: Value | None = None) -> None:
        """Define a function. `header` is what stands between `define` and the brace."""
        for symbol, text in body.declarations.items():
            if self._declarations.setdefault(symbol, text) != text:
                raise TypeError(f"{symbol} is declared in two ways in one module")
        self._functions[name] = body.define(header, result)

    @property
    def text(self) -> str:
        outside = (text for name, text in self._declarations.items() if name not in self._functions)
        return "\n".join([*outside, *self._functions.values()])
