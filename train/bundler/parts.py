"""A bundle's text: its parts, and what can be read back from them."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from pathlib import Path

from bundler.files import read_code

HEADING = re.compile(r"^# ==== (\w+): (.+), from line (\d+) ====\n", re.MULTILINE)  # as origins.py reads them
PLACE = re.compile(r"^__file__ = take_place_*\((.+)\)$", re.MULTILINE)
HARNESS_DIGEST = "# SHA-256 of the harness above: "
SEAL = "# The trainer is the shipped one. SHA-256 of all above: "
SET_ASIDE = "#> "  # before each line of an import that the bundle has made needless


def part(kind: str, name: str, first_line: int, lines: Sequence[str], padding: str = "\n\n") -> str:
    return f"# ==== {kind}: {name}, from line {first_line} ====\n" + "".join(f"{line}\n" for line in lines) + padding


def trainer_within(bundle: str) -> str:
    """The trainer's own text, as it was before it was bundled, with any edits since."""
    pieces = HEADING.split(re.sub(rf"(?m)^{SEAL}.*\n?", "", bundle))[1:]
    own = "".join(text for kind, text in zip(pieces[::4], pieces[3::4], strict=True) if kind == "trainer")
    return re.sub(rf"(?m)^(?:[ \t]*(?:pass|\w+ = \w+)(?:; \w+ = \w+)*  )?{SET_ASIDE}", "", own)


def place_in(bundle: str) -> str:
    found = PLACE.search(bundle)
    return ast.literal_eval(found[1]) if found else ""


def place_of(trainer: Path) -> str:
    """Where a trainer lay among the modules that it imports, as an absolute path; empty if a bundle has no place."""
    text = read_code(trainer)
    if not HEADING.search(text):
        return str(trainer.absolute())
    place = place_in(text)
    candidates = [folder / place for folder in trainer.absolute().parents[:3]] if place else []  # as take_place looks
    return next((str(path) for path in candidates if path.parent.is_dir()), "")


def has_program(trainer: Path, program: str) -> bool:
    return any(found[2] == f"train/programs/{program}.py" for found in HEADING.finditer(read_code(trainer)))
