"""Times and quantities as people write and read them."""

import math
import re

from tunecli.errors import UsageError

ABSENT = "-"
"""Stands for a figure that does not exist."""

_UNIT_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("ms msec", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for spelling in spellings.split()
}
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)\s*")


def parse_duration(text: str) -> float:
    """The seconds in `90`, `90s`, `1.5 min` or `1h30m`."""
    spelt = text.strip().lower()
    total, position = 0.0, 0
    while part := _DURATION_PART.match(spelt, position):
        # Only a lone number may go without a unit: `1h30` could mean minutes or seconds.
        unit = part[2] or ("s" if part[0] == spelt else "")
        if unit not in _UNIT_SECONDS:
            break
        total += float(part[1]) * _UNIT_SECONDS[unit]
        position = part.end()
    if position < len(spelt) or total <= 0:
        raise UsageError(
            f"{text[:40]!r} is not a duration; give a positive time such as 90s, 10m, 2h or 1h30m"
        )
    return total


def format_time(seconds: float | None) -> str:
    """A kernel's or a model's time, to three figures: `312 us`, `1.25 ms`."""
    if seconds is None or not math.isfinite(seconds):
        return ABSENT
    if not seconds:
        return "0 s"
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{format_figure(seconds * scale)} {unit}"
    return f"{format_figure(seconds)} s"


def format_duration(seconds: float | None) -> str:
    """Wall-clock time: `4.2s`, `3m05s`, `1h20m`. `parse_duration` reads it."""
    if seconds is None or not math.isfinite(seconds):
        return ABSENT
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_figure(value: float | None) -> str:
    """A number to three figures, without an exponent where it is of an everyday size."""
    if value is None or not math.isfinite(value):
        return ABSENT
    if abs(value) >= 1e9:
        return f"{value:.2e}"
    return f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


def format_ratio(ratio: float | None) -> str:
    """A speed-up: `1.25x`."""
    return ABSENT if ratio is None or not math.isfinite(ratio) else f"{format_figure(ratio)}x"


def format_share(share: float | None) -> str:
    """A fraction as a percentage."""
    if share is None or not math.isfinite(share):
        return ABSENT
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:.0%}"


def format_error(error: float | None) -> str:
    """A model's relative error, to two figures or more: `0.032%`, `1%`, `17%`."""
    if error is None or not math.isfinite(error):
        return ABSENT
    rounded = float(f"{100 * error:.{2 if error < 0.01 else 3}g}")
    return f"{rounded:g}%"


def format_divergence(nats: float | None) -> str:
    """To two figures: `0.034`, `0.00012`."""
    if nats is None or not math.isfinite(nats):
        return ABSENT
    return f"{float(f'{nats:.2g}'):g}"


def format_bytes(count: float) -> str:
    """A size in binary units: `48 KiB`, `1.25 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def counted(count: int, noun: str) -> str:
    """`1 trial`, `1,200 trials`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
