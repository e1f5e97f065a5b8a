"""Decontamination: take the training tokens from a text, without the documents that repeat held-out text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..common import ALL, map_in_threads
from ..letters import Spans
from ..overlap import TEMPLATE_TOKENS, HeldOut, Matches, SharedRows, whole_documents
from ..progress import Progress
from ..tokenizers.builtin import Tokenizer
from .writers import Tokens

MOST_THREADS = 4  # more would wait for the GIL

# It tokenizes until there are so many tokens or the text ends, and gives all that there are.
Fill = Callable[[int], Tokens]


@dataclass(frozen=True)
class Selection:
    tokens: Tokens  # fewer than were asked for, if the text ends first
    documents_left_out: int
    tokens_left_out: int
    recurring_share: float = 0.0  # see HeldOut.recurring_share
    was_compared: bool = True  # with the held-out text


@dataclass(frozen=True)
class Leniency:
    """What a pass over the text keeps, although it has held-out text."""

    short_repeats: bool  # such as headings
    small_overlaps: bool  # documents that share too little with held-out text to be repeats
    rows: bool  # documents that hold a short held-out one, or that are a short piece of one
    lines: bool  # documents that have a line of a held-out one


@dataclass
class Scan:
    """How far one pass over the text is."""

    at: int  # the next token to compare
    is_in_training: np.ndarray  # (held-out passages,) whether a document that is kept has it
    has_recurring: np.ndarray  # (recurring passages,) likewise
    in_rows: list[Spans]  # by held-out split, the letters that the kept documents have as rows
    in_lines: list[Spans]  # and as lines
    kept: int = 0  # tokens
    documents_left_out: int = 0
    gaps: list[np.ndarray] = field(default_factory=lambda: [np.zeros((0, 2), np.int64)])
    short_repeats: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # digests of those that are kept


def with_margin(tokens: int) -> int:
    """A little more, since some will be dropped, and a file that is continued must be read from its start again."""
    return min(tokens + tokens // 100, ALL)


def documents_within(tokens: Tokens, count: int) -> Iterator[np.ndarray]:
    """The documents that begin among the first `count` tokens. How far the spools reach beyond must change nothing."""
    stop = tokens.next_document(min(count, len(tokens)))
    return whole_documents(tokens.part(0, stop).blocks(), tokens.bos)


def runs_of(is_left_out: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """(runs, 2): where each run of such documents starts and stops. `edges` are the documents' boundaries."""
    return edges[np.flatnonzero(np.diff(is_left_out, prepend=False, append=False))].reshape(-1, 2)


def with_those_of(is_kept: np.ndarray, covered: list[Spans], found: list[SharedRows]) -> list[Spans]:
    """`covered`, and what the kept documents share. Both lists are by held-out split."""
    return [spans.union(held.where(is_kept[owners])) for spans, (owners, held) in zip(covered, found, strict=True)]


