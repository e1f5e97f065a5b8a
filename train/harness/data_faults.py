"""Faults of token files that would give a loss that is too low. A new run is refused for them.

This takes only what the Data of every release has, so that an older copy of the trainer is checked too.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.corpora import joined
from harness.corpus import Corpus
from harness.data import Data
from harness.errors import UserError
from harness.files import read_json
from harness.filler import filler_fault, is_from_text
from harness.forks import sets_before_fork
from harness.leaks import find_leak, find_starts
from harness.manifests import holds_conversations, manifests_of, spelling_of
from harness.mixtures import extra_places, sets_with_weight
from harness.overlap import Overlap, is_read_through
from harness.packed_faults import packing_fault
from harness.saved_files import has_saved
from harness.shared_data import results_of, shared
from harness.splits import by_split, split_of
from harness.surveys import has_all_tokens
from harness.token_formats import PREPARE
from harness.trained_on import TrainedSet, may_reach_into_training, places_in, trained_sets
from harness.window_leaks import find_chunks


def is_named_for_training(name: str) -> bool:
    words = re.findall("[a-z]+", os.path.basename(name).lower())
    return "train" in words or "training" in words


def unmarked_file(data: Data) -> str:
    """Beside train.bin, a file such as all.bin may hold anything, the test text included."""
    names = [file.name for file in data.files["train"]]
    marked = {name for name in names if is_named_for_training(name)}
    by_folder = {os.path.dirname(name): name for name in sorted(marked, reverse=True)}  # the first in each
    for name in names:
        beside = by_folder.get(os.path.dirname(name))
        if beside and name not in marked:
            return (
                f"{name} lies beside {os.path.basename(beside)} and is named for no part, so it may hold the "
                "validation or test text: move it away, or put `train` in its name if it is more training text"
            )
    return ""


def held_out_file(data: Data) -> str:
    """Without training files beside them, test files would take their place."""
    splits = by_split([*data.files["train"], *data.files["val"]])
    if not (splits["val"] and splits["test"]):
        return ""
    return (
        f"{splits['test'][0].name} is named as test text, and would be trained on: "
        "put `train` in the names of the training files, or of their folder"
    )


def training_file_in_validation(data: Data) -> str:
    """A benchmark's folder may have only train and test files, and --input-val-bin would then take both."""
    splits = by_split(data.files["val"])
    if not (splits["train"] and splits["test"]):
        return ""
    return (
        f"{splits['train'][0].name} would be validated on together with {splits['test'][0].name}, though only that is "
        "named as held-out text: give --input-val-bin the files of one split"
    )


def is_kept_apart(data: Data) -> bool:
    """Whether both splits come from one preparation, which has compared all their documents already."""
    if not (data.manifest and data.manifest.get("overlap_check") and data.files["val"]):
        return False
    listed = {f"{data.folder}/{name}" for name in data.manifest["files"]}
    for split, files in data.files.items():
        for file in files:
            if file.name not in listed or split_of(file.name) != split:
                return False
    return True


def best_fit_width(cfg: Any) -> int:
    """0 if the run's rows are contiguous. The searches below take this as `width`."""
    return cfg.seq_len + 1 if getattr(cfg, "packing", "") == "best_fit" else 0


def as_one(corpora: Sequence[Corpus]) -> Corpus:
    return joined(corpora) if len(corpora) > 1 else corpora[0]


@shared
def validation_in(data: Data, *trained: Corpus) -> Overlap:
    """`trained` hold tokens of the same tokenizer, and are searched as one."""
    return find_leak(data.val, as_one(trained), spelling_of(data), manifests_of(data)[-1])


@shared
def starts_in(data: Data, width: int, *trained: Corpus) -> Overlap:
    """Only this search depends on the rows, so a sweep over their length shares the others."""
    return find_starts(data.val, as_one(trained), spelling_of(data), width)


def scored_text_in(data: Data, width: int, *trained: Corpus) -> Overlap:
    overlap = validation_in(data, *trained)
    return overlap if overlap.is_leak or holds_conversations(data) else starts_in(data, width, *trained)


@shared
def chunks_fault(data: Data) -> str:
    """prepare_data compares passages, and such chunks may share less than one."""
    overlap = find_chunks(data.val, data.train, spelling_of(data))
    if not overlap.is_leak:
        return ""
    return (
        f"{overlap.share:.0%} of the validation text in {data.folder} is also in training, as its chunks overlap, "
        "so the loss would be too low: prepare the text that they were cut from, or cut it without overlap"
    )


def starts_fault(data: Data, width: int) -> str:
    """prepare_data does not know the rows, so it weighs a copy against whole documents."""
    overlap = starts_in(data, width, data.train)
    if not overlap.is_leak:
        return ""
    return (
        f"best-fit rows score only the first {width:,} tokens of each validation document in {data.folder}, and "
        f"{overlap.share:.0%} of their starts is also in training, so the loss would be too low: "
        "give --packing contiguous, or take the documents that quote them out of the source"
    )


