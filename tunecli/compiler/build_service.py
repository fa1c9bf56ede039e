"""The service of a worker that compiles. It imports little, so that the worker starts quickly."""

import math
from collections.abc import Callable, Sequence

from tunecli.measure.stages import StageBoard


class Compiler:
    def __init__(self, board: StageBoard, compile_module: Callable[[str], bytes]) -> None:
        self._board, self._compile_module = board, compile_module

    def compile(self, texts: Sequence[str]) -> list[bytes]:
        self._board.enter("compile", math.inf)
        return [self._compile_module(text) for text in texts]
