"""The launcher's one way to try something again."""

from __future__ import annotations

import time
from typing import Callable, TypeVar

Result = TypeVar("Result")


def retry(
    action: Callable[[], Result],
    errors: type[Exception],
    patience: float,
    pause: float,
    say: Callable[[], None] | None = None,
) -> Result:
    """Call `action` until it raises none of `errors`. After `patience` seconds, the last error is raised."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return action()
        except errors:
            if time.monotonic() >= deadline:
                raise
        if say:
            say()
        time.sleep(pause)
