"""Find the training documents that repeat held-out text, whole or in large part.

Texts are compared by their letters. A document is known by a digest, and by the hashes of some of its passages. A
passage's own first letters decide whether it is among those, so the same ones are picked wherever the text recurs.
Documents and lines that are too short for that are looked for whole. Memory grows with the held-out text alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .dialogues import HeldDialogues, has_dialogues
from .examples import HeldExamples
from .letters import MOST_IN_LINES, MOST_SHARED, Copies, HeldRows, Spans, Spelling, Table, Text

PICKED_PER_PASSAGE = 3.5  # so many of the picked passages begin within the length of one
MANY_PASSAGES = 32  # a document that shares so many is a repeat, however long it is
NEARLY_ALL = 0.9  # of a document's passages: if so many are held-out ones, it is a repeat though they be templates
USUAL_SHARE = 0.25  # of the documents: a passage that so many have, such as a system prompt, shows nothing at all
USUAL_COUNT = 100  # and nor does one that so many different documents have, as each of a dozen system prompts
FEW_DOCUMENTS = 10  # fewer may be versions of one text, even if they are all that there are
MOST_RECURRING = 0.25  # of a held-out split's different passages may be templates of only some of the documents
FEW_TEMPLATES = 2048  # letters, as in some instructions, which may be all that a small split has
NEGLIGIBLE_SHARE = 0.02  # of a held-out split: up to here, short documents such as headings may recur in training
TEMPLATE_TOKENS = 2**23  # of training text, in which templates are looked for
LEAST_HELD_TOKENS = 2**25  # of a source's validation, and of its test text, that training is compared with


def passage_length(vocab_size: int) -> int:
    """In letters. Fewer would match stock phrases. A model of single bytes has a short context, so it gets half."""
    return 56 if vocab_size <= 512 else 112


def whole_documents(blocks: Iterable[np.ndarray], bos: int) -> Iterator[np.ndarray]:
    """The same tokens, in blocks that each begin with a BOS and end with a document's end."""
    begun: list[np.ndarray] = []
    for block in blocks:
        starts = np.flatnonzero(block == bos)
        if not len(starts):
            begun.append(block)
            continue
        last_start = starts[-1]  # the document that begins here may go on in the next block
        whole = np.concatenate([*begun, block[:last_start]])
        begun = [block[last_start:]]
        if len(whole):
            yield whole
    if begun:
        yield np.concatenate(begun)


def joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint16), *blocks])


def find(table: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which keys are in a sorted table, and the rows of those."""
    if not len(table):
        return np.zeros(len(keys), bool), np.zeros(0, int)
    rows = np.searchsorted(table, keys)
    rows = np.minimum(rows, len(table) - 1)  # a key beyond the table's last has no row
    is_there = table[rows] == keys
    return is_there, rows[is_there]


@dataclass(frozen=True)
class Documents:
    lengths: np.ndarray  # (documents,) letters
    digests: np.ndarray  # (documents,)
    passages: np.ndarray  # (passages,) hashes
    owners: np.ndarray  # (passages,) the document of each

    @classmethod
    def of(cls, text: Text, length: int) -> Documents:
        """`length` is a passage's."""
        places = text.picked_in_documents(round(length / PICKED_PER_PASSAGE), length)
        passages = text.passage_hashes(places, length)
        return cls(text.documents.lengths, text.document_digests, passages, text.owners(places))

    @classmethod
    def joined(cls, parts: list[Documents]) -> Documents:
        firsts = np.cumsum([0, *(len(part.lengths) for part in parts)])  # the number of each part's first document
        return cls(
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.digests for part in parts]),
            np.concatenate([part.passages for part in parts]),
            np.concatenate([part.owners + first for part, first in zip(parts, firsts, strict=False)]),
        )

    def without(self, passages: np.ndarray) -> Documents:
        """`passages` are sorted."""
        if not len(passages):
            return self
        is_there, _ = find(passages, self.passages)
        return replace(self, passages=self.passages[~is_there], owners=self.owners[~is_there])

    def passage_counts(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=len(self.lengths))

    def documents_with(self, passages: np.ndarray) -> np.ndarray:
        """How many different documents have each of these passages, all of which occur."""
        # A passage counts once in a document, and identical documents count as one.
        pair_hashes = self.passages ^ self.digests[self.owners]
        _, once = np.unique(pair_hashes, return_index=True)
        known, counts = np.unique(self.passages[once], return_counts=True)
        return counts[np.searchsorted(known, passages)]


class SharedPassages(NamedTuple):
    """The held-out passages that a block's documents have. Both arrays have one entry for each such pair."""

    owners: np.ndarray  # the document in the block
    rows: np.ndarray  # the passage's row in HeldOut.passages

    def where(self, is_wanted: np.ndarray) -> SharedPassages:
        return SharedPassages(self.owners[is_wanted], self.rows[is_wanted])


