"""Find padding and zeros among tokens. They are easy to predict, so they would lower the loss."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

import numpy as np

from harness.corpus import SCAN_LIMIT, Corpus
from harness.data import Data

FILLER_RUN = 256  # tokens
ZEROS_RUN = 4 * FILLER_RUN
MOST_FILLER = {"training": 0.05, "validation": 0.005}  # filler among the targets lowers the loss by its share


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


def file_ending_in_zeros(corpus: Corpus) -> str:
    """The name of a file that ends in zeros, as when a writer sets its size first and is then killed.

    It may be one file among thousands, so the end of each is read.
    """
    names = []
    spans = []
    for shard, edge in zip(corpus.shards, corpus.edges[1:], strict=True):
        end = edge - corpus.start
        if ZEROS_RUN <= end <= corpus.length:
            names.append(shard.name)
            spans.append((end - ZEROS_RUN, end))
    for name, tail in zip(names, corpus.read_many(spans), strict=True):
        if not tail.any():
            return name
    return ""


def is_from_text(data: Data) -> bool:
    """Whether prepare_data tokenized it, and so did not pad it. Its runs are the text's own, as of spaces in code."""
    if not data.manifest or data.manifest["source"].get("kind") not in ("files", "hub", "demo", "mix"):
        return False
    listed = {f"{data.folder}/{name}" for name in data.manifest["files"]}
    files = itertools.chain.from_iterable(data.files.values())
    return all(file.name in listed for file in files)


def filler_fault(data: Data, split: str) -> str:
    corpus = data.val if split == "val" else data.train
    part = "validation" if split == "val" else "training"
    advice = "as padding or a write that was cut short leaves. That would lower the loss: copy or make the data again"
    name = file_ending_in_zeros(corpus)
    if name:
        return f"{name} ends in a long run of id 0, {advice}"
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
