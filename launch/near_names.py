"""Suggest the path that a mistyped one was meant to be."""

from __future__ import annotations

import difflib
import os
from pathlib import Path

LIKENESS = 0.75  # difflib's ratio; its default of 0.6 takes `train` for `brain.py`


def near_entry(folder: Path, name: str) -> str | None:
    try:
        entries = {entry.lower(): entry for entry in sorted(os.listdir(folder))}
    except OSError:
        return None
    stems = {os.path.splitext(entry)[0]: real for entry, real in entries.items()}
    close = difflib.get_close_matches(name.lower(), entries, n=1, cutoff=LIKENESS)
    if not close:  # in a short name, two swapped letters fall below that ratio
        close = [entry for entry in entries if sorted(entry) == sorted(name.lower())]
    return entries[close[0]] if close else stems.get(name.lower())


def near_path(given: str | Path) -> Path | None:
    """A path that exists, and differs by a slip in any of its parts. None if the given one exists."""
    path = Path(os.path.expanduser(given))
    if "://" in str(given) or os.path.exists(path):
        return None
    found = Path()
    for part in path.parts:
        entry = part if os.path.exists(found / part) else near_entry(found, part)
        if not entry:
            return None
        found /= entry
    return found if os.path.exists(found) else None


def hint(given: str | Path) -> str:
    """To follow the name of a path that is missing; empty if nothing is near."""
    near = near_path(given)
    return f" (did you mean {near}?)" if near else ""
