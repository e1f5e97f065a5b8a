"""What a process asked of the stub. A trace has a line for each call, or for each of the observer's notes:

kernel NAME | gemm ... | memset BYTES | copy WHERE BYTES     work for the GPU
nccl NAME BYTES ROOT                                         a collective
sync WHAT                                                    the host waited for the GPU
load module | malloc BYTES | hostalloc BYTES
step begin, step end                                         a step on the training clock
begin, end NAME BYTES                                        an operator; they can nest
attention KERNEL FLOPS                                       a layer is about to run
"""

from __future__ import annotations

from pathlib import Path

Call = list[str]  # a line's words
LAUNCHES = ("kernel", "gemm")


def read(path: Path) -> list[Call]:
    return [line.split() for line in path.read_text().splitlines()]


def steps_of(calls: list[Call]) -> list[list[Call]]:
    begins = [index for index, call in enumerate(calls) if call == ["step", "begin"]]
    ends = [index for index, call in enumerate(calls) if call == ["step", "end"]]
    return [calls[begin + 1 : end] for begin, end in zip(begins, ends, strict=True)]


def count(calls: list[Call], *kinds: str) -> int:
    return sum(call[0] in kinds for call in calls)


def collectives_by_rank(folder: Path) -> dict[int, list[Call]]:
    """Of the traces in a folder. Those of trials and helpers have no collectives, and so add nothing."""
    found: dict[int, list[Call]] = {}
    for path in sorted(folder.glob("*.trace"), key=lambda path: path.stat().st_mtime_ns):
        rank = int(path.name.partition(".")[0])
        found.setdefault(rank, []).extend(call for call in read(path) if call[0] == "nccl")
    return found
