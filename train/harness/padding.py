"""Find padding among validation tokens: as one id, as a token's name in the text, or as spaces."""

from __future__ import annotations

import itertools
import os
import re

import numpy as np

from harness.data import Data
from harness.samples import FEWEST_ROWS, Sample
from harness.token_formats import PREPARE

MOST_PADDING = 0.005  # padding among the targets lowers the loss by its share
MOST_SPACES = 0.02  # real text has a few lines that end in spaces

SHORTEST_PADDING = 4  # tokens
SHORTEST_PADDED_ROW = 16
LEAST_MASK = 0.25  # of the tokens
PADDING_BLOCKS = 8  # of the validation tokens, in which padded rows are looked for
# Three or more of a token that tokenizers pad with, by its name. DeepSeek's names have wide bars.
SPELT_PADDING = re.compile(r"(<(?:\||｜)[^<>]{1,40}>|</s>|<eos>|<pad>|\[pad\])\1{2,}".encode())
# Llama pads with <unk>, and GPT-2's id 0 is "!". Text has those too, so only long runs at documents' edges count.
SPELT_AT_EDGES = re.compile(rb"(<unk>|!)\1{7,}")
LONG_BLANK = 8  # spaces
LEAST_ODD = 0.25  # of padding's lengths. Pieces of code begin with few depths of indentation, or mostly with even ones


def are_evenly_spaced(places: np.ndarray) -> bool:
    """Whether they are multiples of one row's length apart."""
    return len(places) >= FEWEST_ROWS and np.gcd.reduce(np.diff(places)) >= SHORTEST_PADDED_ROW


def padding_in(tokens: np.ndarray, bos: int) -> tuple[int, int]:
    """The id with which rows are padded, and how many tokens that takes; 0 of them if there is no padding.

    Text has runs of one id too, such as indentation. But padding has varying lengths, stands at the edge of a row or of
    a document, and takes most of its id's tokens. An attention mask that was saved with the ids has one length.
    """
    edges = np.flatnonzero(tokens[1:] != tokens[:-1]) + 1
    is_long = np.diff(edges) >= SHORTEST_PADDING
    starts = edges[:-1][is_long]
    stops = edges[1:][is_long]
    if not len(starts):
        return 0, 0
    ids, index = np.unique(tokens[starts], return_inverse=True)
    sizes = np.bincount(index, stops - starts)  # (ids,) the tokens in the runs of each
    for number in np.argsort(-sizes)[:4]:  # indentation may take more than the padding does
        token = int(ids[number])
        its_starts = starts[index == number]
        its_stops = stops[index == number]
        lengths, counts = np.unique(its_stops - its_starts, return_counts=True)
        is_a_mask = (lengths >= SHORTEST_PADDED_ROW) & (lengths * counts >= LEAST_MASK * len(tokens))
        has_varying_lengths = len(lengths) >= 3
        is_mostly_in_runs = 2 * sizes[number] > np.count_nonzero(tokens == token)
        touches_bos = (tokens[its_starts - 1] == bos) | (tokens[its_stops] == bos)
        is_at_edges = (
            token == bos or touches_bos.mean() > 0.9 or are_evenly_spaced(its_starts) or are_evenly_spaced(its_stops)
        )
        if is_a_mask.any() or (has_varying_lengths and is_mostly_in_runs and is_at_edges):
            return token, int(sizes[number])
    return 0, 0


def padded_rows_fault(data: Data) -> str:
    """Short rows, whose padding fills no whole stretch. In training they only waste steps."""
    for _, tokens in itertools.islice(data.val.blocks(), PADDING_BLOCKS):
        token, count = padding_in(tokens, data.bos)
        if count >= MOST_PADDING * len(tokens):
            return (
                f"{count / len(tokens):.1%} of the validation tokens in {os.path.dirname(data.val.shards[0].name)} "
                f"are padding with id {token}, or a mask. That would lower the loss: join the documents' ids alone, "
                f"or make the data from its text with: {PREPARE}"
            )
    return ""


def spelt_padding_fault(sample: Sample) -> str:
    """Padded rows that were decoded have their padding as text, which takes several ids."""
    text = sample.text
    letters = text.letters.tobytes()
    runs = list(SPELT_PADDING.finditer(letters))
    edges = {0, *text.documents.stops.tolist()}
    at_edges = [run for run in SPELT_AT_EDGES.finditer(letters) if not edges.isdisjoint(run.span())]
    has_many_lengths = len({len(run[0]) for run in at_edges}) >= FEWEST_ROWS  # unlike a comment's banner
    if has_many_lengths or len(at_edges) >= len(edges) / 4:
        runs += at_edges
    share = sum(len(run[0]) for run in runs) / max(1, text.length)
    if len(runs) < FEWEST_ROWS or share < MOST_PADDING:
        return ""
    return (
        f"{share:.1%} of the validation text in {sample.name} is padding, written out as "
        f"{runs[0][1].decode(errors='replace')}. That would lower the loss: decode the rows with "
        "skip_special_tokens=True, or take the text from before it was padded"
    )


def padding_spaces_fault(sample: Sample) -> str:
    """As a column of fixed width has. An empty line that keeps its indentation is no padding."""
    documents = sample.spelt_documents()
    lines = [line for document in documents for line in document.splitlines() if line.strip()]
    trailing = [len(line) - len(line.rstrip(b" ")) for line in lines]
    leading = [len(document) - len(document.lstrip(b" ")) for document in documents]
    runs = [length for length in trailing if length >= LONG_BLANK]
    long_leading = [length for length in leading if length >= LONG_BLANK]
    odd = sum(length % 2 for length in long_leading)
    if len(set(leading)) > FEWEST_ROWS and odd >= LEAST_ODD * len(long_leading):
        runs += long_leading
    share = sum(runs) / max(1, sum(map(len, documents)))
    if len(runs) < FEWEST_ROWS or share < MOST_SPACES:
        return ""
    return (
        f"{share:.1%} of the validation text in {sample.name} is padding with spaces, as a column of fixed width has. "
        "That would lower the loss: strip the spaces from the ends of its lines and documents"
    )


def padded_text_fault(sample: Sample) -> str:
    return spelt_padding_fault(sample) or padding_spaces_fault(sample)
