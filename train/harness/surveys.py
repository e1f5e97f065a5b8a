"""A survey is what a run records of its tokens, to know them again: their number, a digest, and the range of ids."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from harness.corpus import SCAN_LIMIT, Corpus
from harness.shared_data import shared

SAMPLE_TOKENS = 4096
SAMPLES_ON_DISK = 256
SAMPLES_ON_S3 = 4


def blocks_to_survey(corpus: Corpus, samples: int) -> Iterable[np.ndarray]:
    """So many evenly spaced samples, or for 0 all the tokens."""
    if not samples:
        return (block for _, block in corpus.blocks())
    places = np.linspace(0, max(corpus.length - SAMPLE_TOKENS, 0), samples).astype(int).tolist()
    return corpus.read_many((at, at + SAMPLE_TOKENS) for at in places)


def survey_with(corpus: Corpus, samples: int) -> dict[str, Any]:
    digest = hashlib.sha256()
    low = high = 0
    for block in filter(len, blocks_to_survey(corpus, samples)):
        low = min(low, int(block.min()))
        high = max(high, int(block.max()))
        digest.update(np.ascontiguousarray(block, "<u2" if high < 2**16 else "<u4").data)
    key = "sample_sha256" if samples else "sha256"
    return {"tokens": corpus.length, key: digest.hexdigest(), "ids": [low, high]}


def survey_of(corpus: Corpus) -> dict[str, Any]:
    """Of all the tokens where that is quick."""
    if corpus.remote:
        return survey_with(corpus, SAMPLES_ON_S3)
    return survey_with(corpus, SAMPLES_ON_DISK if corpus.length > SCAN_LIMIT else 0)


@shared
def survey_again(data: Any, split: str, samples: int) -> dict[str, Any]:
    """Of its whole files, whatever the run holds out of them."""
    return survey_with(Corpus(getattr(data, split).shards), samples)


def has_tokens(data: Any, split: str, recorded: Mapping[str, Any] | None) -> bool:
    """Whether a split of the data is what an earlier survey saw. If neither has that split, it is."""
    ours = data.facts["surveys"].get(split)
    if ours == recorded:
        return True
    if not ours or not recorded or ours["tokens"] != recorded["tokens"]:
        return False
    if "sha256" in ours and "sha256" in recorded:
        return ours["sha256"] == recorded["sha256"]

    # They may have moved between a disk and S3. Their length proves nothing, as preparations are cut to round numbers.
    if "sha256" in recorded:
        return survey_again(data, split, 0)["sha256"] == recorded["sha256"]
    surveys = (survey_again(data, split, samples) for samples in (SAMPLES_ON_S3, SAMPLES_ON_DISK))
    return any(survey["sample_sha256"] == recorded["sample_sha256"] for survey in surveys)


def has_all_tokens(data: Any, recorded: Mapping[str, Any]) -> bool:
    """`recorded` has a survey for each split. The smaller one goes first, as it may have to be read from S3."""
    return all(has_tokens(data, split, recorded.get(split)) for split in ("val", "train"))
