"""The code that is running, as the one file that a run folder keeps.

In a job that is the bundle itself. A trainer that was started as it is gets bundled here. Each function is given some
classes of the trainer, or of a program that is built on it, by which it finds their files.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import tempfile
from pathlib import Path

from bundler.files import BundleError
from bundler.making import make_bundle, program_among
from harness.errors import UserError
from harness.files import atomic, read_json, sha256_of
from harness.origins import IS_BUNDLE, bundle_bytes, bundle_path, cache_folder


def files_of(*classes: type) -> tuple[Path, ...]:
    """The trainer's file, then those of any programs."""
    if IS_BUNDLE:
        return (Path(__file__),)
    bases = [base for kind in classes for base in reversed(kind.__mro__)]
    libraries = {*sys.stdlib_module_names, "torch", "harness"}
    own = [base for base in bases if base.__module__.partition(".")[0] not in libraries]
    return tuple(dict.fromkeys(Path(inspect.getfile(base)).absolute() for base in own))


@functools.cache
def bundled(files: tuple[Path, ...]) -> bytes:
    """It is made once, at the start, so that editing the files while a run goes on changes no record."""
    try:
        return make_bundle(files[0], program_among(files[1:])).encode()
    except BundleError as error:
        raise UserError(str(error)) from None


def source_of(*classes: type) -> bytes:
    return bundle_bytes() if IS_BUNDLE else bundled(files_of(*classes))


def source_digest(*classes: type) -> str:
    return hashlib.sha256(source_of(*classes)).hexdigest()


def runnable_file(*classes: type) -> Path:
    """A file that Python can run, to ask this trainer something in a process of its own."""
    if IS_BUNDLE:
        return bundle_path()
    trainer, *programs = files_of(*classes)
    return cached_bundle(source_of(*classes)) if programs else trainer


def cached_bundle(content: bytes) -> Path:
    path = cache_folder() / "bundles" / f"{hashlib.sha256(content).hexdigest()[:24]}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:  # every rank writes it
        file.write(content)
    return Path(file.name).replace(path)


def keep_source(folder: Path, content: bytes) -> None:
    """A run folder holds its trainer as trainer.py. Weights that an earlier one wrote still need that one."""
    path = folder / "trainer.py"
    digest = hashlib.sha256(content).hexdigest()
    if IS_BUNDLE and path.absolute() == bundle_path():  # the job runs this very file, and the user may edit it
        path = folder / ".trainers" / f"{digest[:8]}.py"
        path.parent.mkdir(exist_ok=True)
    elif path.exists() and (earlier := sha256_of(path)) != digest:
        recorded = read_json(folder / "config.json").get("trainer_sha256", earlier)
        if earlier != recorded and not IS_BUNDLE:  # for a job, the launcher has looked at that
            raise UserError(
                f"{path} has been edited, but this command runs {sys.argv[0]}: "
                "start the edited file with the same flags, or move it away"
            )
        path.rename(folder / f"trainer.{earlier[:8]}.py")
    with atomic(path) as handle:
        if IS_BUNDLE:  # a private trainer stays private
            with contextlib.suppress(OSError):  # not every file system has modes
                os.fchmod(handle.fileno(), bundle_path().stat().st_mode & os.fstat(handle.fileno()).st_mode | 0o600)
        handle.write(content)