def leak_fault(data: Data, width: int = 0) -> str:
    if is_kept_apart(data):
        return "" if holds_conversations(data) else chunks_fault(data) or starts_fault(data, width)
    overlap = scored_text_in(data, width, data.train)
    if not overlap.is_leak:
        return ""
    where = data.files["val"][0].name if data.files["val"] else "held out from the end"
    return (
        f"{overlap.share:.0%} of the validation text ({where}) is also in the training tokens ({overlap.file}), "
        f"so the loss would be too low: keep the two apart, or make the data again from its text with: {PREPARE}"
    )


@shared
def faults_within(data: Data, has_named_validation: bool) -> list[str]:
    """Those that one set has by itself, whatever the rows."""
    if data.facts["official"]:
        return []
    found = [unmarked_file(data)]
    if has_named_validation:  # the user has said which files are not for training
        found.append(training_file_in_validation(data))
    else:
        found.append(held_out_file(data))
    found.append(filler_fault(data, "train"))
    found.append(filler_fault(data, "val"))
    return [fault for fault in found if fault]


def sets_of(cfg: Any, data: Data) -> list[Data]:
    return [data, *data.extra] if extra_places(cfg) else [data]


def trained_numbers(cfg: Any) -> set[int]:
    """Of the sets that the run's model is trained on, before a fork or after it."""
    return sets_with_weight(vars(cfg)) | sets_before_fork(cfg)


def leak_between(validated: Data, trained: Data, width: int = 0) -> str:
    """Two sets of a mixture were prepared apart, so nothing has kept one's validation text out of the other."""
    overlap = scored_text_in(validated, width, trained.train)
    if not overlap.is_leak:
        return ""
    return (
        f"{overlap.share:.0%} of the validation text of {validated.folder} is also in the training tokens of another "
        f"set of the mixture ({overlap.file}), so its loss would be too low: mix sets that have no text in common"
    )


class Start(NamedTuple):
    """The trained weights that a run starts from."""

    about: dict[str, Any]  # what they say of themselves
    lineage: list[dict[str, Any]]  # the runs that they come from
    needs_their_tokens: bool  # false if the submission has seen those runs' training tokens, or the job will


def note_start(data: Data, start: Start) -> None:
    vars(data)["starts_from"] = start


def named_places(cfg: Any) -> list[str]:
    return places_in(getattr(cfg, "init_data", ""))


def sets_behind(cfg: Any, start: Start) -> Iterator[tuple[str, TrainedSet]]:
    """Each set that the first weights were trained on, with the name of the run that was."""
    places = [*named_places(cfg), cfg.input_bin, *extra_places(cfg).values()]
    for source in start.lineage:
        for trained in trained_sets(source, cfg, start.about, places):
            yield source["run"], trained


def shared_sets_behind(cfg: Any, data: Data, start: Start) -> list[tuple[str, TrainedSet]]:
    """Finding them reads their tokens. The runs that share `data` would open them alike, as they did that."""
    results = results_of(data)
    key = (repr(start), *named_places(cfg))
    if key not in results:
        results[key] = list(sets_behind(cfg, start))
    return results[key]


def cannot_compare(cfg: Any, source: str, trained: TrainedSet) -> str:
    """`source` is the name of the run that was trained on that set."""
    assume = "If you are sure that it never saw the validation text, add --assume-unseen"
    if not trained.recorded:
        return (
            f"nothing says what {source}, which this run starts from, was trained on, so the loss may be too low: "
            f"give INIT_FROM weights as their run has written them, in its folder. {assume}"
        )
    searched = ", nor at ".join([trained.recorded["places"][0], *named_places(cfg)])
    return (
        f"the training tokens of {source}, which this run starts from, are no longer at {searched}, so the loss cannot "
        f"be checked against them: put them back, or name their place as --init-data. {assume}"
    )


def is_this_set(data: Data, trained: TrainedSet) -> bool:
    """If so, it has a check of its own."""
    theirs = trained.recorded["surveys"]
    return "val" in theirs and has_all_tokens(data, theirs)


def leak_in_sum(cfg: Any, data: Data, behind: list[TrainedSet]) -> str:
    """Several sets may each have a little of the validation text. `behind` are those of the run's sources."""
    sets = sets_of(cfg, data)
    numbers = trained_numbers(cfg)
    mixed = [each for number, each in enumerate(sets) if number in numbers]
    for validated in sets:
        others = [each.train for each in mixed if each is not validated]
        others += [trained.tokens for trained in behind if trained.tokens and not is_this_set(validated, trained)]
        if len(others) < 2:
            continue
        overlap = scored_text_in(validated, best_fit_width(cfg), *others)
        if overlap.is_leak:
            return (
                f"{overlap.share:.0%} of the validation text of {validated.folder} is in the other sets that the model "
                f"is trained on, taken together, so its loss would be too low. Most is in {overlap.file}: "
                "leave that set out, or validate on other text"
            )
    return ""


