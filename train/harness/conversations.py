"""Rows of whole conversations, and which of their tokens are trained on.

In a token file a conversation is a document: BOS, then turns between special tokens. A user's text never becomes a
special token, so the ids alone say who is speaking, and no mask is stored.
"""

from __future__ import annotations

import array
import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from harness.corpus import Corpus, Span
from harness.packing import Buffer

BUFFERED_CONVERSATIONS = 100
ASSISTANT_START = "<|assistant_start|>"
ASSISTANT_END = "<|assistant_end|>"
OUTPUT_START = "<|output_start|>"
OUTPUT_END = "<|output_end|>"


def trained_targets(rows: Tensor, bos: int, special_tokens: Mapping[str, int]) -> Tensor:
    """[B, T + 1] tokens to [B, T]: whether each target is trained on. To train on the prompts too, edit this."""
    return assistant_targets(rows, bos, special_tokens)


def assistant_targets(rows: Tensor, bos: int, special_tokens: Mapping[str, int]) -> Tensor:
    """The targets that validation scores, as [B, T]. With any others, a loss could not be compared with a baseline's.

    They are the tokens after assistant_start up to and including assistant_end, less a tool's output with its two
    special tokens. A row of padding has none.
    """
    inputs = rows[:, :-1]
    targets = rows[:, 1:]
    output_start = special_tokens[OUTPUT_START]
    opens = (inputs == special_tokens[ASSISTANT_START]) | (inputs == special_tokens[OUTPUT_END])
    # A conversation that was cut within a reply ends at the next BOS.
    closes = (inputs == special_tokens[ASSISTANT_END]) | (inputs == output_start) | (inputs == bos)

    places = torch.arange(1, inputs.size(1) + 1, device=rows.device)  # from 1, so that 0 stands for none yet
    last_opening = (places * opens).cummax(1).values
    last_closing = (places * closes).cummax(1).values
    return (last_opening > last_closing) & (targets != bos) & (targets != output_start)


def find_conversations(corpus: Corpus, bos: int, assistant_start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's start, its length, and how many of its tokens come before its first trained one."""
    starts = [np.empty(0, np.int64)]
    replies = []
    for at, block in corpus.blocks():
        starts.append(at + np.flatnonzero(block == bos))
        replies.append(at + np.flatnonzero(block == assistant_start) + 1)
    all_starts = np.concatenate(starts)
    all_replies = np.concatenate([*replies, [corpus.length]])  # the last stands in where no reply follows
    first_replies = all_replies[all_replies.searchsorted(all_starts)]
    return all_starts, np.diff(all_starts, append=corpus.length), first_replies - all_starts


def pack_whole(conversations: Iterator[tuple[int, int]], width: int) -> Iterator[list[Span]]:
    """Best fit, but a row that nothing more fits into stays short. No conversation may be longer than a row."""
    buffer = Buffer()
    row: list[Span] = []
    room = width
    while True:
        for start, length in itertools.islice(conversations, BUFFERED_CONVERSATIONS - len(buffer)):
            buffer.add(start, length)
        if span := buffer.take_longest_within(room):
            row.append(span)
            room -= span[1] - span[0]
        elif row:
            yield row
            row = []
            room = width
        else:
            return


class PackedConversations:
    """All the rows of one epoch. They are packed ahead of training, so every rank knows how many there are."""

    def __init__(self, corpus: Corpus, bos: int, assistant_start: int, width: int) -> None:
        starts, lengths, prompt_lengths = find_conversations(corpus, bos, assistant_start)
        cut_lengths = np.minimum(lengths, width)
        has_targets = prompt_lengths < cut_lengths
        self.width = width
        self.total = len(starts)
        self.cut = int(np.count_nonzero((lengths > width) & has_targets))
        self.left_out = int(np.count_nonzero(~has_targets))

        kept = zip(map(int, starts[has_targets]), map(int, cut_lengths[has_targets]), strict=True)
        self.bounds = array.array("q")  # each span's start and stop, row after row; lists would take 7 times the memory
        self.edges = array.array("q", [0])  # where each row's bounds begin
        for row in pack_whole(kept, width):
            self.bounds.extend(itertools.chain.from_iterable(row))
            self.edges.append(len(self.bounds))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def spans(self, index: int) -> list[Span]:
        bounds = self.bounds[self.edges[index] : self.edges[index + 1]]
        return list(zip(bounds[::2], bounds[1::2], strict=True))

    def notes(self, part: str) -> list[str]:
        notes = []
        among = f"of the {self.total:,} {part} conversations"
        if self.cut:
            notes.append(f"{self.cut:,} {among} are longer than a row, and are cut to {self.width:,} tokens")
        if self.left_out:
            notes.append(f"{self.left_out:,} {among} are left out, as they have no reply within {self.width:,} tokens")
        return notes


@functools.lru_cache(maxsize=16)  # the points of a sweep ask again
def pack_conversations(corpus: Corpus, bos: int, assistant_start: int, width: int) -> PackedConversations:
    return PackedConversations(corpus, bos, assistant_start, width)
