"""Corpora that are made for a search: of documents, of other corpora, or of parts of their rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from harness.corpus import Corpus
from harness.letters import STOCK_COUNT
from harness.token_formats import Shard


def in_memory(tokens: np.ndarray) -> Corpus:
    return Corpus([Shard("the text", len(tokens), lambda start, stop: tokens[start:stop])])


def corpus_of(documents: Sequence[np.ndarray], bos: int) -> Corpus:
    """`documents` are tokens without their BOS."""
    pieces = [np.zeros(0, np.int64)]
    for document in documents:
        pieces += [np.array([bos]), document.astype(np.int64)]
    return in_memory(np.concatenate(pieces))


def last_marked(is_marked: np.ndarray) -> np.ndarray:
    """For each place, the last marked one up to it, or 0."""
    return np.maximum.accumulate(np.arange(len(is_marked)) * is_marked)


def starts_of_documents(tokens: np.ndarray, width: int, bos: int) -> Corpus:
    """At most `width` tokens of each."""
    offsets = np.arange(len(tokens)) - last_marked(tokens == bos)
    return in_memory(tokens[offsets < width])


def joined(corpora: Sequence[Corpus]) -> Corpus:
    """End to end. Each may be only a stretch of its files."""
    return Corpus([Shard(corpus.shards[0].name, corpus.length, corpus.read) for corpus in corpora])


def row_length_of(corpus: Corpus) -> int:
    """That of the 2-D arrays that hold it; 0 if they have several, or if it is flat."""
    lengths = {getattr(shard, "row_length", 0) for shard in corpus.shards}  # an older release's Shard has none
    return lengths.pop() if len(lengths) == 1 else 0


def parts_of_rows(corpus: Corpus, columns: slice, bos: int) -> Corpus:
    """The same columns of each whole row, as a document, less those that many rows share. They are read when needed."""
    width = row_length_of(corpus)
    skipped = -corpus.start % width
    new_width = 1 + len(range(width)[columns])

    def read(start: int, stop: int) -> np.ndarray:
        first = start // new_width
        beyond = -(-stop // new_width)
        rows = corpus.read(skipped + first * width, skipped + beyond * width).reshape(-1, width)
        documents = np.insert(rows[:, columns].astype(np.int64), 0, bos, axis=1)  # (rows, new_width)
        _, index, counts = np.unique(documents, axis=0, return_inverse=True, return_counts=True)
        documents[counts[index.ravel()] >= STOCK_COUNT] = bos  # such as an instruction, or padding
        return documents.ravel()[start - first * new_width : stop - first * new_width]

    count = max(0, corpus.length - skipped) // width
    return Corpus([Shard(corpus.shards[0].name, count * new_width, read)])
