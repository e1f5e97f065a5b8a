"""Whether the replies of validation conversations were trained on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.answers import find_answered
from harness.corpora import corpus_of, last_marked
from harness.corpus import Corpus
from harness.letters import MOST_IN_LINES, MOST_SHARED, SHORTEST_ROW, STOCK_COUNT, Spelling, Text
from harness.overlap import MOST_IN_ROW_INDEX, PASSAGE, Overlap, find_overlap

AS_IN_GSM8K = {"<|python_start|>": b"<<", "<|python_end|>": b"=", "<|output_end|>": b">>"}  # <<48/2=24>>


class Replies(NamedTuple):
    """Places among the tokens, with one entry for each reply."""

    firsts: np.ndarray  # of its conversation
    prompts: np.ndarray  # where the user's turn before it begins
    starts: np.ndarray
    stops: np.ndarray


def replies_in(tokens: np.ndarray, bos: int, special_tokens: Mapping[str, int]) -> Replies:
    conversations = np.append(-1, np.flatnonzero(tokens == bos)) + 1
    starts = np.flatnonzero(tokens == special_tokens["<|assistant_start|>"])
    # A conversation that was cut within a reply ends at the next BOS.
    ends = np.append(np.flatnonzero((tokens == special_tokens["<|assistant_end|>"]) | (tokens == bos)), len(tokens))
    firsts = conversations[np.searchsorted(conversations, starts, side="right") - 1]
    stops = ends[np.searchsorted(ends, starts)]
    turns = np.append(0, np.flatnonzero(tokens == special_tokens["<|user_start|>"]))
    prompts = turns[np.searchsorted(turns, starts) - 1]
    return Replies(firsts, prompts, starts, stops)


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


def with_their_prompts(tokens: np.ndarray, places: Replies, firsts: np.ndarray, spelling: Spelling) -> list[np.ndarray]:
    """Each reply with about a passage of its prompt, or with more while that is only a stock instruction.

    Nothing is taken from before `firsts`.
    """
    passage_tokens = round(PASSAGE * len(tokens) / max(1, spelling.text(tokens).length))
    starts = places.starts
    begins = np.maximum(firsts, starts - passage_tokens // 2)
    for passages in (1, 2, 3):
        prompts = [tokens[begin:start] for begin, start in zip(begins, starts, strict=True)]
        further = np.maximum(firsts, starts - passages * passage_tokens)
        begins = np.where(are_stock(text_of(prompts, spelling)), further, begins)
    return [tokens[begin:stop] for begin, stop in zip(begins, places.stops, strict=True)]


def find_replies_of(
    tokens: np.ndarray, trained: Corpus, spelling: Spelling, special_tokens: Mapping[str, int]
) -> Overlap:
    """Only the replies are scored. So a shared system prompt is no leak, and a reply under another prompt may be."""
    places = replies_in(tokens, spelling.bos, special_tokens)
    replies = [tokens[start:stop] for start, stop in zip(places.starts, places.stops, strict=True)]
    text = text_of(replies, spelling)
    lengths = text.documents.lengths

    long_ones = find_distinctive(replies, text, lengths >= PASSAGE, trained, spelling)
    if long_ones.share >= MOST_SHARED:
        return replace(long_ones, is_leak=True)

    # These count only if they are found whole, as a passage might be all prompt.
    contexts = [places.firsts]
    if len(np.unique(places.firsts)) < len(replies):  # another window of a dialogue may lack the earlier turns
        contexts.append(places.prompts)
    for firsts in contexts:
        prompted = with_their_prompts(tokens, places, firsts, spelling)
        exchanges = find_distinctive(prompted, text_of(prompted, spelling), lengths < PASSAGE, trained, spelling)
        if exchanges.share_in_rows >= MOST_SHARED:
            return replace(exchanges, share=exchanges.share_in_rows, is_leak=True)

    # Different questions may have one answer, so short replies alone have the wider limit of lines.
    alone = find_distinctive(replies, text, text.own_lengths(text.documents) >= SHORTEST_ROW, trained, spelling)
    if alone.share >= MOST_IN_LINES:
        return replace(alone, is_leak=True)

    prompts = [tokens[begin:start] for begin, start in zip(places.prompts, places.starts, strict=True)]
    return find_answered(text_of(prompts, spelling), text, trained, spelling)


def with_calculations_written(spelling: Spelling, special_tokens: Mapping[str, int]) -> Spelling:
    pieces = dict(enumerate(spelling.pieces))
    pieces |= {special_tokens[name]: written for name, written in AS_IN_GSM8K.items()}
    return Spelling([pieces.get(token, b"") for token in range(max(pieces) + 1)], spelling.bos, spelling.ignored)


def without_calculations(tokens: np.ndarray, bos: int, special_tokens: Mapping[str, int]) -> np.ndarray:
    openers = [special_tokens[name] for name in ("<|python_start|>", "<|output_start|>")]
    is_special = np.isin(tokens, [bos, *special_tokens.values()])
    return tokens[~np.isin(tokens[last_marked(is_special)], openers)]


def find_replies(val: Corpus, trained: Corpus, spelling: Spelling, special_tokens: Mapping[str, int]) -> Overlap:
    """A text has the calls of the calculator written out, or has been cleaned of them."""
    tokens = val.read(0, MOST_IN_ROW_INDEX)
    if special_tokens["<|python_start|>"] not in tokens:
        return find_replies_of(tokens, trained, spelling, special_tokens)
    overlap = find_replies_of(tokens, trained, with_calculations_written(spelling, special_tokens), special_tokens)
    if overlap.is_leak:
        return overlap
    cleaned = without_calculations(tokens, spelling.bos, special_tokens)
    return find_replies_of(cleaned, trained, spelling, special_tokens)
