"""AMX's instructions in portable code, put in place of the intrinsics that a kernel calls."""

from tunecli.targets.cpu.dots import dot_named
from tunecli.targets.cpu.kernel import CpuKernel

_PRODUCTS = {"tdpbusd": "int8", "tdpbssd": "int8", "tdpbf16ps": "bfloat16"}
_OTHERS = ("ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64")


def emulate_amx(monkeypatch):
    def call(k, callee, result, *operands):
        name = str(callee).removeprefix("llvm.x86.")
        if name in _PRODUCTS:
            return k.emulated_tiles.multiply(_PRODUCTS[name], *operands, signed=name == "tdpbssd")
        if name == "ldtilecfg":
            k.emulated_tiles = _Tiles(k)
        if name in _OTHERS:
            return getattr(k.emulated_tiles, name)(*operands)
        return super(CpuKernel, k).call(callee, result, *operands)

    monkeypatch.setattr(CpuKernel, "call", call, raising=False)


class _Tiles:
    """The tiles take their shapes from the configuration in memory, as the chip's do."""

    def __init__(self, k):
        self.k, self.words = k, k.local("int32", 8 * 16 * 16)

    def ldtilecfg(self, configuration):
        self.configuration = configuration

    def tilerelease(self):
        del self.k.emulated_tiles

    def tilezero(self, tile):
        with self.k.loop(16) as row:
            self.k.store(self._row(tile, row), self.k.vector([0] * 16, "int32"))

    def tileloadd64(self, tile, source, stride):
        k = self.k
        self.tilezero(tile)
        with k.loop(self._rows(tile)) as row:
            at = (source.as_dtype("uint8") + row * stride).as_dtype("int32")
            k.store(self._row(tile, row), k.load(at, 16, k.lane_mask(self._columns(tile), 16)))

    def tilestored64(self, tile, destination, stride):
        k = self.k
        with k.loop(self._rows(tile)) as row:
            at = (destination.as_dtype("uint8") + row * stride).as_dtype("int32")
            k.store(at, k.load(self._row(tile, row), 16), k.lane_mask(self._columns(tile), 16))

    def multiply(self, precision, sums, left, right, signed):
        k, dot = self.k, dot_named(precision, "portable")
        with k.loop(self._rows(sums)) as row, k.loop(self._columns(left)) as step:
            at = self._row(sums, row).as_dtype(dot.sums)
            word = k.broadcast(k.load(self._row(left, row) + step), 16)
            words = k.load(self._row(right, step), 16)
            k.store(at, dot.add(k, k.load(at, 16), word, words))
            if signed:
                # A byte whose top bit is set stands for 256 less.
                excess = dot.add(k, k.vector([0] * 16, "int32"), (word >> 7) & 0x01010101, words)
                k.store(at, k.load(at, 16) - excess * 256)

    def _row(self, tile, row):
        return self.words + (row + 16 * int(tile.text)) * 16

    def _rows(self, tile):
        k = self.k
        rows = k.cast(k.load(self.configuration + 48 + int(tile.text)), "int64")
        return k.select(k.load(self.configuration).eq(1), rows, 0)

    def _columns(self, tile):
        row_bytes = self.k.load(self.configuration.as_dtype("uint16") + 8 + int(tile.text), align=1)
        return self.k.cast(row_bytes, "int64") // 4
