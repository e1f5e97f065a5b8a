"""The faults that a user can fix, and how a process leaves with one."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn


class UserError(Exception):
    """A fault that the user can fix. It is shown as one message, without a traceback."""

    cause = "refused"  # for programs, which never read the message


class MissingData(UserError):
    """The data is not there yet. The launcher can wait for it."""

    cause = "missing_data"


class DamagedFile(UserError):
    """A file of the run folder cannot be read."""

    cause = "damaged_file"


class ReplacedData(UserError):
    """The data is not what the run was submitted with."""

    cause = "replaced_data"


class ChangedFile(UserError):
    """A file of tokens was written to after it was opened. A restart finds out whether its tokens are the same."""

    cause = "changed_file"


class DoesNotFit(UserError):
    """No smaller micro-batch can make the model fit its GPU."""

    cause = "gpu_memory"


class MissingPackage(UserError):
    """A run's trainer imports a module that this environment lacks."""

    cause = "missing_package"


class NotFinite(UserError):
    """The run has diverged: a loss, a gradient or a weight is NaN or infinite."""

    cause = "not_finite"


class WrongLoss(UserError):
    """An edit has made the run's validation losses too low. What it has saved cannot mend that."""

    cause = "wrong_loss"


class DiskFull(UserError):
    """A write has failed for lack of room."""

    cause = "disk_full"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def is_out_of_memory(error: Exception) -> bool:
    """On a GPU. cuBLAS, Triton and the compiler each have their own way to say it."""
    return isinstance(error, RuntimeError) and bool(
        re.search("out of memory|OutOfMemoryError|ALLOC_FAILED", repr(error))
    )


def cause_of(error: Exception) -> str:
    """The `cause` of a failed run's metrics.json."""
    if isinstance(error, UserError):
        return error.cause
    if isinstance(error, OSError):
        return "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "os_error"
    return "gpu_memory" if is_out_of_memory(error) else "exception"


def is_disk_full(error: Exception) -> bool:
    """safetensors and tokenizers are written in Rust, and have the error's number only in their text."""
    if not isinstance(error, OSError | UserError) and (found := re.search(r"\(os error (\d+)\)", str(error))):
        error = OSError(int(found[1]), str(error))
    return cause_of(error) == DiskFull.cause


def no_room_in(folder: str | Path) -> str:
    return f"{os.path.abspath(folder)} cannot be written, as its disk or quota is full"


@contextlib.contextmanager
def writing_in(folder: str | Path, fix: str) -> Iterator[None]:
    """A write that fails for lack of room names no file. This names the folder."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, DiskFull):
            raise DiskFull(f"{no_room_in(folder)}: {fix}") from None
        raise


def leave(code: int, message: str = "") -> NoReturn:
    """Exit now. An orderly exit would wait for threads, and for ranks that may be gone."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        if message:
            sys.stderr.write(message + "\n")
        sys.stderr.flush()
    os._exit(code)
