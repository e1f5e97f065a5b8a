"""The rows that each step and each validation take.

A row is made in one of three ways: cut from a contiguous stream, packed best-fit (packing.py), or packed of whole
conversations (conversations.py). Each way gives a row as spans of the corpus, which are read here.
"""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.config import RunConfig
from harness.conversations import ASSISTANT_START, PackedConversations, assistant_targets, pack_conversations
from harness.corpus import Corpus, Span
from harness.data import Data
from harness.documents import DocumentOrder, Scanner, row_shuffle
from harness.errors import UserError
from harness.mixtures import Mix, saved_stretch
from harness.packing import USUAL_SHARE_KEPT, PackedRows, pack_once, tokens_per_row
from harness.ranks import World

# How many rows there are


def row_multiple(cfg: RunConfig) -> int:
    return math.gcd(cfg.row_multiple, cfg.batch_rows)


def refuse_too_few(cfg: RunConfig, rows: int, tokens: int) -> None:
    if rows >= cfg.batch_rows:
        return
    fix = f"add the flag --total-batch-size {rows * cfg.seq_len}" if rows else "lower --seq-len"
    raise UserError(
        f"{tokens:,} training tokens make {rows} rows of {cfg.seq_len}, and one step takes {cfg.batch_rows}: "
        f"{fix}, or prepare more data"
    )


def epoch_rows(cfg: RunConfig, tokens: int) -> int:
    """Rows per epoch. Slowrun's records drop a remainder, and we drop the same one at any number of ranks.

    With best-fit packing this is a guess, for data that cannot be read yet.
    """
    kept = USUAL_SHARE_KEPT * tokens if cfg.packing == "best_fit" else tokens
    rows = int(kept) // (cfg.seq_len + 1)
    refuse_too_few(cfg, rows, tokens)
    return rows - rows % row_multiple(cfg)


