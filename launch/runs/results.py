"""Whether the files of a completed run are still whole."""

from __future__ import annotations

import json
import os
import struct
from pathlib import Path

from ..backends import backend
from .state import PointState


def is_whole(weights: Path) -> bool:
    """A safetensors file is a header's length, the header, and the tensors, whose offsets the header gives."""
    try:
        with open(weights, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, size)))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    except PermissionError:  # a colleague's
        return True
    except (OSError, ValueError, struct.error, AttributeError, LookupError, TypeError):
        return False
    return size == 8 + length + max(ends, default=0)


def can_be_rebuilt(point: PointState) -> bool:
    """From a checkpoint; or for an ensemble, from its chains' snapshots."""
    return any(point.folder.glob("checkpoints/step_*")) or any(point.folder.glob("*/snapshots/*"))


def damage(point: PointState) -> str:
    """What is wrong with a completed point's results; empty if nothing, or if they are not ours to judge."""
    is_ours = point.stage.trains and not point.stage.foreign and backend(point.run.backend).traits.shares_disk
    if point.state != "completed" or not is_ours:
        return ""
    weights = point.folder / "model.safetensors"
    if not point.metrics:
        return "metrics.json is missing or damaged"
    if not os.path.exists(weights):
        return "model.safetensors is missing"
    if not is_whole(weights):
        return "model.safetensors is cut short or damaged"
    return ""
