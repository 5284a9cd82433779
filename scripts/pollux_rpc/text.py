"""Text for a terminal: names made harmless, quantities and columns."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Container, Sequence


def can_show(text: str) -> bool:
    try:
        text.encode(sys.stdout.encoding)
    except UnicodeEncodeError:
        return False
    return True


def plain(name: object) -> str:
    """Spells out whatever a terminal would obey, or could not show."""
    text = str(name)
    if text.isprintable() and can_show(text):
        return text
    return "".join(c if c.isprintable() and can_show(c) else ascii(c)[1:-1] for c in text)


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def shorten(text: str, room: int) -> str:
    """Cuts the front, since long names mostly differ at their ends."""
    if width(text) <= room:
        return text
    text = text[-room:]
    while text and width(text) > room - 2:
        text = text[1:]
    return ".." + text


def scaled(value: float, step: int, units: Sequence[str]) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= step
    digits = 0 if value >= 99.95 or value == int(value) else 1
    return f"{value:.{digits}f}{unit}"


def count(value: float) -> str:
    return scaled(value, 1000, ["", "k", "M", "G"])


def size(byte_count: float) -> str:
    return scaled(byte_count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def duration(seconds: float) -> str:
    return scaled(seconds * 1e6, 1000, ["us", "ms", "s"])


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """Columns are set to the right, but for those in `left`."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - width(cell))
        return cell + padding if index in left else padding + cell

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]
