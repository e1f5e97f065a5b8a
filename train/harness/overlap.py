"""Find how much of one corpus, such as the validation tokens, stands in another, at any offset.

Both are compared by their letters. Some passages of about fifty words are marks: the same text has the same marks
wherever it stands, so a small part of the passages speaks for all. Each distinct mark counts once, so that a licence or
a system prompt in every document counts as one passage. Documents and lines that are shorter are compared whole.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.corpus import SCAN_LIMIT, Corpus
from harness.letters import MOST_IN_LINES, MOST_SHARED, Copies, HeldRows, Spans, Spelling, Table, Text
from harness.vocabulary import cached_gpt2_vocabulary

# Stray repeats are single documents. A run of documents is a leak, even if it is a small share.
LEAST_SLICE = 0.005  # of the letters
LEAST_SLICE_DOCUMENTS = 4
PASSAGE = 224  # letters

# All of these are in tokens.
REMOTE_SCAN_LIMIT = 2**25
MOST_MARKED = 2**27  # from the start
MOST_IN_ROW_INDEX = 2**24  # likewise
READ_AT_ONCE = 2**20
MARGIN = 256  # by which blocks overlap, so that a passage at the end of one is whole
PROBE_TOKENS = 1024

CHEAP_PROBES = 2**12
MOST_PROBES = 2**15
THREADS = 4  # numpy releases the interpreter's lock

Block = tuple[int, int]  # the tokens of a corpus from a start up to a stop


@dataclass(frozen=True)
class Overlap:
    share: float  # of the distinct text; a lower bound if the other corpus was too large to read through
    is_leak: bool
    file: str  # of the other corpus, where most was found
    share_in_rows: float = 0.0  # the part that was found as whole documents


NO_OVERLAP = Overlap(0.0, False, "")


@functools.cache
def spelling_for(tokenizer: str, vocab: int, bos: int, stored: bytes | None) -> Spelling:
    """`stored` is the tokenizer.json of the data or the run, if it has one."""
    if tokenizer == "bytes":
        return Spelling.of_bytes(bos)
    if stored:
        return Spelling.of_tokenizer(stored, bos)
    if tokenizer == "gpt2" and (cached := cached_gpt2_vocabulary()):
        return Spelling.of_gpt2(cached, bos)
    return Spelling.of_ids(vocab, bos)


def blocks_in(length: int) -> list[Block]:
    return [(at, min(at + READ_AT_ONCE, length) + MARGIN) for at in range(0, length, READ_AT_ONCE)]


def file_at(corpus: Corpus, token: int) -> str:
    return corpus.shards[int(np.searchsorted(corpus.edges, corpus.start + token, side="right")) - 1].name


def true_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of True starts, and where it has ended."""
    padded = np.concatenate([[False], mask, [False]])  # so the changes come in pairs
    changes = np.flatnonzero(padded[1:] != padded[:-1])
    return changes[0::2], changes[1::2]


class MarksInText(NamedTuple):
    places: np.ndarray  # (finds,) in the text
    marks: np.ndarray  # (finds,) indices among the distinct marks
    is_mostly_ours: bool


