"""Whether the run of a pipeline's step is outdated, as something that it was made from has changed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ..config import recipes
from ..config.pipelines import SWEEP_DIGEST
from ..errors import UserError
from ..files import Json, read_json
from ..paths import ROOT
from ..record import Run
from ..runtime.identity import sha256_of
from .pipelines import STEP_RECORD, VERSION, run_in
from .state import points_of

SHIPPED_RECIPES = ROOT / "train/recipes"
DEFAULT_RECIPE = "tiny"


def step_record(definition: Json, made_from: dict[str, str]) -> str:
    """`made_from` has the run_id of each step that it needs; empty for one that has no run."""
    return json.dumps({"schema_version": VERSION, "definition": definition, "made_from": made_from}, indent=1) + "\n"


# Tokens


def recorded_digests(run: Run) -> Iterator[set[str]]:
    """For each of its jobs that has read tokens, the digests of those."""
    scored = read_json(run.folder / "eval.json").get("data")
    if scored and scored["kind"] == "validation":
        yield {scored["sha256"]}
    for point in points_of(run):
        surveys = read_json(point.folder / "config.json").get("data", {}).get("surveys")
        if point.stage.trains and surveys:
            yield digests_in(surveys)


def digests_in(surveys: Json) -> set[str]:
    """`surveys` describe each split of a set of tokens. Under "extra", a mixture has those of its other sets."""
    digests = set()
    for its_surveys in (surveys, *surveys.get("extra", [])):
        for split in ("train", "val"):
            if survey := its_surveys.get(split):
                digests.add(survey.get("sha256") or survey["sample_sha256"])
    return digests


def has_other_tokens(recorded: list[set[str]], fingerprint: str) -> bool:
    """`fingerprint` is that of the tokens which the step would read today; empty if they have gone."""
    if not fingerprint:
        return False
    present = digests_in(json.loads(fingerprint))
    return not any(digests <= present for digests in recorded)


# Other runs


def later_weights(folder: Path, checkpoint: Path) -> list[Path]:
    """An unfinished run stands for its newest checkpoint, until it has a newer one, or final weights."""
    newer = [path for path in folder.glob("checkpoints/step_*/state.safetensors") if path > checkpoint]
    return [*folder.glob("model.safetensors"), *newer]


def replaced_weights(run: Run) -> Path | None:
    """The weights that a step has scored or started from, if they have since been trained further, or again."""
    scored = read_json(run.folder / "eval.json")
    origin = read_json(run.folder / "init/origin.json")
    if scored.get("weights_sha256"):
        named = run.record.settings["MODEL"]
        folder = Path(scored["model"])
        path = folder / scored["weights"]
        digest = scored["weights_sha256"]
    elif origin:
        named = run.record.settings["INIT_FROM"]
        folder = Path(origin["folder"])
        path = folder / origin["weights"]
        digest = origin["sha256"]
    else:
        return None
    was_unfinished = Path(named) == folder and path.name == "state.safetensors"
    if was_unfinished and later_weights(folder, path):
        return folder
    return path if sha256_of(path) not in ("", digest) else None


def replaced_parent(run: Run) -> Path | None:
    """The run that a fork branched off, if another run has taken its name."""
    origin = read_json(run.folder / "parent/origin.json")
    if not origin:
        return None
    parent = Path(origin["folder"])
    for folder in (parent, parent.parent):  # it may be a sweep's point
        if now_there := run_in(folder):
            return parent if now_there.record.created > run.record.created else None
    return None


# Files


def shipped_recipes_of(run: Run) -> set[Path]:
    """Those that the run may use: any that a setting, a flag or one of its user's files names, and their bases."""
    record = run.record
    definition = read_json(run.folder / STEP_RECORD)["definition"]  # it has the job's own RECIPE too
    texts = [DEFAULT_RECIPE, json.dumps(definition), *record.flags]
    texts += [point.recipe for point in record.swept]
    for path in map(Path, record.originals):
        if path.suffix == ".toml" and path.parent != SHIPPED_RECIPES and path.is_file():
            texts.append(path.read_text(errors="replace"))
    words = set(re.findall(r"\w+", " ".join(texts)))
    named = [recipe for recipe in SHIPPED_RECIPES.glob("*.toml") if recipe.stem in words]
    return set(recipes.with_their_bases(named))


def edited_originals(run: Run) -> Iterator[Path]:
    """The user's trainer, modules and recipes. An update of the harness, or of another recipe, undoes no result."""
    for name, digest in run.record.originals.items():
        path = Path(name)
        if sha256_of(path) in ("", digest) or path.is_relative_to(ROOT / "train/harness"):
            continue
        if path.parent != SHIPPED_RECIPES or path.resolve() in shipped_recipes_of(run):
            yield path


def change_since(run: Run, definition: Json, made_from: dict[str, str]) -> str:
    """Why a step's run is not what the pipeline now asks for; empty if it is."""
    saved = read_json(run.folder / STEP_RECORD)
    if "definition" not in saved:
        raise UserError(f"the run {run.name} exists, and is not a step of this pipeline: choose another RUN_NAME")
    for key in saved["definition"] | definition:
        before = saved["definition"].get(key, "unset")
        now = definition.get(key, "unset")
        if before != now and key == SWEEP_DIGEST:
            return f"{definition.get('SWEEP', key)} has been edited"
        if before != now:
            return f"{key} was {before}, and is now {now}"
    for step, run_id in saved.get("made_from", {}).items():
        if made_from.get(step, "") not in ("", run_id):
            return f"it was made from an earlier run of the step {step}"
    # A fork of a fine-tuned run has a copy of that run's origin, which is not its own.
    is_a_fork = bool(run.record.settings.get("FORK_FROM"))
    replaced = replaced_parent(run) if is_a_fork else replaced_weights(run)
    if replaced:
        return f"{replaced} has changed since"
    edited = next(edited_originals(run), None)
    return f"{edited} has been edited" if edited else ""
