"""The room that folders take. Symbolic links are not followed, and a file with several names counts once."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

BLOCK = 512  # the unit of st_blocks

Inode = tuple[int, int]  # a device, and a file's number there


def walk(path: Path) -> Iterator[os.stat_result]:
    """The path and all below it. What may not be read, or is removed meanwhile, is passed over."""
    try:
        top = path.lstat()
    except OSError:
        return
    yield top
    folders = [str(path)] if stat.S_ISDIR(top.st_mode) else []
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    try:
                        yield entry.stat(follow_symlinks=False)
                    except OSError:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except OSError:
            continue


@dataclass
class Footprint:
    unshared: int = 0  # bytes
    shared: dict[Inode, os.stat_result] = field(default_factory=dict)  # the files that have hard links
    names: Counter[Inode] = field(default_factory=Counter)  # how many names of each were met

    @property
    def taken(self) -> int:
        return self.unshared + sum(BLOCK * facts.st_blocks for facts in self.shared.values())

    @property
    def freed(self) -> int:
        """By removing it all. A file stays on the disk while it has a name elsewhere."""
        gone = [facts for inode, facts in self.shared.items() if self.names[inode] >= facts.st_nlink]
        return self.unshared + sum(BLOCK * facts.st_blocks for facts in gone)


def measure(path: Path) -> Footprint:
    found = Footprint()
    for facts in walk(path):
        if facts.st_nlink == 1 or stat.S_ISDIR(facts.st_mode):
            found.unshared += BLOCK * facts.st_blocks
        else:
            inode = (facts.st_dev, facts.st_ino)
            found.shared[inode] = facts
            found.names[inode] += 1
    return found


def together(parts: Iterable[Footprint]) -> Footprint:
    whole = Footprint()
    for part in parts:
        whole.unshared += part.unshared
        whole.shared.update(part.shared)
        whole.names.update(part.names)
    return whole
