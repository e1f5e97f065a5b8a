"""Tell shipped code from edited code, which must pass the self-check.

`python train stamp` gives an edited trainer a new version, so that `merge` can bring the edit to copies of it.
`python train seal` is for a change that has passed all the tests and is to be shipped: it is then checked no more.
"""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

from bundler.files import FOR_TRAINERS, SHIPPED_TRAINER, SHIPPED_TRAINERS, TRAIN, digest_of, read_code

STAMP = re.compile(r"^# Version: (\w*)\n", re.MULTILINE)
# `seal` writes these two.
HARNESS_VERSION = "7b9712631adc"  # of harness/, addons/ and programs/
TRAINER_VERSIONS = "cae8cfcb1593 70213a44b822"


def version_of(text: str) -> str:
    """What the stamp of a shipped trainer with this text would be."""
    return digest_of(STAMP.sub("", text))[:12]


def stamp_in(text: str) -> str:
    found = STAMP.search(text)
    return found[1] if found else ""


def origin_of(text: str) -> Path:
    """The shipped trainer that this text is, or is a copy of. Only train_gpt.py has no line that says so."""
    for trainer in SHIPPED_TRAINERS:
        if re.search(rf"(?m)^# Origin: {re.escape(trainer.name)}\s*$", text):
            return trainer
    return SHIPPED_TRAINER


def harness_version() -> str:
    """What HARNESS_VERSION would be if harness/, addons/ and programs/ were shipped as they are now."""
    files = sorted(path for package in (*FOR_TRAINERS, "programs") for path in TRAIN.glob(f"{package}/**/*.py"))
    modules = [path for path in files if path.stem.isidentifier()]  # an editor's lock is none
    return digest_of("".join(map(read_code, modules)))[:12]


def is_shipped(trainer: str) -> bool:
    """Whether neither this trainer's text nor the harness has been edited."""
    version = version_of(trainer)
    is_sealed = stamp_in(trainer) == version and version in TRAINER_VERSIONS.split()
    return is_sealed and harness_version() == HARNESS_VERSION


def stamp() -> None:
    for trainer in SHIPPED_TRAINERS:
        text = read_code(trainer)
        trainer.write_text(STAMP.sub(f"# Version: {version_of(text)}\n", text), "utf-8")


def seal() -> None:
    """Declare the trainers and the harness, as they are now, to be the shipped ones."""
    stamp()
    trainers = " ".join(version_of(read_code(trainer)) for trainer in SHIPPED_TRAINERS)
    own = Path(__file__)
    text = read_code(own)
    for name, value in (("HARNESS_VERSION", harness_version()), ("TRAINER_VERSIONS", trainers)):
        text = re.sub(rf'(?m)^{name} = "[\w ]*"', f'{name} = "{value}"', text)
    own.write_text(text, "utf-8")
    # Python knows a changed file by its size and its second, and two seals may agree in both.
    Path(importlib.util.cache_from_source(__file__)).unlink(missing_ok=True)
    print("This code now counts as shipped, so its runs take no self-check. Never seal an experiment.")
