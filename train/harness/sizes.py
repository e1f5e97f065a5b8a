"""Whole-number arithmetic."""

from __future__ import annotations


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_size(rows: int, most: int) -> int:
    """The size of the fewest equal micro-batches that hold these rows."""
    count = ceil_div(rows, most)
    return ceil_div(rows, count)