class SharedRows(NamedTuple):
    """The rows or the lines that a block's documents share with one held-out split, with one entry for each."""

    owners: np.ndarray  # the document in the block
    held: Spans  # in the split's letters


@dataclass(frozen=True)
class Matches:
    """What the comparison found. Each array has one entry for each document of a block."""

    lengths: np.ndarray  # in tokens, with the BOS
    digests: np.ndarray
    is_repeat: np.ndarray
    is_short: np.ndarray  # too short to have been more than a heading or a phrase
    shared: SharedPassages  # without templates
    recurring: SharedPassages  # whose rows are those of HeldOut.recurring
    rows: list[SharedRows]  # by held-out split, without templates
    lines: list[SharedRows]  # likewise


def template_frequency(document_count: int) -> float:
    """A template, such as a licence, is in so many documents. The root suits a small text: 5 of 25, or 30 of 900."""
    return max(3, min(math.sqrt(document_count), USUAL_COUNT))


class SplitRows:
    """One held-out split, compared row by row."""

    def __init__(self, text: Text, training: Text, frequency: float) -> None:
        """A row or a line is a template if `frequency` different documents have it."""
        self.held = HeldRows(text)
        digests = training.document_digests.view(np.int64)

        def template_starts(found: Copies) -> np.ndarray:
            pairs = np.stack([found.held.starts, digests[training.owners(found.places)]])  # (2, finds)
            starts, counts = np.unique(np.unique(pairs, axis=1)[0], return_counts=True)
            return starts[1 + counts >= frequency]  # the held-out document has it too

        self.template_rows = template_starts(self.held.copied_rows(training))
        self.template_lines = template_starts(self.held.copied_lines(training))

    def rows_in(self, text: Text) -> SharedRows:
        return shared_rows(text, self.held.copied_rows(text), self.template_rows)

    def lines_in(self, text: Text) -> SharedRows:
        return shared_rows(text, self.held.copied_lines(text), self.template_lines)


def shared_rows(text: Text, found: Copies, template_starts: np.ndarray) -> SharedRows:
    found = found.where(~np.isin(found.held.starts, template_starts))
    return SharedRows(text.owners(found.places), found.held)


