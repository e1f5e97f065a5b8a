"""Whether validation tokens were trained on. Conversations and sliding windows each need a search of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.corpus import Corpus
from harness.letters import MOST_IN_LINES, MOST_SHARED, SHORTEST_ROW, Spelling
from harness.overlap import MOST_IN_ROW_INDEX, NO_OVERLAP, PASSAGE, Overlap, find_overlap, is_read_through
from harness.token_formats import Shard

STOCK_COUNT = 4  # a reply that validation has so often is a label or a stock phrase, which may well recur in training
LONGEST_WINDOW = 512  # tokens; longer ones share whole passages


def corpus_of(documents: Sequence[np.ndarray], bos: int) -> Corpus:
    """`documents` are tokens without their BOS."""
    pieces = [np.zeros(0, np.int64)]
    for document in documents:
        pieces += [np.array([bos]), document.astype(np.int64)]
    tokens = np.concatenate(pieces)
    return Corpus([Shard("the text", len(tokens), lambda start, stop: tokens[start:stop])])


# Conversations


def replies_in(tokens: np.ndarray, bos: int, special_tokens: Mapping[str, int]) -> list[tuple[int, int, int]]:
    """For each reply: where its conversation's first token is, where it starts, and where it stops."""
    conversations = np.append(-1, np.flatnonzero(tokens == bos)) + 1
    starts = np.flatnonzero(tokens == special_tokens["<|assistant_start|>"])
    # A conversation that was cut within a reply ends at the next BOS.
    ends = np.append(np.flatnonzero((tokens == special_tokens["<|assistant_end|>"]) | (tokens == bos)), len(tokens))
    firsts = conversations[np.searchsorted(conversations, starts, side="right") - 1]
    stops = ends[np.searchsorted(ends, starts)]
    return list(zip(firsts.tolist(), starts.tolist(), stops.tolist(), strict=True))


def find_distinctive(pieces: list[np.ndarray], shortest: int, trained: Corpus, spelling: Spelling) -> Overlap:
    """Search for the pieces that are no stock phrases, and have `shortest` letters. The share is of all the pieces."""
    whole = corpus_of(pieces, spelling.bos)
    text = spelling.text(whole.read(0, whole.length))
    lengths = text.documents.lengths
    _, index, counts = np.unique(text.digests(text.documents), return_inverse=True, return_counts=True)
    is_distinctive = (counts[index] < STOCK_COUNT) & (lengths >= shortest)
    distinctive = [pieces[number] for number in np.flatnonzero(is_distinctive)]
    overlap = find_overlap(corpus_of(distinctive, spelling.bos), trained, spelling)
    return replace(overlap, share=overlap.share * int(lengths[is_distinctive].sum()) / max(1, text.length))


def find_replies(val: Corpus, trained: Corpus, spelling: Spelling, special_tokens: Mapping[str, int]) -> Overlap:
    """Only the replies are scored. So a shared system prompt is no leak, and a reply under another prompt may be."""
    tokens = val.read(0, MOST_IN_ROW_INDEX)
    places = replies_in(tokens, spelling.bos, special_tokens)

    # A short reply is taken with the end of its prompt, up to about a passage in all.
    passage_tokens = round(PASSAGE * len(tokens) / max(1, spelling.text(tokens).length))
    exchanges = [tokens[min(start, max(first, stop - passage_tokens)) : stop] for first, start, stop in places]
    overlap = find_distinctive(exchanges, 1, trained, spelling)
    if overlap.share >= MOST_SHARED:
        return replace(overlap, is_leak=True)

    # Different questions may have one answer, so replies alone have the wider limit of lines.
    replies = [tokens[start:stop] for _, start, stop in places]
    overlap = find_distinctive(replies, SHORTEST_ROW, trained, spelling)
    return replace(overlap, is_leak=overlap.share >= MOST_IN_LINES)


# Sliding windows


def row_length_of(corpus: Corpus) -> int:
    """That of the 2-D arrays that hold it; 0 if they have several, or if it is flat."""
    lengths = {getattr(shard, "row_length", 0) for shard in corpus.shards}  # an older release's Shard has none
    return lengths.pop() if len(lengths) == 1 else 0


def parts_of_rows(corpus: Corpus, columns: slice, bos: int) -> Corpus:
    """The same columns of each whole row, as a document. The rows are read only when they are needed."""
    width = row_length_of(corpus)
    skipped = -corpus.start % width
    new_width = 1 + len(range(width)[columns])

    def read(start: int, stop: int) -> np.ndarray:
        first = start // new_width
        beyond = -(-stop // new_width)
        rows = corpus.read(skipped + first * width, skipped + beyond * width).reshape(-1, width)
        documents = np.insert(rows[:, columns].astype(np.int64), 0, bos, axis=1)  # (rows, new_width)
        return documents.ravel()[start - first * new_width : stop - first * new_width]

    count = max(0, corpus.length - skipped) // width
    return Corpus([Shard(corpus.shards[0].name, count * new_width, read)])


def find_windows(val: Corpus, trained: Corpus, spelling: Spelling) -> Overlap:
    """Windows over one text that were split at random: training rows begin in the middle of validation rows."""
    width = row_length_of(trained)
    if not (4 <= width <= LONGEST_WINDOW and row_length_of(val) == width):
        return NO_OVERLAP
    # Without its first token, a row does not match one that merely begins alike, as examples of one template do.
    shifted = parts_of_rows(val, slice(1, None), spelling.bos)
    first_halves = parts_of_rows(trained, slice(width // 2), spelling.bos)
    overlap = find_overlap(shifted, first_halves, spelling)
    return replace(overlap, is_leak=overlap.share >= MOST_IN_LINES)


def find_leak(val: Corpus, trained: Corpus, spelling: Spelling, manifest: dict[str, Any] | None) -> Overlap:
    """`manifest` is that of the validation tokens."""
    if not is_read_through(trained):  # probes find only a copy of the validation tokens as they stand
        return find_overlap(val, trained, spelling)
    if manifest and manifest.get("content") == "conversations":
        return find_replies(val, trained, spelling, manifest["special_tokens"])
    overlap = find_overlap(val, trained, spelling)
    return overlap if overlap.is_leak else find_windows(val, trained, spelling)
