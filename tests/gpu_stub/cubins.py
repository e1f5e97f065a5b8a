"""What the kernels that Triton has compiled ask of a GPU.

Too much shared memory does not fail a run on the stub, as Inductor compiles again with less. It shows here.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from .machine import Card, Machine, output_of


@dataclass(frozen=True)
class Cubin:
    path: Path
    shared_bytes: int

    @property
    def name(self) -> str:
        return self.path.stem


def compiled_for(machine: Machine, card: Card, names: set[str] | None = None) -> list[Cubin]:
    """All in the card's cache, or those with these names."""
    found = []
    for path in sorted(machine.caches(card).glob("triton/*/*.cubin")):
        about = path.with_suffix(".json")  # written last, and another process may be compiling
        if about.exists() and (names is None or path.stem in names):
            found.append(Cubin(path, json.loads(about.read_text())["shared"]))
    return found


def spilled_bytes(machine: Machine, cubin: Cubin) -> int:
    """Per thread: what did not fit its registers."""
    usage = output_of(machine.site_packages / "triton/backends/nvidia/bin/cuobjdump", "-res-usage", cubin.path)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))