@dataclass
class Decontamination:
    fill: Fill
    start: int  # of training in the text
    budget: int
    workers: int
    progress: Progress
    holds_conversations: bool = False

    def take(self, scan: Scan, matches: Matches, keeps: Leniency) -> None:
        """Documents after the one that fills the budget count for nothing."""
        is_kept_anyway = matches.is_repeat & matches.is_short & keeps.short_repeats
        is_left_out = matches.is_repeat & ~is_kept_anyway
        if not keeps.small_overlaps:
            is_left_out[matches.shared.owners] = True
        for is_allowed, found in ((keeps.rows, matches.rows), (keeps.lines, matches.lines)):
            for shared in found:
                is_left_out[shared.owners] |= not is_allowed
        kept_lengths = np.where(is_left_out, 0, matches.lengths)  # (documents,)
        kept = scan.kept + np.cumsum(kept_lengths)  # (documents,) the training tokens after each
        needed = min(int(np.searchsorted(kept, self.budget)) + 1, len(kept))
        edges = scan.at + np.cumsum(np.append(0, matches.lengths[:needed]))  # (needed + 1,) places in the text

        scan.gaps.append(runs_of(is_left_out[:needed], edges))
        scan.documents_left_out += int(is_left_out[:needed].sum())
        scan.short_repeats = np.union1d(scan.short_repeats, matches.digests[:needed][is_kept_anyway[:needed]])
        is_kept = ~is_left_out & (np.arange(len(is_left_out)) < needed)
        owners, rows = matches.shared
        scan.is_in_training[rows[is_kept[owners]]] = True
        owners, rows = matches.recurring
        scan.has_recurring[rows[is_kept[owners]]] = True
        scan.in_rows = with_those_of(is_kept, scan.in_rows, matches.rows)
        scan.in_lines = with_those_of(is_kept, scan.in_lines, matches.lines)
        scan.kept = int(kept[needed - 1])
        scan.at = int(edges[-1])

    def scan(self, held: HeldOut, keeps: Leniency) -> Scan:
        nothing = [Spans.none()] * len(held.split_rows)
        is_in_training = np.zeros(len(held.passages), bool)
        scan = Scan(self.start, is_in_training, np.zeros(len(held.recurring), bool), in_rows=nothing, in_lines=nothing)
        threads = min(self.workers, MOST_THREADS)
        more = self.budget  # tokens to ask for in the next round
        while scan.kept < self.budget:
            text = self.fill(scan.at + more)
            if len(text) <= scan.at:
                break
            # Doubling keeps the rounds few where a long stretch is all repeats.
            more = 2 * more if scan.at > self.start else 0
            blocks = whole_documents(text.part(scan.at, len(text)).blocks(), text.bos)
            for matches in map_in_threads(held.compare, blocks, threads, ahead=threads):
                self.take(scan, matches, keeps)
                self.progress.comparing(scan.at - self.start)
                if scan.kept >= self.budget:
                    break
            more = max(more, with_margin(self.budget - scan.kept))
        return scan

    def clean_scan(self, held: HeldOut) -> Scan:
        """What is harmless in one document may add up to much of a held-out split. Then a stricter pass drops it."""
        if self.holds_conversations:
            # A short one is a whole question with its answer, and different ones often share a prompt, which no
            # loss is taken on.
            return self.scan(held, Leniency(short_repeats=False, small_overlaps=True, rows=False, lines=True))
        keeps = Leniency(short_repeats=True, small_overlaps=True, rows=True, lines=True)
        while True:
            scan = self.scan(held, keeps)
            allowed = Leniency(
                short_repeats=keeps.short_repeats and held.are_negligible(scan.short_repeats),
                small_overlaps=keeps.small_overlaps and held.are_few(scan.is_in_training),
                rows=keeps.rows and held.are_few_rows(scan.in_rows),
                lines=keeps.lines and held.are_few_lines(scan.in_lines),
            )
            if allowed == keeps:
                return scan
            keeps = allowed

    def run(
        self, held_out: list[Iterable[np.ndarray]], tokenizer: Tokenizer, harmless: Iterable[np.ndarray]
    ) -> Selection:
        text = self.fill(self.start + self.budget)
        sample = documents_within(text.part(self.start, len(text)), min(self.budget, TEMPLATE_TOKENS))
        chat_tokens = tokenizer.chat_tokens if self.holds_conversations else None
        held = HeldOut(held_out, sample, tokenizer.spelling(), tokenizer.vocab_size, harmless, chat_tokens)
        scan = self.clean_scan(held)
        length = scan.kept if self.holds_conversations else min(scan.kept, self.budget)  # the last one stays whole
        stop = self.start + length
        gaps = np.concatenate(scan.gaps)
        tokens = replace(self.fill(scan.at), start=self.start, stop=stop, gaps=gaps)
        # In conversations, such text is a prompt, which is not scored, or one of the replies to choose among.
        recurring = 0.0 if self.holds_conversations else held.recurring_share(scan.has_recurring)
        return Selection(tokens, scan.documents_left_out, scan.at - self.start - scan.kept, recurring)
