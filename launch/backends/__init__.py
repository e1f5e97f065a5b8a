"""Where a job runs. base.py says what a backend does, and each has a module or a folder here."""

from __future__ import annotations

import importlib

from .base import Backend


def backend(name: str) -> Backend:
    """Only those that are used are imported."""
    return importlib.import_module(f"{__name__}.{name}").BACKEND
