"""Which number formats a target multiplies quickly."""

from tunecli.ops.formats import FORMATS, formats_on
from tunecli.targets.cpu.dots import Dot, dots_for
from tunecli.targets.target import CpuTarget, Target


def paying_formats(target: Target, streams_weights: bool = False) -> tuple[str, ...]:
    """Those that the target can multiply faster than float32, or that have less to read.

    Blocks of over 4 bits pay only in a model that `streams_weights`, using each for a few rows.
    """

    def pays(name: str) -> bool:
        if FORMATS[name].kind == "blocks":
            return streams_weights or FORMATS[name].bits == 4
        dots = _dots(name, target, short_weights=True)
        return target.has_tensor_cores or any(dot.rate > 1 for dot in dots)

    return tuple(filter(pays, formats_on(target.device_type)))


def wants_short_weights(target: Target) -> bool:
    """Whether giving up one bit of an int8 weight makes its product faster."""
    return any(dot.short_weights for dot in _dots("int8", target, short_weights=True)[:1])


def rounding_pays(bits: int, target: Target) -> bool:
    """Whether int8 activations multiply weights in blocks faster than float32 ones do."""
    dots = _dots("int8", target, short_weights=bits == 4)
    return target.has_tensor_cores or any(dot.rate > 1 for dot in dots[:1])


def _dots(precision: str, target: Target, short_weights: bool) -> tuple[Dot, ...]:
    """The dot product instructions of a CPU's vectors, with the default first. A GPU has none."""
    return dots_for(precision, target, short_weights) if isinstance(target, CpuTarget) else ()