def leak_from_source(data: Data, source: str, trained: TrainedSet, width: int) -> str:
    """`source` is the name of the run that was trained on that set."""
    if not trained.tokens:
        if is_from_text(data) and may_reach_into_training(data, data.manifest, trained.recorded):
            return (
                f"{source}, which this run starts from, was trained on another cut of the same source, which may "
                "hold the validation text: name that data's place as --init-data, or give --input-val-bin other text"
            )
        return ""
    if is_this_set(data, trained):
        return ""
    overlap = scored_text_in(data, width, trained.tokens)
    if not overlap.is_leak:
        return ""
    fix = "give --input-val-bin other text"
    if getattr(data, "name", ""):
        fix = f"leave the set {data.name} out, or prepare it with other validation text"
    return (
        f"{source}, which this run starts from, was trained on {overlap.share:.0%} of the validation "
        f"text (in {overlap.file}), so the loss would be too low: {fix}"
    )


def note_source(data: Data, fact: str, source: str) -> None:
    """`verify` names the sources whose training text was not searched whole."""
    data.facts[fact] = list(dict.fromkeys([*data.facts.get(fact, []), source]))


def inherited_leak(cfg: Any, data: Data) -> str:
    """A run that starts from trained weights must not be validated on the text that those were trained on."""
    start = vars(data).get("starts_from")
    if not start:
        return ""
    behind = shared_sets_behind(cfg, data, start)
    for source, trained in behind:
        for its_data in sets_of(cfg, data):
            fault = leak_from_source(its_data, source, trained, best_fit_width(cfg))
            if fault:
                return fault
        if trained.tokens:
            if not is_read_through(trained.tokens) and not is_this_set(data, trained):
                note_source(data, "sampled_sources", source)
        elif getattr(cfg, "assume_unseen", False):
            note_source(data, "assumed_unseen", source)
        elif start.needs_their_tokens:
            return cannot_compare(cfg, source, trained)
    return leak_in_sum(cfg, data, [trained for _, trained in behind])


def refuse_lost_tokens(cfg: Any, start: Start) -> None:
    """While the run's own data is still being prepared, this spares a job that could only be refused."""
    if cfg.assume_unseen or getattr(cfg, "allow_bad_data", False) or not start.needs_their_tokens:
        return
    to_come = {cfg.input_bin, *extra_places(cfg).values()}
    for source, trained in sets_behind(cfg, start):
        if not trained.tokens and to_come.isdisjoint(trained.recorded.get("places", [])):
            raise UserError(cannot_compare(cfg, source, trained))


def faults_of(cfg: Any, data: Data) -> list[str]:
    """Every fault that the data has for this run."""
    found = []
    sets = sets_of(cfg, data)
    for each in sets:
        found += faults_within(each, bool(cfg.input_val_bin))
        if not each.facts["official"]:
            found.append(leak_fault(each, best_fit_width(cfg)))
        found.append(packing_fault(cfg, each))
    numbers = trained_numbers(cfg)
    for validated, trained in itertools.permutations(range(len(sets)), 2):
        if trained in numbers:
            found.append(leak_between(sets[validated], sets[trained], best_fit_width(cfg)))
    found.append(inherited_leak(cfg, data) if "starts_from" in vars(data) else leak_in_sum(cfg, data, []))
    return [fault for fault in found if fault]


def only_for_fine_tuning(folder: str) -> UserError:
    """Nothing else keeps the user's tokens out of the loss."""
    return UserError(
        f"{folder} holds conversations, which are for fine-tuning a trained model: "
        "INIT_FROM=RUN bash submit.sh train. To pretrain, prepare text in another DATA_DIR"
    )


def admit_data(cfg: Any, data: Data) -> None:
    """Refuse faulty data. A run that has begun goes on with it, and records warnings, which fail `verify`."""
    if holds_conversations(data) and "starts_from" not in vars(data):
        raise only_for_fine_tuning(data.folder)
    folder = Path(cfg.run_dir)
    has_begun = has_saved(folder)
    may_go_on = has_begun or getattr(cfg, "allow_bad_data", False)
    recorded = read_json(folder / "config.json").get("data", {}) if has_begun else {}
    before_fork = sets_before_fork(cfg)
    # The submission may have known only the plans of a fork's parent, and so have passed over a set of weight 0.
    has_dropped_a_set = bool(before_fork - sets_with_weight(vars(cfg)))
    if recorded.get("checked"):
        faults = recorded["warnings"]
        data.facts |= {fact: recorded[fact] for fact in ("assumed_unseen", "sampled_sources") if fact in recorded}
    elif os.environ.get("SLOWRUN_DATA_SHA256") and not may_go_on and not has_dropped_a_set:
        # These very tokens were admitted at submission, but the run that this starts from may have been queued then.
        leak = inherited_leak(cfg, data)
        faults = [leak] if leak else []
    else:
        faults = faults_of(cfg, data)
    if faults and not may_go_on:
        raise UserError(faults[0])
    if before_fork:
        data.facts["sets_before_fork"] = sorted(before_fork)
    data.warnings = faults
    data.facts |= {"warnings": faults, "checked": True}
