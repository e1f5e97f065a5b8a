"""Faults that validation gets from being packed into rows, which reorders documents and discards their ends."""

from __future__ import annotations

import numpy as np

from harness.batches import ValidationRows
from harness.config import RunConfig
from harness.corpus import Corpus
from harness.data import Data
from harness.packing import first_lengths
from harness.repeats import repeated_documents_fault
from harness.samples import SAMPLED_TOKENS, sample_of

LEAST_KEPT_AS_IN_TRAINING = 0.25  # the share that is kept of validation, over that of training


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


def packing_fault(cfg: RunConfig, data: Data) -> str:
    """Documents of one length are packed together, and so are the copies of one, however far apart they stood."""
    if cfg.packing != "best_fit" and not data.holds_conversations:
        return ""
    rows = ValidationRows(cfg, data)
    if not data.holds_conversations and (fault := long_documents_fault(data, rows.width)):
        return fault
    first = rows.spans[: SAMPLED_TOKENS // rows.width + 1]
    tokens = np.concatenate(list(data.val.read_many(span for row in first for span in row)))
    return repeated_documents_fault(data, sample_of(data, tokens))