def most_validation_rows(cfg: RunConfig) -> int:
    return max(1, cfg.eval_tokens // cfg.seq_len)


def no_validation_row(cfg: RunConfig, tokens: int) -> str:
    return f"{tokens:,} validation tokens make no row of {cfg.seq_len}: lower --seq-len or prepare more"


def validation_rows(cfg: RunConfig, tokens: int) -> np.ndarray:
    """Which rows of a contiguous stream of validation tokens are scored: the same as in the records."""
    rows = tokens // (cfg.seq_len + 1)
    if not rows:
        raise UserError(no_validation_row(cfg, tokens))
    count = min(rows, most_validation_rows(cfg))
    if count >= row_multiple(cfg):
        count -= count % row_multiple(cfg)
    order = np.random.RandomState(42).permutation(rows)  # not the run's seed, so every run scores the same rows
    return order[:count]


# Where a training row lies


class ContiguousRows:
    """Each epoch lays its documents end to end, cuts rows, and shuffles those."""

    def __init__(self, order: DocumentOrder, width: int, per_epoch: int) -> None:
        self.order = order
        self.reader = order.corpus
        self.width = width
        self.per_epoch = per_epoch
        self.epoch = 0  # the one that `documents`, `ends` and `row_at` describe; they count from 1

    def enter(self, epoch: int) -> None:
        length = self.order.corpus.length
        if self.order.is_shuffled(epoch):
            self.documents = self.order.shuffled(epoch)  # [documents, 2]: start and length
        else:
            self.documents = np.array([[0, length]])  # in their stored order, they may as well be one
        self.ends = np.cumsum(self.documents[:, 1])
        self.row_at = row_shuffle(length // self.width, self.order.seed + 1000 + epoch)
        self.epoch = epoch

    def spans(self, position: int) -> list[Span]:
        """The parts of the corpus that make up the row at this position of the stream."""
        epochs_done, index = divmod(position, self.per_epoch)
        if self.epoch != epochs_done + 1:
            self.enter(epochs_done + 1)
        at = self.row_at(index) * self.width  # an offset in the epoch's documents, laid end to end
        end = at + self.width
        document = int(self.ends.searchsorted(at, side="right"))
        spans = []
        while at < end:
            start, length = self.documents[document].tolist()
            unread = int(self.ends[document]) - at  # tokens from here to the end of this document
            take = min(end - at, unread)
            first = start + length - unread
            spans.append((first, first + take))
            at += take
            document += 1
        return spans


class ConversationRows:
    """Each epoch takes the same packed rows, in an order of its own."""

    def __init__(self, corpus: Corpus, packed: PackedConversations, seed: int) -> None:
        self.reader = corpus
        self.packed = packed
        self.seed = seed
        self.epoch = 0  # the one that `row_at` describes

    def spans(self, position: int) -> list[Span]:
        epochs_done, index = divmod(position, len(self.packed))
        if self.epoch != epochs_done + 1:
            self.epoch = epochs_done + 1
            self.row_at = row_shuffle(len(self.packed), self.seed + 1000 + self.epoch)
        return self.packed.spans(self.row_at(index))


def conversations_in(corpus: Corpus, data: Data, width: int, part: str) -> PackedConversations:
    packed = pack_conversations(corpus, data.bos, data.special_tokens[ASSISTANT_START], width)
    if not len(packed):
        raise UserError(
            f"none of the {packed.total:,} {part} conversations in {data.folder} has a reply within a row of "
            f"{width:,} tokens: prepare conversations with shorter questions, or take a model with a longer context"
        )
    return packed


# Their tokens


def read_rows(data: Data, reader: Corpus | Scanner, rows: Sequence[Sequence[Span]], width: int) -> Tensor:
    """[rows, width]. A row whose spans do not fill it is padded with BOS."""
    tokens = np.full((len(rows), width), data.bos, np.int64)
    all_spans: list[Span] = []
    for spans in rows:
        all_spans += spans
    pieces = iter(reader.read_many(all_spans))  # the tokens of each span, in the same order
    for row, spans in zip(tokens, rows, strict=True):
        at = 0
        for start, stop in spans:
            length = stop - start
            row[at : at + length] = next(pieces)
            at += length

    outside_vocabulary = tokens[(tokens < 0) | (tokens >= data.vocab)]
    if len(outside_vocabulary):
        corpus = reader.corpus if isinstance(reader, Scanner) else reader
        raise data.outside(int(outside_vocabulary[0]), corpus)
    return torch.from_numpy(tokens)


class SetRows:
    """The endless stream of training rows of one set of data."""

    def __init__(self, cfg: RunConfig, data: Data, first_shuffle: int, seed: int) -> None:
        self.data = data
        self.width = cfg.seq_len + 1  # the inputs, and one more token as the last target
        self.tokens_per_row: float = self.width  # of the corpus, with those that packing discards
        self.notes: list[str] = []
        self.source: ContiguousRows | PackedRows | ConversationRows

        corpus = data.train
        is_extra_set = bool(data.name)
        order = DocumentOrder(corpus, data.bos, cfg.doc_shuffle, first_shuffle, seed)
        if data.holds_conversations:
            packed = conversations_in(corpus, data, self.width, "training")
            self.per_epoch = len(packed)
            self.source = ConversationRows(corpus, packed, seed)
            self.notes += packed.notes("training")
        elif cfg.packing == "best_fit" and corpus.length >= self.width:  # less is refused below
            self.tokens_per_row = tokens_per_row(corpus, data.bos, self.width)
            self.per_epoch = round(corpus.length / self.tokens_per_row)
            self.source = PackedRows(order, self.width)
            discarded = max(0, 1 - self.width / self.tokens_per_row)
            self.notes.append(f"best-fit packing discards about {discarded:.0%} of the training tokens")
        else:
            if is_extra_set:  # it does not decide the run's length, so it need not divide into steps
                self.per_epoch = corpus.length // self.width
            else:
                self.per_epoch = epoch_rows(cfg, corpus.length)
            self.source = ContiguousRows(order, self.width, self.per_epoch)

        if not is_extra_set:
            refuse_too_few(cfg, self.per_epoch, corpus.length)
        elif not self.per_epoch:
            raise UserError(f"the training tokens in {data.folder} make no row of {cfg.seq_len}: prepare more")

    def rows(self, positions: Iterable[int]) -> Tensor:
        rows = [self.source.spans(position) for position in positions]
        return read_rows(self.data, self.source.reader, rows, self.width)

    def state(self, position: int) -> dict[str, Any]:
        """The packer's state, without which a resumed run would have to read again all that it has trained on."""
        if isinstance(self.source, PackedRows):
            return self.source.state(position)
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        if isinstance(self.source, PackedRows):
            self.source.restore(state)


class Loader:
    """Maps a position in the endless stream of training rows to its tokens, on any rank and after any resume.

    An epoch is the first set's, so mixing in others never changes the length of a run.
    """

    def __init__(self, cfg: RunConfig, data: Data, **order: int) -> None:
        self.data = data
        self.width = cfg.seq_len + 1
        order = cfg.data_order() | order
        self.sets = [SetRows(cfg, its_data, **order) for its_data in (data, *data.extra)]
        self.per_epoch = self.sets[0].per_epoch
        self.mix = Mix(cfg)
        self.reading = threading.Lock()  # an edit may ask for rows while the thread that prefetches them does
        self.notes: list[str] = []
        for each in self.sets:
            self.notes += [each.data.named(note) for note in each.notes]

    def rows(self, positions: Iterable[int]) -> Tensor:
        """Training rows, [len(positions), T + 1]."""
        with self.reading:
            located = [self.mix.locate(position) for position in positions]  # each row's set, and its position there
            rows = torch.empty(len(located), self.width, dtype=torch.int64)
            for index, each in enumerate(self.sets):
                its_rows = [row for row, (its_set, _) in enumerate(located) if its_set == index]
                its_positions = [located[row][1] for row in its_rows]
                rows[its_rows] = each.rows(its_positions)
        return rows

    def plain_rows(self, corpus: Corpus, indices: Iterable[int]) -> Tensor:
        """Rows of any corpus, cut as it stands."""
        return read_rows(self.data, corpus, contiguous(indices, self.width), self.width)

    def state(self, position: int) -> dict[str, Any]:
        """For the checkpoint of a run that has taken the rows before `position`."""
        taken = self.mix.taken_before(position)
        sets = [each.state(count) for each, count in zip(self.sets, taken, strict=True)]
        stretch = self.mix.stretch_to_save(position)
        return {"mix": stretch._asdict(), "sets": sets}

    def restore(self, state: dict[str, Any], position: int) -> None:
        self.mix.go_on_from(saved_stretch(state), position)
        for each, its_state in zip(self.sets, state.get("sets", []), strict=False):  # a fork may have more
            each.restore(its_state)


def contiguous(indices: Iterable[int], width: int) -> list[list[Span]]:
    return [[(index * width, (index + 1) * width)] for index in indices]


class ValidationRows:
    """The rows that every validation scores. They are made in the same way as the training rows."""

    def __init__(self, cfg: RunConfig, data: Data) -> None:
        self.data = data
        self.width = cfg.seq_len + 1
        self.notes: list[str] = []
        self.spans: list[list[Span]] = []
        most = most_validation_rows(cfg)
        if data.holds_conversations:
            packed = conversations_in(data.val, data, self.width, "validation")
            chosen = np.random.RandomState(42).permutation(len(packed))[:most]
            self.spans = [packed.spans(index) for index in chosen.tolist()]
            self.notes += map(data.named, packed.notes("validation"))
        elif cfg.packing == "best_fit":
            self.spans = pack_once(data.val, data.bos, self.width, most)
        elif data.val.length >= self.width:
            chosen = validation_rows(cfg, data.val.length)
            self.spans = contiguous(chosen.tolist(), self.width)
        if not self.spans:
            raise UserError(data.named(no_validation_row(cfg, data.val.length)))

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, indices: Iterable[int]) -> Tensor:
        """The tokens of these rows, [len(indices), T + 1]."""
        rows = [self.spans[index] for index in indices]
        return read_rows(self.data, self.data.val, rows, self.width)

    def first_few(self) -> list[Tensor]:
        """The rows on which an edited model is checked at its full size, each [T + 1]."""
        return list(self.take(range(min(len(self), 8))))

    def scored_targets(self, rows: Tensor) -> Tensor:
        """[B, T + 1] to [B, T]: whether each target counts. In conversations, only the assistant's do."""
        if self.data.holds_conversations:
            return assistant_targets(rows, self.data.bos, self.data.special_tokens)
        return torch.ones_like(rows[:, 1:], dtype=torch.bool)

    def share(self, world: World, count: int | None = None) -> Tensor:
        """This rank's part of the first `count` rows, or of all: rows r, r + world size and so on."""
        indices = range(len(self))[:count]
        return self.take(indices[world.rank :: world.size])


class RowCounts(NamedTuple):
    per_epoch: list[int]  # of each set
    tokens_per_row: float  # of the first set, with those that packing discards
    validation: int  # of all the sets
    notes: list[str]


def count_rows(cfg: RunConfig, data: Data | None, train_tokens: int, val_tokens: int) -> RowCounts:
    """For --describe. The two sizes stand in for data that cannot be read yet."""
    if data:
        loader = Loader(cfg, data)
        notes = list(loader.notes)
        validation_count = 0
        for each in loader.sets:
            validation = ValidationRows(cfg, each.data)
            validation_count += len(validation)
            notes += validation.notes
        per_epoch = [each.per_epoch for each in loader.sets]
        return RowCounts(per_epoch, loader.sets[0].tokens_per_row, validation_count, notes)

    share_kept = USUAL_SHARE_KEPT if cfg.packing == "best_fit" else 1
    validation_count = len(validation_rows(cfg, val_tokens))
    return RowCounts(
        per_epoch=[epoch_rows(cfg, train_tokens)],
        tokens_per_row=(cfg.seq_len + 1) / share_kept,
        validation=validation_count,
        notes=[],
    )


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