class Marks:
    """The marks of one corpus, and which of them have been found in another."""

    def __init__(self, corpus: Corpus, spelling: Spelling) -> None:
        self.tokens = min(corpus.length, MOST_MARKED)
        self.one_in = min(128, max(8, self.tokens // 2**13))  # passages; a small corpus gets denser marks
        self.letters = 0
        hashes = []
        places = []
        document_starts = []
        for block in blocks_in(self.tokens):
            tokens = corpus.read(*block)
            text = spelling.text(tokens)
            own_length = text.length - spelling.text(tokens[READ_AT_ONCE:]).length  # the margin is the next block's
            picked = text.picked_places(self.one_in, PASSAGE)
            picked = picked[picked < own_length]
            hashes.append(text.passage_hashes(picked, PASSAGE))
            places.append(self.letters + picked)
            starts = text.documents.starts
            document_starts.append(self.letters + starts[starts < own_length])
            self.letters += own_length
        self.places = np.concatenate(places)  # of every mark, in the order of the text
        self.document_starts = np.concatenate(document_starts)
        # The distinct marks, and for each place the index of its mark among them.
        distinct, self.index_at_place = np.unique(np.concatenate(hashes), return_inverse=True)
        self.table = Table(distinct)
        self.is_found = np.zeros(len(distinct), bool)

    def in_text(self, text: Text) -> MarksInText:
        places = text.picked_places(self.one_in, PASSAGE)
        theirs, ours = self.table.matches(text.passage_hashes(places, PASSAGE))
        return MarksInText(places[theirs], ours, 2 * len(theirs) >= len(places))

    def add(self, found: MarksInText) -> np.ndarray:
        """Returns the places of those that had not been found before."""
        is_new = ~self.is_found[found.marks]
        self.is_found[found.marks] = True
        return found.places[is_new]

    def share(self) -> float:
        return int(self.is_found.sum()) / max(1, len(self.is_found))

    def has_found_a_slice(self) -> bool:
        """Whether several documents were found one after another, as when two cuts of one text differ a little."""
        first_marks, beyond = true_runs(self.is_found[self.index_at_place])
        starts = self.places[first_marks]
        stops = self.places[beyond - 1]
        documents = np.searchsorted(self.document_starts, stops) - np.searchsorted(self.document_starts, starts)
        is_long = stops - starts >= LEAST_SLICE * self.letters
        return bool(np.any(is_long & (documents >= LEAST_SLICE_DOCUMENTS)))


class Search:
    """The search for one corpus in another."""

    def __init__(self, corpus: Corpus, other: Corpus, spelling: Spelling) -> None:
        self.corpus = corpus
        self.other = other
        self.spelling = spelling
        self.marks = Marks(corpus, spelling)
        self.share_in_rows = 0.0
        self.share_in_lines = 0.0
        self.best_block = (0, 0)  # of the other corpus: the one with the most finds
        self.best_places = np.zeros(0, np.int64)  # of those, in its text

    def note(self, places: np.ndarray, block: Block) -> None:
        if len(places) > len(self.best_places):
            self.best_block = block
            self.best_places = places

    def read_through(self) -> None:
        held = HeldRows(self.spelling.text(self.corpus.read(0, MOST_IN_ROW_INDEX)))

        def search(block: Block) -> tuple[MarksInText, Copies, Copies]:
            text = self.spelling.text(self.other.read(*block))
            return self.marks.in_text(text), held.copied_rows(text), held.copied_lines(text)

        in_rows = Spans.none()  # our letters that were found so
        in_lines = Spans.none()
        blocks = blocks_in(self.other.length)
        with ThreadPoolExecutor(THREADS) as pool:
            for block, (marks, rows, lines) in zip(blocks, pool.map(search, blocks), strict=True):
                in_rows = in_rows.union(rows.held)
                in_lines = in_lines.union(lines.held)
                self.note(np.concatenate([self.marks.add(marks), rows.places, lines.places]), block)
        self.share_in_rows = held.share(in_rows)
        self.share_in_lines = held.share(in_lines)

    def look_for_marks(self, tokens: np.ndarray, start: int) -> bool:
        """Returns whether the tokens are mostly ours, and not all known already."""
        found = self.marks.in_text(self.spelling.text(tokens))
        new_places = self.marks.add(found)
        self.note(new_places, (start, start + len(tokens)))
        return bool(len(new_places)) and found.is_mostly_ours

    def follow(self, at: int) -> None:
        """Read on to both sides of a probe that found our text, in growing blocks, for as long as it is ours."""
        for direction in (1, -1):
            edge = at + PROBE_TOKENS if direction > 0 else at
            size = PROBE_TOKENS
            while 0 < edge < self.other.length:
                next_edge = max(0, edge + direction * size)
                start = min(edge, next_edge)
                stop = max(edge, next_edge)
                if not self.look_for_marks(self.other.read(start, stop + MARGIN), start):
                    break
                edge += direction * size
                size = min(2 * size, READ_AT_ONCE)

    def probe_places(self) -> list[int]:
        """Where to sample a corpus that is too large to read through.

        Up to MOST_PROBES, the probes are so close that no copy of our tokens fits between two. The ends of the files
        are probed too, as a part that was cut off lies there.
        """
        other = self.other
        size = PROBE_TOKENS + MARGIN
        needed = other.length // max(1, self.marks.tokens - size) + 2
        wanted = max(needed, min(10 * needed, CHEAP_PROBES))  # ten times as many also find a tenth of a copy
        spaced = np.linspace(0, other.length - size, min(wanted, MOST_PROBES)).astype(np.int64)
        edges = np.array(other.edges) - other.start
        places = np.concatenate([spaced, edges, edges - size])
        return np.unique(places.clip(0, other.length - size)).tolist()

    def probe(self) -> None:
        places = self.probe_places()
        for first in range(0, len(places), 1024):
            some = places[first : first + 1024]
            probes = self.other.read_many((at, at + PROBE_TOKENS + MARGIN) for at in some)
            for at, tokens in zip(some, probes, strict=True):
                if self.look_for_marks(tokens, at):
                    self.follow(at)

    def overlap(self) -> Overlap:
        share = max(self.marks.share(), self.share_in_rows)
        is_leak = share >= MOST_SHARED or self.marks.has_found_a_slice()
        if self.share_in_lines >= MOST_IN_LINES:
            is_leak = True
            share = max(share, self.share_in_lines)
        return Overlap(share, is_leak, self.file_with_most(), self.share_in_rows)

    def file_with_most(self) -> str:
        other = self.other
        token, _ = self.best_block
        if len(self.best_places):
            middle = int(np.sort(self.best_places)[len(self.best_places) // 2])
            token += self.spelling.token_at(other.read(*self.best_block), middle)
        return file_at(other, token)


def is_read_through(corpus: Corpus) -> bool:
    return corpus.length <= (REMOTE_SCAN_LIMIT if corpus.remote else SCAN_LIMIT)


def find_overlap(corpus: Corpus, other: Corpus, spelling: Spelling) -> Overlap:
    """How much of `corpus` stands in `other`."""
    if not corpus.length or not other.length:
        return NO_OVERLAP
    search = Search(corpus, other, spelling.suited_to(corpus.read(0, READ_AT_ONCE)))
    if is_read_through(other):
        search.read_through()
    else:
        search.probe()
    return search.overlap()
