"""Divisibility and magnitude of sizes that may be open."""

import math
from functools import lru_cache

from tunecli.sizes import Size, Symbolic, substitute, symbols_in, terms_of

_LEAST_ROUGH_SIZE = 256


def rough(size: Size) -> int:
    """A size with no symbol small, so that strides have the order and sign that they run with."""
    return _rough(size) if isinstance(size, Symbolic) else size


@lru_cache(maxsize=4096)
def _rough(size: Size) -> int:
    values = {one.name: max(one.typical, _LEAST_ROUGH_SIZE) for one in symbols_in(size)}
    return substitute(size, values)


@lru_cache(maxsize=1 << 14)
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the division leaves nothing over at any size."""
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None


@lru_cache(maxsize=1 << 14)
def divided(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and what is left. Open terms that the divisor does not divide are left whole."""
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient, 0
    quotient = 0
    for multiple, factors in terms_of(dividend):
        if factors:
            quotient += exact_quotient(Symbolic(((multiple, factors),)), divisor) or 0
        elif not isinstance(divisor, Symbolic):
            quotient += multiple // divisor
    return quotient, dividend - quotient * divisor


def common_factor(multiple: Size, divisor: Size) -> Size:
    """A positive size that divides both. It is the greatest where both are fixed."""
    if exact_quotient(divisor, multiple) is not None:
        return multiple if rough(multiple) > 0 else -multiple
    return math.gcd(*(by for by, _ in (*terms_of(multiple), *terms_of(divisor))))
