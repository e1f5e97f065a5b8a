"""Tell an edited copy of train_gpt.py from any other program that TRAINER may name."""

from __future__ import annotations

import os
import re
from pathlib import Path

# What the launcher relies on, in every release. Another program might start to train as soon as it is imported.
MARKS = (rb"^FORMAT_VERSION\b", rb"^def parse_config\(", rb"^def launch\(", rb"^class Trainer\b")


def is_copy(trainer: str) -> bool:
    path = os.path.expanduser(trainer)
    if not os.path.isfile(path):
        return False
    source = Path(path).read_bytes()
    return all(re.search(mark, source, re.MULTILINE) for mark in MARKS)


def is_of_first_release(trainer: str) -> bool:
    return bool(re.search(rb"^FORMAT_VERSION = 1\b", Path(trainer).expanduser().read_bytes(), re.MULTILINE))
