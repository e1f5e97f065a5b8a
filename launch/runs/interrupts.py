"""Keep Ctrl-C, TERM and a dropped connection from falling between a job's start and its record."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Ctrl-C or TERM takes effect at the end, as a KeyboardInterrupt; a second one at once. A hangup has none."""
    interrupted = False

    def handle(number: int, _: object) -> None:
        nonlocal interrupted
        if number not in STOPPING:
            return
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True
        with contextlib.suppress(OSError):
            os.write(2, b"\nwaiting until the job has an id, to cancel it; press Ctrl-C again to leave now\n")

    before = {number: signal.signal(number, handle) for number in (*STOPPING, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if interrupted:
            raise KeyboardInterrupt
