"""Whether the files of a completed run are still as it wrote them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
from pathlib import Path
from typing import IO, NamedTuple

from .. import older_runs
from ..backends import backend
from ..files import Json, read_json
from ..paths import COMMAND
from .state import PointState

# A safetensors file is 8 bytes with its header's length, that header in JSON, and the tensors' bytes.

BLANK = "0" * 64  # a file's checksum is its SHA-256 with this in the checksum's own place
CHUNK = 2**20
UNREADABLE = (OSError, ValueError, struct.error, AttributeError, LookupError, TypeError, RecursionError)


class Header(NamedTuple):
    text: bytes  # with its length before it
    checksum: str  # empty for a checkpoint, and for weights of format 1 or 2
    spans: dict[str, range]  # each tensor's bytes in the file
    about: str  # what the trainer says of the weights, in JSON


def read_header(path: Path) -> Header:
    with open(path, "rb") as file:
        prefix = file.read(8)
        (length,) = struct.unpack("<Q", prefix)
        # A damaged length must not make us allocate more than the file holds.
        text = file.read(min(length, os.fstat(file.fileno()).st_size))
    tensors = json.loads(text)
    metadata = tensors.pop("__metadata__", {})
    spans = {}
    for name, tensor in tensors.items():
        first, end = tensor["data_offsets"]
        spans[name] = range(8 + length + first, 8 + length + end)
    return Header(prefix + text, metadata.get("sha256", ""), spans, metadata.get("slowrun", "{}"))


def is_whole(path: Path) -> bool:
    """Whether it is as long as its header says. Only the header is read."""
    try:
        header = read_header(path)
        ends = [span.stop for span in header.spans.values()]
        return path.stat().st_size == max(ends, default=len(header.text))
    except PermissionError:  # a colleague's
        return True
    except UNREADABLE:
        return False


def sha256_of_span(file: IO[bytes], span: range, before: bytes = b"") -> str:
    digest = hashlib.sha256(before)
    file.seek(span.start)
    for start in span[::CHUNK]:
        digest.update(file.read(min(CHUNK, span.stop - start)))
    return digest.hexdigest()


def checksum_within(path: Path) -> str:
    try:
        return read_header(path).checksum
    except UNREADABLE:
        return ""


def is_intact(path: Path) -> bool:
    """Whether it is whole, and matches its own checksum or that in the checkpoint.json beside it. It is all read."""
    if not is_whole(path):
        return False
    try:
        header = read_header(path)
        expected = header.checksum
        text = header.text
        if expected:
            text = text.replace(expected.encode(), BLANK.encode(), 1)
        elif path.name == "state.safetensors":
            expected = read_json(path.with_name("checkpoint.json")).get("sha256", "")
        if not expected:
            return True
        with open(path, "rb") as file:
            return sha256_of_span(file, range(len(text), path.stat().st_size), before=text) == expected
    except PermissionError:
        return True
    except UNREADABLE:
        return False


def found_in(checkpoint: Path, weights: Path, prefix: str) -> list[bool]:
    """For each tensor of the weights, whether the checkpoint has the same bytes.

    There they are under its own name, or in a stack of like tensors, under `prefix` and the name of the stack's first.
    """
    wanted = read_header(weights).spans
    stored = read_header(checkpoint).spans
    digests = set()
    with open(checkpoint, "rb") as file:
        for name, span in wanted.items():
            for key in {name, prefix + name} & stored.keys():
                for start in stored[key][:: len(span) or 1]:
                    digests.add(sha256_of_span(file, range(start, start + len(span))))
    with open(weights, "rb") as file:
        return [sha256_of_span(file, span) in digests for span in wanted.values() if span]


WEIGHTS = "model.safetensors"


def can_be_rebuilt(point: PointState) -> bool:
    """From a checkpoint; or for an ensemble, from its chains' snapshots."""
    return has_checkpoint(point) or any(point.folder.glob("*/snapshots/*"))


def remedy(point: PointState) -> str:
    """For a completed point's damaged weights."""
    if not backend(point.run.backend).traits.shares_disk:
        return f"remove {point.folder / WEIGHTS}, so that it is fetched again"
    if not can_be_rebuilt(point):
        return "restore it, as there is no checkpoint to rebuild it from"
    if point.run.record.bare:
        return "start the trainer again, which rebuilds it"
    return f"{COMMAND} resume {point.run.name} rebuilds it"


def complete_checkpoints(folder: Path) -> list[Path]:
    """Their folders, the newest last. One without its checkpoint.json is half written, or half removed."""
    return sorted(path.parent for path in folder.glob("checkpoints/step_*[0-9]/checkpoint.json"))


def tokenizer_in(folder: Path) -> str:
    """The name that a point's weights record; empty if it has saved none."""
    for path in (folder / WEIGHTS, *(saved / "state.safetensors" for saved in complete_checkpoints(folder))):
        with contextlib.suppress(*UNREADABLE):
            return json.loads(read_header(path).about)["tokenizer"]
    return ""


def has_checkpoint(point: PointState) -> bool:
    return bool(complete_checkpoints(point.folder))


def differs_from_checkpoint(folder: Path, metrics: Json) -> bool:
    """Weights of format 1 or 2 have no checksum, but the checkpoint that they were taken from has."""
    origin = older_runs.origin_of_weights(folder, metrics)
    if not origin:
        return False
    checkpoint, prefix = origin
    try:
        found = found_in(checkpoint, folder / WEIGHTS, prefix)
    except UNREADABLE:
        return False
    # If not one tensor is the same, an edited trainer has made the final weights in a way of its own.
    return any(found) and not all(found) and is_intact(checkpoint)


def fault_of_weights(folder: Path, metrics: Json, read_all: bool) -> str:
    """Empty if there is none. Without `read_all` only the header is read, which is quick, and misses changed bytes."""
    weights = folder / WEIGHTS
    if not os.path.exists(weights):
        return f"{WEIGHTS} is missing"
    if not is_whole(weights):
        return f"{WEIGHTS} is cut short or damaged"
    if not os.access(weights, os.R_OK):
        return ""
    recorded = metrics.get("weights_checksum")
    if recorded and recorded != checksum_within(weights):
        return f"{WEIGHTS} is not the file that this run wrote"
    if read_all and not is_intact(weights):
        return f"{WEIGHTS} is damaged, as it does not match its checksum"
    if read_all and differs_from_checkpoint(folder, metrics):
        return f"{WEIGHTS} is damaged, as it differs from the run's last checkpoint"
    return ""


def damaged_snapshots(point: PointState) -> list[Path]:
    snapshots = list(point.folder.glob("snapshots/*.safetensors"))
    if point.run.record.bare:  # the chains of an ensemble that was made by hand are no points of their own
        snapshots += point.folder.glob("chain_*/snapshots/*.safetensors")
    return [path for path in sorted(snapshots) if not is_intact(path)]


def damage(point: PointState, read_all: bool = False) -> str:
    """What is wrong with a completed point's results; empty if nothing, or if they are not ours to judge."""
    is_ours = point.stage.trains and not point.stage.foreign and backend(point.run.backend).traits.shares_disk
    if point.state != "completed" or not is_ours:
        return ""
    if not point.metrics:
        return "metrics.json is missing or damaged"
    return fault_of_weights(point.folder, point.metrics, read_all)
