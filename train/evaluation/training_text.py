"""Whether a model was trained on what it is about to be scored on.

The text is put into the model's own tokens, and looked for in the training tokens of its run and of the runs that it
was fine-tuned from. So it is found whatever tokenizer it came in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.corpora import corpus_of, joined
from harness.corpus import Corpus
from harness.data import Data
from harness.leaks import find_leak, find_starts
from harness.overlap import is_read_through, spelling_for
from harness.saved_files import is_written_by_a_run
from harness.trained_on import TrainedSet, may_reach_into_training, trained_sets
from inference.saved_model import SavedModel
from train_gpt import Config

ENCODED_AT_ONCE = 2**20  # characters


class Finding(NamedTuple):
    # absent or found; sampled if the training tokens are too many to read through, and it is not in samples of them;
    # gone if they are not at hand; and unknown if there is no record of them
    verdict: str
    why: str = ""


def encoded(text: str, encode: Callable[[str], list[int]]) -> np.ndarray:
    pieces = (text[at : at + ENCODED_AT_ONCE] for at in range(0, len(text), ENCODED_AT_ONCE))
    return np.concatenate([np.array(encode(piece), np.int64) for piece in pieces])


def as_corpus(documents: Sequence[str], encode: Callable[[str], list[int]], bos: int) -> Corpus:
    return corpus_of([encoded(text, encode) for text in documents if text], bos)


def sets_behind(saved: SavedModel, places: Sequence[str]) -> Iterator[tuple[str, TrainedSet]]:
    """All that the model was trained on, each with the name of the run that was."""
    for source in [{"run": saved.folder.name, "folder": saved.folder}, *saved.about.get("lineage", [])]:
        for trained in trained_sets(source, Config(), saved.about, places):
            yield str(source["run"]), trained


def user_turns(corpus: Corpus, special_tokens: Mapping[str, int]) -> Iterator[tuple[int, ...]]:
    """Less the few that lie across two blocks."""
    for _, block in corpus.blocks():
        starts = np.flatnonzero(block == special_tokens["<|user_start|>"])
        stops = np.flatnonzero(block == special_tokens["<|user_end|>"])
        if not len(starts):  # it is plain text
            return
        for start, index in zip(starts, np.searchsorted(stops, starts), strict=True):
            if index < len(stops):
                yield tuple(block[start + 1 : stops[index]].tolist())


def share_asked_in_training(saved: SavedModel, messages: Sequence[str], places: Sequence[str]) -> float:
    """The share of the messages that a training conversation has word for word, as far as those are at hand."""
    encode = saved.codec().encode
    asked = [tuple(encode(message)) for message in messages]
    unseen = set(asked)
    for _, trained in sets_behind(saved, places):
        if trained.tokens and is_read_through(trained.tokens):
            unseen.difference_update(user_turns(trained.tokens, saved.about["special_tokens"]))
    return sum(message not in unseen for message in asked) / len(asked)


def find_training_text(
    saved: SavedModel, data: Data | None, documents: Sequence[str], places: Sequence[str], best_fit_width: int = 0
) -> Finding:
    """Among the documents, or without any in the data's validation tokens. The training tokens may be at `places`."""
    bos = saved.about["bos"]
    manifest = data.manifest_of("val" if data.files["val"] else "train") if data else None
    finding = Finding("absent")
    if not is_written_by_a_run(saved.path):
        finding = Finding("unknown", f"{saved.path.name} was put into its folder, and may be of another run")
    searches: list[tuple[str, Corpus]] = []  # whose training tokens, and those
    for run, (recorded, trained) in sets_behind(saved, places):
        if trained:
            searches.append((run, trained))
        elif data and may_reach_into_training(data, manifest, recorded):
            why = f"{run} was trained on another cut of the same source, which is no longer there to compare"
            return Finding("found", why)
        elif recorded:
            finding = Finding("gone", f"the training tokens of {run} are not at hand at {recorded['places'][0]}")
        elif finding.verdict != "gone":
            finding = Finding("unknown", f"{run} has no record of its training tokens")
    if not searches:
        return finding
    if len(searches) > 1:  # each may have a little of it
        searches.append((saved.folder.name, joined([trained for _, trained in searches])))

    scored = data.val if data and not documents else as_corpus(documents, saved.codec().encode, bos)
    spelling = spelling_for(saved.about["tokenizer"], saved.about["vocab"], bos, saved.tokenizer_json())
    for run, trained in searches:
        overlap = find_leak(scored, trained, spelling, manifest)
        if not overlap.is_leak:
            overlap = find_starts(scored, trained, spelling, best_fit_width)
        if overlap.is_leak:
            return Finding("found", f"{run} was trained on {overlap.share:.0%} of it, in {overlap.file}")
    if finding.verdict == "absent" and not all(is_read_through(trained) for _, trained in searches):
        return Finding("sampled")
    return finding
