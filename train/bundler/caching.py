"""Keep the shipped trainer's bundles where Python keeps compiled code, as every start by hand needs one."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bundler.files import TRAIN, digest_of

FOLDER = Path(__file__).with_name("__pycache__")


def digest_of_sources() -> str:
    """Of all that the bundler may read, and of itself."""
    digest = hashlib.sha256()
    for path in sorted([*TRAIN.glob("**/*.py"), *TRAIN.glob("recipes/*.toml")]):
        with contextlib.suppress(OSError):  # as an editor's lock is
            digest.update(f"\0{path.relative_to(TRAIN)}\0".encode(errors="replace") + path.read_bytes())
    return digest.hexdigest()


def cached(slot: str, make: Callable[[], str]) -> str:
    """What `make` returns. A slot holds one bundle, after a line that vouches for it and for its sources."""
    path = FOLDER / f"{slot}.bundle"
    sources = digest_of_sources()
    with contextlib.suppress(OSError, UnicodeError):
        voucher, _, bundle = path.read_bytes().decode().partition("\n")
        if voucher == digest_of(sources + bundle):
            return bundle

    bundle = make()
    if not sys.dont_write_bytecode and digest_of_sources() == sources:
        with contextlib.suppress(OSError):  # a read-only installation only bundles each time
            with tempfile.NamedTemporaryFile(dir=FOLDER, delete=False) as file:  # every rank may write it
                file.write(f"{digest_of(sources + bundle)}\n{bundle}".encode())
            Path(file.name).replace(path)
    return bundle
