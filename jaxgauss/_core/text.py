"""What is shown in a terminal: tables of estimates, and progress."""

from typing import Any

import numpy as np
from tqdm import tqdm

_SECONDS_BEFORE_BAR = 2.0


def progress_bar(title: str, shown: bool) -> tqdm:
    """A count of steps that appears only in a long run."""
    return tqdm(desc=title, unit=" steps", delay=_SECONDS_BEFORE_BAR, disable=not shown, leave=False)


def printable(label: Any) -> str:
    """A user's label, with no control characters."""
    return str(label) if str(label).isprintable() else repr(label)


def table(rows: list[list[str]]) -> list[str]:
    """Lines in which the first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def digits(value: float, error: float) -> str:
    """At least four digits, and as many more as the standard error makes meaningful."""
    known = int(np.log10(abs(value) / error)) + 2 if value and 0 < error < np.inf else 0
    return f"{value:.{min(max(known, 4), 15)}g}"
