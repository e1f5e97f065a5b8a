"""The rows that each step and each validation take."""

from __future__ import annotations

import functools
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.config import RunConfig
from harness.corpus import SCAN_LIMIT, Corpus
from harness.data import Data
from harness.errors import UserError


def row_multiple(cfg: RunConfig) -> int:
    return math.gcd(cfg.row_multiple, cfg.batch_rows)


def epoch_rows(cfg: RunConfig, tokens: int) -> int:
    """Rows per epoch. The records drop a remainder that depends on their batch; ours is theirs at any world size."""
    rows = tokens // (cfg.seq_len + 1)
    if rows < cfg.batch_rows:
        raise UserError(
            f"{tokens:,} training tokens make {rows} rows of {cfg.seq_len}, and one step takes {cfg.batch_rows}: "
            "lower --total-batch-size or --seq-len, or prepare more data"
        )
    return rows - rows % row_multiple(cfg)


def validation_rows(cfg: RunConfig, tokens: int) -> np.ndarray:
    """Which rows of the validation tokens are scored: the same as in the records."""
    rows = tokens // (cfg.seq_len + 1)
    if not rows:
        raise UserError(f"{tokens:,} validation tokens make no row of {cfg.seq_len}: lower --seq-len or prepare more")
    count = min(rows, max(1, cfg.eval_tokens // cfg.seq_len))
    if count >= row_multiple(cfg):
        count -= count % row_multiple(cfg)
    return np.random.RandomState(42).permutation(rows)[:count]


def permutation(count: int, seed: int) -> np.ndarray:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


def row_shuffle(count: int, seed: int) -> Callable[[int], int]:
    """A permutation of range(count), as a function."""
    if count <= 2**23:
        return permutation(count, seed).item
    # A table would be too large. Any stride that shares no factor with the count visits each row once.
    stride = int(count * np.random.RandomState(seed % 2**32).uniform(0.3, 0.7))
    while math.gcd(stride, count) != 1:
        stride += 1
    return lambda index: (index + 1) * stride % count


class Loader:
    """Maps a position in the endless stream of training rows to its tokens, so a resume needs only the step.

    Each epoch from `first_shuffle` on shuffles the documents of the one before, cuts rows, and shuffles those.
    """

    def __init__(self, cfg: RunConfig, data: Data, first_shuffle: int = 2, seed: int = 0) -> None:
        self.data = data
        self.corpus = data.train
        self.width = cfg.seq_len + 1
        self.per_epoch = epoch_rows(cfg, data.train.length)
        self.first_shuffle = first_shuffle
        self.shuffles_documents = cfg.doc_shuffle and data.train.length <= SCAN_LIMIT
        self.seed = seed
        self.epoch = 0  # the one that `order`, `ends` and `row_at` describe; they count from 1

    @functools.cached_property
    def documents(self) -> np.ndarray:
        """[start, length] of each document."""
        found = [at + np.flatnonzero(block == self.data.bos) for at, block in self.corpus.blocks()]
        starts = np.union1d([0], np.concatenate(found))
        return np.stack([starts, np.diff(starts, append=self.corpus.length)], axis=1)

    def document_order(self, epoch: int) -> np.ndarray:
        if epoch < self.first_shuffle or not self.shuffles_documents:
            return np.array([[0, self.corpus.length]])  # as they are, they may as well be one
        if self.first_shuffle <= self.epoch < epoch:  # go on from the epoch at hand
            order = self.order
            first = self.epoch + 1
        else:
            order = self.documents
            first = self.first_shuffle
        for shuffle in range(first, epoch + 1):
            order = order[permutation(len(order), self.seed + shuffle)]
        return order

    def enter(self, epoch: int) -> None:
        self.order: np.ndarray = self.document_order(epoch)
        self.ends = np.cumsum(self.order[:, 1])
        self.row_at = row_shuffle(self.corpus.length // self.width, self.seed + 1000 + epoch)
        self.epoch = epoch

    def spans(self, position: int) -> Iterator[tuple[int, int]]:
        """The stretches of the corpus that make up a row: one for each document in it."""
        epochs_done, index = divmod(position, self.per_epoch)
        if self.epoch != epochs_done + 1:
            self.enter(epochs_done + 1)
        at = self.row_at(index) * self.width  # among the shuffled documents
        end = at + self.width
        document = int(self.ends.searchsorted(at, side="right"))
        while at < end:
            start, length = self.order[document].tolist()
            unread = int(self.ends[document]) - at
            take = min(end - at, unread)
            first = start + length - unread
            yield first, first + take
            at += take
            document += 1

    def tensor(self, corpus: Corpus, spans: Iterable[tuple[int, int]]) -> Tensor:
        pieces = [np.empty(0, np.int64), *corpus.read_many(spans)]
        tokens = np.concatenate(pieces, dtype=np.int64, casting="unsafe")
        wrong = tokens[(tokens < 0) | (tokens >= self.data.vocab)]
        if len(wrong):
            raise self.data.outside(int(wrong[0]), corpus)
        return torch.from_numpy(tokens).view(-1, self.width)

    def rows(self, positions: Iterable[int]) -> Tensor:
        """Training rows, [len(positions), T + 1]."""
        return self.tensor(self.corpus, [span for position in positions for span in self.spans(position)])

    def plain_rows(self, corpus: Corpus, indices: Iterable[int]) -> Tensor:
        """Rows of any corpus, cut as it stands."""
        return self.tensor(corpus, [(i * self.width, (i + 1) * self.width) for i in indices])


def prefetched(items: Iterator[Any], ahead: int = 8) -> Iterator[Any]:
    """The same items, made in the background from now on."""
    ready: queue.Queue[tuple[Any, Exception | None]] = queue.Queue(ahead)

    def fill() -> None:
        try:
            for item in items:
                ready.put((item, None))
        except Exception as error:
            ready.put((None, error))

    def take() -> Iterator[Any]:
        while True:
            item, error = ready.get()
            if error:
                raise error
            yield item

    threading.Thread(target=fill, daemon=True).start()
    return take()
