"""Whether validation tokens were trained on. Conversations and sliding windows each need a search of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.corpus import Corpus
from harness.letters import (
    MOST_IN_LINES,
    MOST_SHARED,
    SHORTEST_ROW,
    STOCK_COUNT,
    HeldRows,
    Spans,
    Spelling,
    Table,
    Text,
    count_up,
)
from harness.overlap import MOST_IN_ROW_INDEX, NO_OVERLAP, PASSAGE, Overlap, blocks_in, find_overlap, is_read_through
from harness.token_formats import Shard

LONGEST_WINDOW = 512  # tokens; longer ones share whole passages
SHORTEST_JOINT = 32  # letters that two chunks have in common
FEWEST_CHUNKS = 4
MOST_IN_CHUNK_INDEX = 2**17  # validation tokens
LONGEST_LABEL = 24  # letters between a prompt and its reply, such as "### Response:"


def corpus_of(documents: Sequence[np.ndarray], bos: int) -> Corpus:
    """`documents` are tokens without their BOS."""
    pieces = [np.zeros(0, np.int64)]
    for document in documents:
        pieces += [np.array([bos]), document.astype(np.int64)]
    tokens = np.concatenate(pieces)
    return Corpus([Shard("the text", len(tokens), lambda start, stop: tokens[start:stop])])


def joined(corpora: Sequence[Corpus]) -> Corpus:
    """End to end. Each may be only a stretch of its files."""
    return Corpus([Shard(corpus.shards[0].name, corpus.length, corpus.read) for corpus in corpora])


# Conversations


class Replies(NamedTuple):
    """Places among the tokens, with one entry for each reply."""

    firsts: np.ndarray  # of its conversation
    starts: np.ndarray
    stops: np.ndarray


def replies_in(tokens: np.ndarray, bos: int, special_tokens: Mapping[str, int]) -> Replies:
    conversations = np.append(-1, np.flatnonzero(tokens == bos)) + 1
    starts = np.flatnonzero(tokens == special_tokens["<|assistant_start|>"])
    # A conversation that was cut within a reply ends at the next BOS.
    ends = np.append(np.flatnonzero((tokens == special_tokens["<|assistant_end|>"]) | (tokens == bos)), len(tokens))
    firsts = conversations[np.searchsorted(conversations, starts, side="right") - 1]
    stops = ends[np.searchsorted(ends, starts)]
    return Replies(firsts, starts, stops)


def text_of(pieces: list[np.ndarray], spelling: Spelling) -> Text:
    corpus = corpus_of(pieces, spelling.bos)
    return spelling.text(corpus.read(0, corpus.length))


def are_stock(text: Text) -> np.ndarray:
    """For each of its documents."""
    _, index, counts = np.unique(text.document_digests, return_inverse=True, return_counts=True)
    return counts[index] >= STOCK_COUNT


def find_distinctive(
    pieces: list[np.ndarray], text: Text, is_wanted: np.ndarray, trained: Corpus, spelling: Spelling
) -> Overlap:
    """Search for the wanted pieces that are no stock phrases. `text` is that of all the pieces, as the shares are."""
    is_distinctive = is_wanted & ~are_stock(text)
    distinctive = [pieces[number] for number in np.flatnonzero(is_distinctive)]
    overlap = find_overlap(corpus_of(distinctive, spelling.bos), trained, spelling)
    part = int(text.documents.lengths[is_distinctive].sum()) / max(1, text.length)
    return replace(overlap, share=part * overlap.share, share_in_rows=part * overlap.share_in_rows)


def with_their_prompts(tokens: np.ndarray, places: Replies, spelling: Spelling) -> list[np.ndarray]:
    """Each reply with about a passage of its prompt, or with more while that is only a stock instruction."""
    passage_tokens = round(PASSAGE * len(tokens) / max(1, spelling.text(tokens).length))
    firsts, starts, stops = places
    begins = np.maximum(firsts, starts - passage_tokens // 2)
    for passages in (1, 2, 3):
        prompts = [tokens[begin:start] for begin, start in zip(begins, starts, strict=True)]
        further = np.maximum(firsts, starts - passages * passage_tokens)
        begins = np.where(are_stock(text_of(prompts, spelling)), further, begins)
    return [tokens[begin:stop] for begin, stop in zip(begins, stops, strict=True)]


def find_answered(prompts: Text, replies: Text, trained: Corpus, spelling: Spelling) -> Overlap:
    """Short replies that come soon after their prompts, as in "Q: ... A: ...". Each has a document in both texts."""
    held = HeldRows(prompts)
    lengths = replies.documents.lengths
    is_wanted = (lengths < PASSAGE) & ~are_stock(prompts)
    is_found = np.zeros(len(lengths), bool)
    file = ""
    for block in blocks_in(trained.length):
        text = spelling.text(trained.read(*block))
        copies = held.rows_inside(text)
        for end, number in zip(copies.places + copies.held.lengths, prompts.owners(copies.held.starts), strict=True):
            reply = replies.letters[replies.documents.starts[number] :][: lengths[number]]
            after = text.letters[end : end + LONGEST_LABEL + len(reply)]
            if is_wanted[number] and reply.tobytes() in after.tobytes():
                is_found[number] = True
                file = trained.shards[int(np.searchsorted(trained.edges, trained.start + block[0], "right")) - 1].name
    share = int(lengths[is_found].sum()) / max(1, replies.length)
    return Overlap(share, share >= MOST_IN_LINES, file)


def find_replies(val: Corpus, trained: Corpus, spelling: Spelling, special_tokens: Mapping[str, int]) -> Overlap:
    """Only the replies are scored. So a shared system prompt is no leak, and a reply under another prompt may be."""
    tokens = val.read(0, MOST_IN_ROW_INDEX)
    places = replies_in(tokens, spelling.bos, special_tokens)
    replies = [tokens[start:stop] for start, stop in zip(places.starts, places.stops, strict=True)]
    text = text_of(replies, spelling)
    lengths = text.documents.lengths

    long_ones = find_distinctive(replies, text, lengths >= PASSAGE, trained, spelling)
    if long_ones.share >= MOST_SHARED:
        return replace(long_ones, is_leak=True)

    # These count only if they are found whole, as a passage might be all prompt.
    prompted = with_their_prompts(tokens, places, spelling)
    exchanges = find_distinctive(prompted, text_of(prompted, spelling), lengths < PASSAGE, trained, spelling)
    if exchanges.share_in_rows >= MOST_SHARED:
        return replace(exchanges, share=exchanges.share_in_rows, is_leak=True)

    # Different questions may have one answer, so short replies alone have the wider limit of lines.
    alone = find_distinctive(replies, text, text.own_lengths(text.documents) >= SHORTEST_ROW, trained, spelling)
    if alone.share >= MOST_IN_LINES:
        return replace(alone, is_leak=True)

    # Only the end of a prompt, as a system message stands at its start.
    turns = np.append(0, np.flatnonzero(tokens == special_tokens["<|user_start|>"]))
    end_tokens = round(2 * SHORTEST_ROW * len(tokens) / max(1, spelling.text(tokens).length))
    begins = np.maximum(turns[np.searchsorted(turns, places.starts) - 1], places.starts - end_tokens)
    prompts = [tokens[begin:start] for begin, start in zip(begins, places.starts, strict=True)]
    return find_answered(text_of(prompts, spelling), text, trained, spelling)


# Sliding windows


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


def find_leak(val: Corpus, trained: Corpus, spelling: Spelling, manifest: dict[str, Any] | None) -> Overlap:
    """`manifest` is that of the validation tokens."""
    if not is_read_through(trained):  # probes find only a copy of the validation tokens as they stand
        return find_overlap(val, trained, spelling)
    if manifest and manifest.get("content") == "conversations":
        return find_replies(val, trained, spelling, manifest["special_tokens"])
    overlap = find_overlap(val, trained, spelling)
    for search in (find_windows, find_chunks):
        if not overlap.is_leak:
            overlap = search(val, trained, spelling)
    return overlap
