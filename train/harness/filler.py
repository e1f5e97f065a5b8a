"""Find padding, zeros and other filler among tokens. It is easy to predict, so it would lower the loss."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator

import numpy as np

from harness.corpus import SCAN_LIMIT, Corpus
from harness.data import Data
from harness.manifests import spelling_of
from harness.repeats import (
    FEWEST_ROWS,
    overlapping_documents_fault,
    overlapping_rows_fault,
    repeated_documents_fault,
    scored_tokens,
)
from harness.token_formats import PREPARE

FILLER_RUN = 256  # tokens
ZEROS_RUN = 4 * FILLER_RUN
MOST_FILLER = {"training": 0.05, "validation": 0.005}  # filler among the targets lowers the loss by its share

SHORTEST_PADDING = 4  # tokens
SHORTEST_PADDED_ROW = 16
PADDING_BLOCKS = 8  # of the validation tokens, in which padded rows are looked for
# Three or more of a token that tokenizers pad with, by its name. DeepSeek's names have wide bars.
SPELT_PADDING = re.compile(r"(<(?:\||｜)[^<>]{1,40}>|</s>|<eos>|<pad>|\[pad\])\1{2,}".encode())
# Llama pads with <unk>, and GPT-2's id 0 is "!". Text has those too, so only long runs at documents' edges count.
SPELT_AT_EDGES = re.compile(rb"(<unk>|!)\1{7,}")


def repeated_ids(corpus: Corpus, is_read_through: bool) -> np.ndarray:
    """For each stretch of FILLER_RUN tokens, or for evenly spaced ones: the one id that fills it, or else -1."""
    blocks: Iterator[np.ndarray]
    if is_read_through:
        blocks = (block for _, block in corpus.blocks())
    else:
        last_place = max(0, corpus.length - FILLER_RUN)
        places = np.linspace(0, last_place, 400).astype(np.int64).tolist()
        blocks = iter(corpus.read_many((at, at + FILLER_RUN) for at in places))
    found = [np.empty(0, np.int64)]
    for block in blocks:
        whole_length = len(block) - len(block) % FILLER_RUN
        stretches = block[:whole_length].reshape(-1, FILLER_RUN)
        has_one_id = (stretches == stretches[:, :1]).all(1)
        first_ids = stretches[:, 0].astype(np.int64)
        found.append(np.where(has_one_id, first_ids, -1))
    return np.concatenate(found)


def are_evenly_spaced(places: np.ndarray) -> bool:
    """Whether they are multiples of one row's length apart."""
    return len(places) >= FEWEST_ROWS and np.gcd.reduce(np.diff(places)) >= SHORTEST_PADDED_ROW


def padding_in(tokens: np.ndarray, bos: int) -> tuple[int, int]:
    """The id with which rows are padded, and how many tokens that takes; 0 of them if there is no padding.

    Text has runs of one id too, such as indentation. But padding has varying lengths, stands at the edge of a row or of
    a document, and takes most of its id's tokens.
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
        has_varying_lengths = len(np.unique(its_stops - its_starts)) >= 3
        is_mostly_in_runs = 2 * sizes[number] > np.count_nonzero(tokens == token)
        touches_bos = (tokens[its_starts - 1] == bos) | (tokens[its_stops] == bos)
        is_at_edges = (
            token == bos or touches_bos.mean() > 0.9 or are_evenly_spaced(its_starts) or are_evenly_spaced(its_stops)
        )
        if has_varying_lengths and is_mostly_in_runs and is_at_edges:
            return token, int(sizes[number])
    return 0, 0


def padded_rows_fault(data: Data) -> str:
    """Short rows, whose padding fills no whole stretch. In training they only waste steps."""
    for _, tokens in itertools.islice(data.val.blocks(), PADDING_BLOCKS):
        token, count = padding_in(tokens, data.bos)
        if count >= MOST_FILLER["validation"] * len(tokens):
            return (
                f"{count / len(tokens):.1%} of the validation tokens in {os.path.dirname(data.val.shards[0].name)} "
                f"are padding with id {token}. That would lower the loss: join the documents without padding, "
                f"or make the data from its text with: {PREPARE}"
            )
    return ""


def spelt_padding_fault(data: Data) -> str:
    """Padded rows that were decoded have their padding as text, which takes several ids."""
    tokens, _ = scored_tokens(data)
    text = spelling_of(data).text(tokens)
    letters = text.letters.tobytes()
    runs = list(SPELT_PADDING.finditer(letters))
    edges = {0, *text.documents.stops.tolist()}
    at_edges = [run for run in SPELT_AT_EDGES.finditer(letters) if not edges.isdisjoint(run.span())]
    has_many_lengths = len({len(run[0]) for run in at_edges}) >= FEWEST_ROWS  # unlike a comment's banner
    if has_many_lengths or len(at_edges) >= len(edges) / 4:
        runs += at_edges
    share = sum(len(run[0]) for run in runs) / max(1, text.length)
    if len(runs) < FEWEST_ROWS or share < MOST_FILLER["validation"]:
        return ""
    return (
        f"{share:.1%} of the validation text in {data.val.shards[0].name} is padding, written out as "
        f"{runs[0][1].decode(errors='replace')}. That would lower the loss: decode the rows with "
        "skip_special_tokens=True, or take the text from before it was padded"
    )


def ends_of_files(corpus: Corpus) -> Iterator[tuple[str, np.ndarray]]:
    """Each file's name and last tokens. A fault may be in one file among thousands."""
    names = []
    spans = []
    for shard, edge in zip(corpus.shards, corpus.edges[1:], strict=True):
        end = edge - corpus.start
        if ZEROS_RUN <= end <= corpus.length:
            names.append(shard.name)
            spans.append((end - ZEROS_RUN, end))
    return zip(names, corpus.read_many(spans), strict=True)


