"""Whether validation and training share less than a passage at a time: as short rows, lines, windows or chunks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.corpora import parts_of_rows, row_length_of
from harness.corpus import Corpus
from harness.letters import MOST_IN_LINES, MOST_SHARED, STOCK_COUNT, Spans, Spelling, Table, Text, count_up
from harness.overlap import NO_OVERLAP, PASSAGE, READ_AT_ONCE, Overlap, blocks_in, find_overlap, is_read_through
from harness.repeats import hash_of_each

LONGEST_WINDOW = 512  # tokens; longer ones share whole passages
SHORTEST_JOINT = 32  # letters that two chunks have in common
FEWEST_CHUNKS = 4
FEWEST_LINES = 32
SHORTEST_LINES = 10  # tokens, on average; what recurs more often may be the space between words
MOST_IN_CHUNK_INDEX = 2**17  # validation tokens


def rows_of(corpus: Corpus, width: int, shift: int = 0) -> Iterator[np.ndarray]:
    """A hash of each whole row, in blocks. With a shift, the rows are cut so many tokens later."""
    size = READ_AT_ONCE // width * width
    for start in range(-corpus.start % width + shift, corpus.length, size):
        tokens = corpus.read(start, start + size).astype(np.uint64)
        yield hash_of_each(tokens[: len(tokens) // width * width].reshape(-1, width))


def find_rows(val: Corpus, trained: Corpus, _: Spelling) -> Overlap:
    """Rows of 2-D arrays that both have. Without a BOS, nothing else shows where such an example begins."""
    width = row_length_of(trained)
    if not (4 <= width <= LONGEST_WINDOW and row_length_of(val) == width and val.length >= 3 * width):
        return NO_OVERLAP
    # Short pieces of running text recur by chance, and then do so wherever they are cut.
    ours, shifted = (np.unique(next(rows_of(val, width, shift))) for shift in (0, width // 2))
    is_found = np.zeros(len(ours), bool)
    is_found_shifted = np.zeros(len(shifted), bool)
    for theirs in rows_of(trained, width):
        is_found |= np.isin(ours, theirs)
        is_found_shifted |= np.isin(shifted, theirs)
    share = float(is_found.mean())
    is_leak = is_found.sum() >= FEWEST_CHUNKS and share >= MOST_SHARED + 2 * is_found_shifted.mean()
    return Overlap(share, bool(is_leak), trained.shards[0].name)


def evenly_spaced_ids(tokens: np.ndarray) -> list[int]:
    """The few that recur most evenly, as a line break does. The gaps of most ids vary as much as their mean."""
    places = np.argsort(tokens, kind="stable")
    ids, firsts = np.unique(tokens[places], return_index=True)
    variations = {}
    for token, its_places in zip(ids.tolist(), np.split(places, firsts[1:]), strict=True):
        gaps = np.diff(its_places)
        if len(gaps) >= FEWEST_LINES and SHORTEST_LINES <= gaps.mean() <= LONGEST_WINDOW:
            variations[token] = gaps.std() / gaps.mean()
    return [token for token in sorted(variations, key=variations.__getitem__)[:3] if variations[token] < 0.8]


def find_lines(val: Corpus, trained: Corpus, spelling: Spelling) -> Overlap:
    """Examples of one line each, where the tokenizer is unknown, and with it the id that ends a line."""
    if any(b"\n" in piece for piece in spelling.pieces):
        return NO_OVERLAP
    for token in evenly_spaced_ids(val.read(0, MOST_IN_CHUNK_INDEX)):
        if token != spelling.bos and 0 <= token < len(spelling.pieces):
            pieces = [*spelling.pieces[:token], b"\n", *spelling.pieces[token + 1 :]]
            overlap = find_overlap(val, trained, Spelling(pieces, spelling.bos))
            if overlap.is_leak:
                return overlap
    return NO_OVERLAP


def find_windows(val: Corpus, trained: Corpus, spelling: Spelling) -> Overlap:
    """Windows over one text that were split at random: training rows begin in the middle of validation rows."""
    width = row_length_of(trained)
    if not (4 <= width <= LONGEST_WINDOW and row_length_of(val) == width):
        return NO_OVERLAP
    # Without its first token and any BOS, a row does not match one that merely begins alike, as with one template.
    shifted = parts_of_rows(val, slice(2, None), spelling.bos)
    first_halves = parts_of_rows(trained, slice(width // 2), spelling.bos)
    overlap = find_overlap(shifted, first_halves, spelling)
    return replace(overlap, is_leak=overlap.share >= MOST_IN_LINES)


class Endings:
    """The endings of a text's documents, of each length up to a passage, and which of them begin another text's."""

    def __init__(self, text: Text) -> None:
        self.text = text
        documents = text.documents
        counts = (np.minimum(documents.lengths - 1, PASSAGE) - SHORTEST_JOINT + 1).clip(0)
        lengths = SHORTEST_JOINT + count_up(counts)
        self.spans = Spans(np.repeat(documents.stops, counts) - lengths, lengths)
        self.table = Table(text.passage_hashes(self.spans.starts, SHORTEST_JOINT))
        self.has_begun = np.zeros(len(lengths), bool)  # a document begins with its first letters
        self.is_joint = np.zeros(len(lengths), bool)  # or with all of it

    def look_in(self, other: Text) -> None:
        theirs = other.documents.within(SHORTEST_JOINT, other.length)
        numbers, rows = self.table.matches(other.passage_hashes(theirs.starts, SHORTEST_JOINT))
        self.has_begun[rows] = True
        fits = self.spans.lengths[rows] <= theirs.lengths[numbers]
        rows = rows[fits]
        beginnings = Spans(theirs.starts[numbers[fits]], self.spans.lengths[rows])
        self.is_joint[rows[self.text.digests(self.spans.where(rows)) == other.digests(beginnings)]] = True

    def shares(self) -> tuple[float, float]:
        """Of the letters: those in documents that have a joint, and those in the joints. A stock ending is none."""
        joints = self.spans.where(self.is_joint)
        _, index, counts = np.unique(self.text.digests(joints), return_inverse=True, return_counts=True)
        joints = joints.where(counts[index] < STOCK_COUNT)
        in_documents = self.text.documents.lengths[np.unique(self.text.owners(joints.starts))].sum()
        in_joints = joints.union(Spans.none()).lengths.sum()
        return int(in_documents) / self.text.length, int(in_joints) / self.text.length


def find_chunks(val: Corpus, trained: Corpus, spelling: Spelling) -> Overlap:
    """Documents that were cut with an overlap of less than a passage: training ones begin as validation ones end."""
    ours = spelling.text(val.read(0, MOST_IN_CHUNK_INDEX))
    if not is_read_through(trained) or len(ours.documents.starts) < FEWEST_CHUNKS or not ours.length:
        return NO_OVERLAP
    endings = Endings(ours)
    blocks = blocks_in(trained.length)
    for first in range(8):
        for block in blocks[first::8]:
            endings.look_in(spelling.text(trained.read(*block)))
        if len(blocks) > 16 and endings.shares()[0] < 0.01:  # in an eighth of a large corpus, which will do
            return NO_OVERLAP
    in_documents, in_joints = endings.shares()
    # In text from a small grammar, documents begin like any stretch of others, and mostly go on differently.
    is_chance = 2 * endings.is_joint.sum() < endings.has_begun.sum()
    share = min(1.0, 2 * in_joints)  # the beginnings of chunks are shared as their endings are
    is_leak = in_documents >= MOST_IN_LINES and share >= MOST_SHARED and not is_chance
    return Overlap(share, is_leak, trained.shards[0].name)
