"""Whether the code of a fork, or of a resumed run, is another than that which took the steps so far.

Comments and layout do not count.
"""

from __future__ import annotations

import hashlib
import re
import sys
from pathlib import Path
from typing import Any

from harness.files import sha256_of
from harness.helpers import code_digest, helpers_of, syntax_of
from harness.origins import PART_HEADING, is_unedited
from harness.saved_files import submitted_trainer, trainer_of

# The SHA-256 of the trainers of formats 1 and 2, unedited. The shipped trainer goes on as they would.
RELEASED_TRAINERS = (
    "06baeb8b666c652f1359069cada4974739d22503446dce8bd4b6a7de81ca27be",
    "332ed95ff5a65130c07ae9d9e48dacf6db1291355cbffd58ac5dc345d9d16f72",
)
# What the bundler puts before each line of an import that it has made needless.
BEFORE_AN_IMPORT = r"(?m)^(?:[ \t]*(?:pass|\w+ = \w+)(?:; \w+ = \w+)*  )?#> "


def is_from_before_bundles(saved: dict[str, Any]) -> bool:
    """`saved` is a run's config.json."""
    return "self_check" not in saved["config"]


def older_trainer(folder: Path, header: dict[str, Any]) -> tuple[str, Path | None]:
    """The SHA-256 and the file of the trainer that wrote a checkpoint of format 1 or 2, as far as they are known."""
    if digest := header.get("trainer_sha256"):
        return digest, trainer_of(folder / "model.safetensors", digest)
    path = submitted_trainer(folder) or folder / "trainer.py"  # where the launcher's copy of a parent has it
    return (sha256_of(path), path) if path.is_file() else ("", None)


def trainer_in_bundle(bundle: bytes) -> str:
    lines = []
    kind = ""
    for line in bundle.decode("utf-8-sig").replace("\r\n", "\n").split("\n"):
        if heading := PART_HEADING.fullmatch(line):
            kind = heading["kind"]
        elif kind == "trainer":
            lines.append(line)
    return re.sub(BEFORE_AN_IMPORT, "", "\n".join(lines))


def helper_digests(bundle: bytes) -> dict[str, str]:
    """A digest of each of the user's own modules that a trainer imports. They are not in its bundle."""
    if is_unedited(bundle):
        return {}
    return {name: code_digest(path) for name, path in helpers_of(bundle, sys.path).items()}


def has_changed_since(folder: Path, header: dict[str, Any], bundle: bytes) -> bool:
    """`header` is that of a checkpoint which a bundle wrote in `folder`. One that is lost counts as another."""
    helpers = helper_digests(bundle)
    if header.get("helpers", helpers) != helpers:
        return True
    if header["trainer_sha256"] == hashlib.sha256(bundle).hexdigest():
        return False
    path = trainer_of(folder / "model.safetensors", header["trainer_sha256"])
    return not path or syntax_of(path.read_bytes()) != syntax_of(bundle)


def is_other_code(folder: Path, saved: dict[str, Any], header: dict[str, Any], bundle: bytes) -> bool:
    """The first three are the parent's, and `header` is empty while its checkpoint is awaited. `bundle` is the fork's.

    A trainer of format 1 or 2 goes on within a bundle, so its digest cannot tell. One that is lost counts as another.
    """
    if not header:
        return False
    if not is_from_before_bundles(saved):
        return has_changed_since(folder, header, bundle)
    digest, path = older_trainer(folder, header)
    if digest in RELEASED_TRAINERS and is_unedited(bundle):
        return False
    return not path or syntax_of(path.read_bytes()) != syntax_of(trainer_in_bundle(bundle))
