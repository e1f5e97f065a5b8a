"""history.jsonl: the trainer's row for each step."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, TypeGuard

from ..files import Json


def finite(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and math.isfinite(value)


def history_of(folder: Path) -> tuple[list[Json], str]:
    """The rows as far as they can be read, and what is wrong with the rest."""
    rows: list[Json] = []
    try:
        for line in (folder / "history.jsonl").read_bytes().splitlines():
            row = json.loads(line)
            rows.append(row | {"_step": int(row["_step"])})
    except OSError:
        return rows, "there is no history.jsonl"
    except (ValueError, KeyError, TypeError):
        return rows, f"history.jsonl is damaged at line {len(rows) + 1}"
    return rows, ""


def last_row(folder: Path) -> Json:
    """Only the end of the file is read. What follows its last line break is still being written."""
    try:
        with open(folder / "history.jsonl", "rb") as history:
            history.seek(max(0, os.fstat(history.fileno()).st_size - 4096))
            return json.loads(history.read().split(b"\n")[-2])
    except (OSError, ValueError, IndexError):
        return {}
