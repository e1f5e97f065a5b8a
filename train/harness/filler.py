"""Find padding, zeros and other filler among tokens. It is easy to predict, so it would lower the loss."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

import numpy as np

from harness.corpus import SCAN_LIMIT, Corpus
from harness.data import Data
from harness.echoes import echo_fault
from harness.manifests import holds_conversations
from harness.padding import MOST_PADDING, padded_rows_fault, padded_text_fault
from harness.repeats import overlapping_documents_fault, overlapping_rows_fault, repeated_documents_fault
from harness.samples import sample_of

FILLER_RUN = 256  # tokens
ZEROS_RUN = 4 * FILLER_RUN
MOST_FILLER = {"training": 0.05, "validation": MOST_PADDING}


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


def alternates_with_a_mask(tokens: np.ndarray) -> bool:
    """As ids and their attention mask do, if they were saved as two columns."""
    return any(tokens[first::2].max() == 1 and len(np.unique(tokens[1 - first :: 2])) > 8 for first in (0, 1))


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
        if alternates_with_a_mask(tail):
            return f"every second id in {name} is 0 or 1, as in a mask. That would lower the loss: save the ids alone"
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
    sample = sample_of(data)
    if not is_from_text(data):
        fault = padded_rows_fault(data) or overlapping_rows_fault(data, sample)
    fault = fault or padded_text_fault(sample)
    if not holds_conversations(data):  # those begin with a prompt, which is not scored
        fault = fault or overlapping_documents_fault(sample)
    return fault or repeated_documents_fault(data, sample) or echo_fault(data)
