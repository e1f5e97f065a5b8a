"""Find the tokens that an earlier run was trained on, so that its model is not scored on them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.config import overridden
from harness.corpus import Corpus
from harness.data import Data
from harness.errors import UserError
from harness.files import read_json
from harness.mixtures import WITHOUT_A_MIXTURE, parse_places, sets_trained_on
from harness.surveys import has_tokens
from harness.token_files import absolute


class TrainedSet(NamedTuple):
    """One of the sets that a run was trained on."""

    recorded: dict[str, Any]  # an entry of its training record; empty if the run has none
    tokens: Corpus | None  # None if they have gone


def submissions_of(run: Path) -> list[dict[str, Any]]:
    """run.json lies in the run's folder, or above a sweep's point. It has the originals of an ssh host's copies."""
    return [read_json(folder / "run.json") for folder in (run, run.parent)]


def without_repeats(places: list[Any]) -> list[str]:
    """The places that are not empty, each once, in their order."""
    return [place for place in dict.fromkeys(places) if place]


def places_in(text: str) -> list[str]:
    """The absolute places in a flag's value, which has commas between them."""
    return without_repeats([absolute(place.strip()) for place in text.split(",")])


def places_of_data(run: Path, saved: dict[str, Any]) -> list[str]:
    """Where the run's first set may lie. `saved` is its config.json."""
    own = saved["config"] | saved.get("data_places", {})
    submitted = [submission.get("settings", {}).get("DATA_DIR") for submission in submissions_of(run)]
    return without_repeats([own["input_bin"], *submitted])


def places_of_extra_set(run: Path, saved: dict[str, Any], name: str) -> list[str]:
    lists = [saved["data_places"]["extra_data"]]  # values of --extra-data
    for submission in submissions_of(run):
        for word in submission.get("flags", []):
            if word.startswith("--extra-data="):
                lists.append(word.removeprefix("--extra-data="))
    return without_repeats([parse_places(text).get(name) for text in lists])


def cut_of(manifest: dict[str, Any] | None) -> dict[str, Any] | None:
    """What `may_reach_into_training` needs of a manifest."""
    if not manifest:
        return None
    return {
        "source": manifest["source"]["name"],
        "schema_version": manifest.get("schema_version"),
        "val_documents": manifest["splits"].get("val", {}).get("documents", 0),
    }


def training_record(run: Path) -> list[dict[str, Any]]:
    """For each set that a run was trained on: what its tokens are, and where they lay. Empty if that is unknown.

    A fine-tuned run keeps its source's record in its lineage, as the source may be deleted, or replaced by another.
    """
    saved = read_json(run / "config.json")
    facts = saved.get("data", {})
    if not facts.get("surveys"):
        return []

    def entry(places: list[str], val: str, surveys: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
        return {
            "places": places,
            "input_val_bin": val,
            "eval_tokens": saved["config"]["eval_tokens"],
            "surveys": {split: survey for split, survey in surveys.items() if split != "extra"},
            "cut": cut_of(about.get("manifest")),
            "held_out_tokens": about.get("held_out_tokens"),
        }

    own = saved["config"] | saved.get("data_places", {})
    record = [entry(places_of_data(run, saved), own["input_val_bin"], facts["surveys"], facts)]
    for extra, surveys in zip(facts.get("extra", []), facts["surveys"].get("extra", []), strict=True):
        record.append(entry(places_of_extra_set(run, saved, extra["name"]), "", surveys, extra))
    trained = sets_trained_on(saved)
    return [recorded for number, recorded in enumerate(record) if number in trained]


def with_places(lineage: list[dict[str, Any]], places: list[str]) -> list[dict[str, Any]]:
    """The lineage, with more places at which its runs' tokens may lie."""
    amended = copy.deepcopy(lineage)
    for source in amended:
        for recorded in source.get("data", []):
            recorded["places"] = without_repeats([*recorded["places"], *places])
    return amended


def candidates(run: Path, recorded: dict[str, Any], cfg: Any, also: Sequence[str] = ()) -> Iterator[Data]:
    """What lies today where a set of the run's record may be, or at the places in `also`, opened as the run did."""
    for place in without_repeats([*recorded["places"], *also]):
        for val in dict.fromkeys([recorded["input_val_bin"], ""]):
            as_the_run = {
                "run_dir": str(run),
                "eval_tokens": recorded["eval_tokens"],
                "input_bin": place,
                "input_val_bin": val,
            }
            with contextlib.suppress(UserError, OSError):  # it has gone, or is other data now
                yield Data(overridden(cfg, WITHOUT_A_MIXTURE | as_the_run))


def training_tokens(recorded: dict[str, Any], found: Iterator[Data]) -> Corpus | None:
    """The run's training tokens, from the first candidate whose digest matches the run's survey."""
    surveys = recorded["surveys"]
    for data in found:
        if not has_tokens(data, "train", surveys["train"]):
            continue
        whole = Corpus(data.train.shards)
        if "val" in surveys:  # the run had validation files of its own, so it cut none from its training files
            return whole
        if held := recorded.get("held_out_tokens"):  # an older release has not recorded them
            return whole.part(0, whole.length - held)
        return data.train
    return None


def trained_sets(source: dict[str, Any], cfg: Any, about: dict[str, Any], also: Sequence[str]) -> Iterator[TrainedSet]:
    """The sets that a run was trained on. Each is looked for where the run had it, and at the places in `also`.

    source  an entry of a lineage; before format 3 it had no record, so the run's folder must tell
    cfg     any config of the present trainer
    about   what the weights say of themselves
    """
    run = Path(source["folder"])
    record = source["data"] if "data" in source else training_record(run)
    if not record:
        yield TrainedSet({}, None)
    its_tokenizer = overridden(cfg, {"vocab_size": about["vocab"], "tokenizer": about["tokenizer"], "bos_id": -1})
    for recorded in record:
        found = candidates(run, recorded, its_tokenizer, also)
        yield TrainedSet(recorded, training_tokens(recorded, found))


def may_reach_into_training(data: Data, ours: dict[str, Any] | None, recorded: dict[str, Any]) -> bool:
    """Whether the validation text in `data` may have been a run's training text, judged by the manifests alone.

    Every preparation of a source takes validation from its start, and then training. So a larger validation split
    reaches into what a preparation with a smaller one used for training.

    ours      the manifest of the validation tokens in `data`
    recorded  the field of that name in the run's TrainedSet
    """
    theirs = recorded.get("cut")
    if not ours or not theirs or ours["source"]["name"] != theirs["source"]:
        return False
    if not data.files["val"] or "val" not in recorded["surveys"]:
        return True
    if has_tokens(data, "val", recorded["surveys"]["val"]) or ours.get("own_validation"):
        return False
    is_same_order = ours.get("schema_version") == theirs["schema_version"]
    if not is_same_order:
        return True
    return ours["splits"]["val"]["documents"] > theirs["val_documents"]