def counts_upwards(tokens: np.ndarray) -> bool:
    """As positions do, which start again in each row or document."""
    return bool((np.diff(tokens.astype(np.int64)) == 1).mean() > 0.9)


def has_empty_halves(tokens: np.ndarray) -> bool:
    """As ids of 32 or 64 bits have, if they are read in 16, and as the bytes of UTF-16 have."""
    is_zero = tokens == 0
    if (is_zero[1:] != is_zero[:-1]).mean() > 0.9:  # each BOS may shift the pattern by one
        return True
    return any((tokens[first::2] == 0).mean() > 0.9 and (tokens[1 - first :: 2] != 0).mean() > 0.4 for first in (0, 1))


def is_from_text(data: Data) -> bool:
    """Whether prepare_data tokenized it, and so did not pad it. Its runs are the text's own, as of spaces in code."""
    if not data.manifest or data.manifest["source"].get("kind") not in ("files", "hub", "demo", "mix"):
        return False
    listed = {f"{data.folder}/{name}" for name in data.manifest["files"]}
    files = itertools.chain.from_iterable(data.files.values())
    return all(file.name in listed for file in files)


def long_runs_fault(data: Data, split: str) -> str:
    corpus = data.val if split == "val" else data.train
    part = "validation" if split == "val" else "training"
    advice = "as padding or a write that was cut short leaves. That would lower the loss: copy or make the data again"
    for name, tail in ends_of_files(corpus):
        if not tail.any():  # a writer may set the size first, and then be killed
            return f"{name} ends in a long run of id 0, {advice}"
        if has_empty_halves(tail):
            return (
                f"every second id at the end of {name} is 0, as when ids of 32 or 64 bits are taken for 16. "
                "That would lower the loss: write all the tokens in one type, and read them in that"
            )
        if counts_upwards(tail):
            return f"the ids in {name} count upwards, as positions do. That would lower the loss: move the file away"
    is_read_through = part == "validation" and corpus.length <= SCAN_LIMIT
    ids = repeated_ids(corpus, is_read_through)
    filled = ids[ids == 0] if is_from_text(data) else ids[ids >= 0]
    if not len(filled):
        return ""
    # A moving sum over as many neighbouring stretches as make up ZEROS_RUN tokens.
    window = np.ones(ZEROS_RUN // FILLER_RUN, int)
    zeros_in_a_row = np.convolve(ids == 0, window).max() * FILLER_RUN
    has_hole = is_read_through and zeros_in_a_row >= ZEROS_RUN
    if not has_hole and len(filled) < MOST_FILLER[part] * len(ids):
        return ""
    tokens, counts = np.unique(filled, return_counts=True)
    return (
        f"{len(filled) / len(ids):.1%} of the {part} tokens in {os.path.dirname(corpus.shards[0].name)} "
        f"are long runs of id {tokens[counts.argmax()]}, {advice}"
    )


def filler_fault(data: Data, split: str) -> str:
    """In validation, text that can be copied counts as filler too."""
    fault = long_runs_fault(data, split)
    if fault or split != "val":
        return fault
    if not is_from_text(data):
        fault = padded_rows_fault(data) or overlapping_rows_fault(data)
    return fault or spelt_padding_fault(data) or overlapping_documents_fault(data) or repeated_documents_fault(data)
