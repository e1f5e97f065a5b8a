"""Faults that validation gets from being packed into rows, which reorders documents and discards their ends."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from harness.batches import ValidationRows, most_validation_rows
from harness.config import RunConfig
from harness.corpus import Corpus
from harness.data import Data
from harness.packing import first_lengths
from harness.repeats import repeated_documents_fault
from harness.samples import SAMPLED_TOKENS, sample_of

LEAST_KEPT_AS_IN_TRAINING = 0.25  # the share that is kept of validation, over that of training
LEAST_REACHED = 0.5  # a source's share of the validation tokens that are reached, over its share of them all
SHARD_NUMBER = r"[0-9a-f]{8,}|\d+"  # or its hash


def share_in_first_rows(corpus: Corpus, bos: int, width: int) -> float:
    """Best-fit packing takes at most one row of each document."""
    lengths = first_lengths(corpus, bos)
    return float(np.minimum(lengths, width).sum() / max(1, lengths.sum()))


def long_documents_fault(data: Data, width: int) -> str:
    kept, kept_in_training = (share_in_first_rows(corpus, data.bos, width) for corpus in (data.val, data.train))
    if kept >= LEAST_KEPT_AS_IN_TRAINING * kept_in_training:
        return ""
    return (
        f"only {kept:.1%} of the validation tokens in {data.val.shards[0].name} would be scored, as best-fit packing "
        f"keeps the first {width:,} of each document: cut them into documents like those of training, "
        "or give --packing contiguous"
    )


def unreached_source_fault(cfg: RunConfig, data: Data, rows: ValidationRows) -> str:
    """Best-fit rows come from the start, as nanochat's do. That is a fair sample only of files of one source."""
    if not data.files["val"] or len(rows) < most_validation_rows(cfg):
        return ""
    val = data.val
    reach = max(stop for row in rows.spans for _, stop in row)
    sources = [re.sub(SHARD_NUMBER, "*", shard.name) for shard in val.shards]
    whole: Counter[str] = Counter()
    reached: Counter[str] = Counter()
    for source, shard, start in zip(sources, val.shards, val.edges, strict=False):
        whole[source] += shard.length
        reached[source] += min(shard.length, max(0, reach - start))
    for source, shard in zip(sources, val.shards, strict=True):
        if reached[source] / reach < LEAST_REACHED * whole[source] / val.length:
            return (
                f"little or none of {shard.name} would be scored, as best-fit rows come from the start of validation: "
                f"give --eval-tokens {val.length}, or --packing contiguous, or name one source as --input-val-bin"
            )
    return ""


def packing_fault(cfg: RunConfig, data: Data) -> str:
    """Documents of one length are packed together, and so are the copies of one, however far apart they stood."""
    if cfg.packing != "best_fit" and not data.holds_conversations:
        return ""
    rows = ValidationRows(cfg, data)
    if not data.holds_conversations:
        fault = long_documents_fault(data, rows.width) or unreached_source_fault(cfg, data, rows)
        if fault:
            return fault
    first = rows.spans[: SAMPLED_TOKENS // rows.width + 1]
    tokens = np.concatenate(list(data.val.read_many(span for row in first for span in row)))
    return repeated_documents_fault(data, sample_of(data, tokens))
