"""Find the files of tokens that a path, a glob or an s3:// address stands for."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from harness.errors import MissingData, UserError
from harness.s3 import find_remote_files
from harness.splits import SPLITS
from harness.token_formats import PREPARE, File, LocalFile

SUFFIXES = (".bin", ".ds", ".idx", ".npy", ".pt")
# Arrays that trainers keep beside their tokens: Megatron's and NeoX's index maps, offsets, masks, positions and labels.
NOT_TOKENS = (
    r"indexmap|([-_.](idx|index|indices|offsets|lengths|lens|masks?|labels?|tags?|doc_starts)"
    r"|(position|segment|token_type)_ids)\.(npy|bin|pt)$"
)


def absolute(spec: str) -> str:
    if not spec or spec.startswith("s3://"):
        return spec
    return os.path.abspath(os.path.expanduser(spec))


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def find_local_files(spec: str) -> tuple[list[str], dict[str, File]]:
    if os.path.isfile(spec):
        names = [spec]
    elif os.path.isdir(spec):
        names = glob.glob(f"{glob.escape(spec)}/*")
        if not any(name.endswith(SUFFIXES) for name in names):
            names = [name for split in SPLITS for name in glob.glob(f"{glob.escape(spec)}/{split}/*")]
    else:
        names = glob.glob(spec, recursive=True) or glob.glob(spec + ".bin")
    near: dict[str, File] = {}
    for folder in {os.path.dirname(name) for name in names}:
        near |= {str(path): LocalFile(str(path)) for path in Path(folder).iterdir() if path.is_file()}
    return names, near


def holds_tokens(name: str, near: dict[str, File]) -> bool:
    """Whether a file that a folder or glob offers is one of tokens, as far as its name and its neighbours say."""
    if not name.endswith(SUFFIXES) or re.search(NOT_TOKENS, os.path.basename(name)):
        return False
    if name.endswith("_unshuffled.ds"):  # datatrove's first copy of the same tokens
        return name.removesuffix("unshuffled.ds") + "shuffled.ds" not in near
    return True


def find_files(spec: str) -> tuple[list[File], dict[str, File]]:
    """The token files that a file, folder, glob or Megatron prefix stands for, and every file beside them."""
    if spec.startswith("s3://"):
        names, near = find_remote_files(spec)
    elif "://" in spec:
        raise UserError(f"{spec} is no path or s3:// address. Other stores are reached with AWS_ENDPOINT_URL")
    else:
        spec = os.path.abspath(os.path.expanduser(spec))
        names, near = find_local_files(spec)
    if names != [spec]:  # a file that is named in full may have any ending
        names = [name for name in names if holds_tokens(name, near)]
        if any(name.endswith(".idx") for name in names):  # beside Megatron's pairs, NumPy files are its caches
            names = [name for name in names if not name.endswith(".npy")]
    unique = {re.sub(r"\.idx$", ".bin", name) for name in names}
    if absent := sorted(unique - set(near)):
        raise UserError(f"{absent[0]} is missing: a Megatron .idx needs its .bin beside it")
    if not unique:
        raise MissingData(f"there are no token files at {spec}. Make them with: {PREPARE}")
    return [near[name] for name in sorted(unique, key=natural_order)], near
