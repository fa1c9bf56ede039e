"""Intel's AMX: eight tile registers, and the instructions that fill and multiply them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tunecli.ir.builder import Builder
from tunecli.ir.types import INDEX, Type
from tunecli.ir.values import Pointer, Value

SIDE = 16
"""Every tile is given this many rows, of this many 32-bit words."""
_TILES = 8

PRODUCTS = {"int8": ("amx-int8", "tdpbusd"), "bfloat16": ("amx-bf16", "tdpbf16ps")}
"""For each precision, the feature that it needs and its instruction."""


@dataclass(frozen=True)
class TileRegisters:
    """Tiles are named by number, and pitches count words."""

    k: Builder

    def zero(self, tile: int) -> None:
        self._instruction("tilezero", self._number(tile))

    def load(self, tile: int, source: Pointer, pitch: int) -> None:
        self._instruction("tileloadd64", self._number(tile), source, self._stride(pitch))

    def store(self, tile: int, destination: Pointer, pitch: int) -> None:
        self._instruction("tilestored64", self._number(tile), destination, self._stride(pitch))

    def multiply(self, precision: str, sums: int, left: int, right: int) -> None:
        """Add the product. The words are those of `dots`: in int8 the left ones are unsigned."""
        self._instruction(PRODUCTS[precision][1], *map(self._number, (sums, left, right)))

    def multiply_signed(self, sums: int, left: int, right: int) -> None:
        """Add the product of two tiles of signed bytes."""
        self._instruction("tdpbssd", *map(self._number, (sums, left, right)))

    def _instruction(self, name: str, *operands: Value | Pointer) -> None:
        self.k.call(f"llvm.x86.{name}", None, *operands)

    def _number(self, tile: int) -> Value:
        return self.k.constant(tile, Type("int8"))

    def _stride(self, pitch: int) -> Value:
        return self.k.constant(4 * pitch, INDEX)


@contextmanager
def tile_registers(k: Builder) -> Iterator[TileRegisters]:
    """Shape this thread's tiles, and release them after, so that switching threads stays cheap."""
    unused = (0,) * (16 - _TILES)
    # Palette 1, then each tile's bytes in a row as 16 bits, then each tile's rows.
    shapes = (1, *(0,) * 15, *(4 * SIDE, 0) * _TILES, *unused * 2, *(SIDE,) * _TILES, *unused)
    k.call("llvm.x86.ldtilecfg", None, k.table(shapes, "uint8"))
    yield TileRegisters(k)
    k.call("llvm.x86.tilerelease", None)