class HeldOut:
    """Validation and test text, ready to be compared with."""

    def __init__(
        self,
        splits: list[Iterable[np.ndarray]],
        training: Iterable[np.ndarray],
        spelling: Spelling,
        vocab_size: int,
        harmless: Iterable[np.ndarray] = (),
        chat_tokens: Mapping[str, int] | None = None,
    ) -> None:
        """Every block is of whole documents. `training`, the start of the training text, helps to find templates.

        The passages of `harmless` may recur anywhere, and are not compared. `chat_tokens` are for conversations.
        """
        held_tokens = [joined(blocks) for blocks in splits]
        sample_tokens = joined(training)
        self.spelling = spelling = spelling.suited_to(sample_tokens)
        self.length = passage_length(vocab_size)
        self.harmless = np.unique(Documents.of(spelling.text(joined(harmless)), self.length).passages)
        texts = [spelling.text(tokens) for tokens in held_tokens]
        parts = [Documents.of(text, self.length).without(self.harmless) for text in texts]
        self.splits = [(part.digests, part.lengths) for part in parts]
        self.split_passages = [np.unique(part.passages) for part in parts]
        held = Documents.joined(parts)
        self.digests = np.unique(held.digests)
        self.passage_counts = held.passage_counts()

        passages, first = np.unique(held.passages, return_index=True)
        sample = spelling.text(sample_tokens)
        both = Documents.joined([held, Documents.of(sample, self.length)])
        document_count = len(np.unique(both.digests))
        frequencies = both.documents_with(passages)  # (passages,) how many documents have each
        frequency = template_frequency(document_count)
        is_template = frequencies >= frequency
        is_usual = frequencies >= min(USUAL_SHARE * document_count, USUAL_COUNT)
        is_distinctive = ~(is_template & is_usual)
        is_in_only_some = frequencies < max(USUAL_SHARE * document_count, FEW_DOCUMENTS)
        self.recurring = passages[is_template & is_in_only_some]
        self.passages = passages[is_distinctive]
        self.owners = held.owners[first[is_distinctive]]
        self.is_template = is_template[is_distinctive]
        self.table = Table(self.passages)
        self.split_rows = [SplitRows(text, sample, frequency) for text in texts if text.length]
        self.chat_searches: list[HeldExamples | HeldDialogues] = []
        if chat_tokens:
            all_held = joined(held_tokens)
            self.chat_searches.append(HeldExamples(all_held, sample_tokens, spelling, chat_tokens, frequency))
            if has_dialogues(all_held, spelling.bos, chat_tokens):  # or else its exchanges are its rows
                self.chat_searches.append(HeldDialogues(all_held, sample_tokens, spelling, chat_tokens, frequency))

    def passages_in(self, documents: Documents) -> SharedPassages:
        theirs, rows = self.table.matches(documents.passages)
        owners = documents.owners[theirs]
        owners, rows = np.unique(np.stack([owners, rows]), axis=1)  # a passage counts once in a document
        return SharedPassages(owners, rows)

    def without_templates(self, found: SharedPassages) -> SharedPassages:
        return found.where(~self.is_template[found.rows])

    def shares_much(self, documents: Documents, found: SharedPassages) -> np.ndarray:
        """Whether each is mostly held-out text, holds most of a held-out document, or has a long stretch of one."""
        counts = documents.passage_counts()
        held_counts = np.bincount(found.owners, minlength=len(counts))  # (documents,) templates included
        is_much = held_counts >= np.maximum(2, NEARLY_ALL * counts)

        owners, rows = self.without_templates(found)
        shared = np.bincount(owners, minlength=len(counts))  # (documents,) templates left out
        is_much |= (shared >= MANY_PASSAGES) | is_most(shared, counts)

        # A long document may hold the whole of a short held-out one, so the passages are also counted for each pair.
        pairs = np.stack([owners, self.owners[rows]])  # (2, shared passages) a training and a held-out document
        (ours, theirs), in_pair = np.unique(pairs, axis=1, return_counts=True)
        holds_most_of_one = is_most(in_pair, self.passage_counts[theirs])  # (different pairs,)
        is_much[ours[holds_most_of_one]] = True
        return is_much

    def compare(self, block: np.ndarray) -> Matches:
        text = self.spelling.text(block)
        documents = Documents.of(text, self.length).without(self.harmless)
        is_same, _ = find(self.digests, documents.digests)
        found = self.passages_in(documents)
        is_repeat = is_same | self.shares_much(documents, found)
        is_recurring, recurring_rows = find(self.recurring, documents.passages)
        for search in self.chat_searches:
            is_repeat[search.repeats_in(block)] = True
        return Matches(
            lengths=np.diff(np.flatnonzero(block == self.spelling.bos), append=len(block)),
            digests=documents.digests,
            is_repeat=is_repeat,
            is_short=documents.lengths < self.length // 2,
            shared=self.without_templates(found),
            recurring=SharedPassages(documents.owners[is_recurring], recurring_rows),
            rows=[split.rows_in(text) for split in self.split_rows],
            lines=[split.lines_in(text) for split in self.split_rows],
        )

    def recurring_share(self, is_in_training: np.ndarray) -> float:
        """The largest share of a held-out split that many training documents repeat, or 0 if it may be boilerplate.

        A licence is the same passages each time. Where there are many different ones, they are the text itself.
        `is_in_training` marks some of `self.recurring`.
        """
        shares = [0.0]
        for passages in self.split_passages:
            is_there, _ = find(self.recurring[is_in_training], passages)
            letters = is_there.sum() * self.length / PICKED_PER_PASSAGE
            if letters > FEW_TEMPLATES and is_there.mean() > MOST_RECURRING:
                shares.append(float(is_there.mean()))
        return max(shares)

    def are_few(self, is_in_training: np.ndarray) -> bool:
        """Whether the passages that are marked, among `self.passages`, are within the limit for each held-out split."""
        in_training = self.passages[is_in_training]
        for passages in self.split_passages:
            is_there, _ = find(in_training, passages)
            if is_there.sum() > MOST_SHARED * len(passages):
                return False
        return True

    def are_few_rows(self, covered: list[Spans]) -> bool:
        """`covered` has the letters of each held-out split that are in training so."""
        return self.largest_share(covered) < MOST_SHARED

    def are_few_lines(self, covered: list[Spans]) -> bool:
        return self.largest_share(covered) < MOST_IN_LINES

    def largest_share(self, covered: list[Spans]) -> float:
        shares = [split.held.share(spans) for split, spans in zip(self.split_rows, covered, strict=True)]
        return max(shares, default=0.0)

    def are_negligible(self, digests: np.ndarray) -> bool:
        """Whether the documents with these digests are next to nothing of each held-out split."""
        for held_digests, lengths in self.splits:
            repeated_letters = lengths[np.isin(held_digests, digests)].sum()
            if repeated_letters > NEGLIGIBLE_SHARE * lengths.sum():
                return False
        return True


def is_most(shared: np.ndarray, passages: np.ndarray) -> np.ndarray:
    return (shared >= 2) & (2 * shared > passages)
