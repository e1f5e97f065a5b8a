"""Files of tokens laid end to end."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from harness.token_formats import Shard

SCAN_LIMIT = 2**28  # a larger corpus is not read through: it is sampled for checks, and shuffled by rows alone

Span = tuple[int, int]  # the tokens of a corpus from a start up to a stop


class Readers:
    """Threads that start at their first use. On S3, each header and each row is a round trip."""

    @functools.cached_property
    def pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(16)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        return self.pool.map(function, items)


READERS = Readers()


class Corpus:
    """Shards laid end to end, or a stretch of them."""

    def __init__(self, shards: list[Shard], start: int = 0, stop: int | None = None) -> None:
        self.shards = shards
        self.edges = [0, *itertools.accumulate(shard.length for shard in shards)]
        self.start = start
        self.length = (self.edges[-1] if stop is None else stop) - start
        self.remote = shards[0].name.startswith("s3://")

    def part(self, start: int, stop: int) -> Corpus:
        return Corpus(self.shards, self.start + start, self.start + stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        at = self.start + start
        end = self.start + min(stop, self.length)
        pieces = []
        while at < end:
            index = bisect.bisect_right(self.edges, at) - 1
            first = self.edges[index]
            until = min(end, self.edges[index + 1])
            pieces.append(self.shards[index].read(at - first, until - first))
            at = until
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces or [np.empty(0, np.uint16)])

    def read_many(self, spans: Iterable[Span]) -> list[np.ndarray]:
        if self.remote:
            return list(READERS.map(lambda span: self.read(*span), spans))
        return [self.read(*span) for span in spans]

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """All the tokens, a few million at a time, each block with its position."""
        for at in range(0, self.length, 2**22):
            yield at, self.read(at, at + 2**22)

    def next_document(self, at: int, bos: int, within: int) -> int:
        """The first document start from `at` on; `at` itself if there is none that near."""
        found = np.flatnonzero(self.read(at, at + min(within, 2**21)) == bos)
        return at + int(found[0]) if len(found) else at
