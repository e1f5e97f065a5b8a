"""--fork-from: a new run that goes on from another's checkpoint. This file has what it inherits, and what may change.

It also serves self-contained trainers, which have no harness. fork_start.py starts the fork.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from harness.checkpoints import Checkpoints
from harness.config import flag
from harness.errors import UserError
from harness.files import as_json, read_json, sha256_of
from harness.kept_checkpoints import step_before_decay, step_of, why_kept
from harness.mixtures import extra_places, recorded_before_fork, saved_stretch, sets_trained_on
from harness.model import shapes_only
from harness.older_formats import VERSION_1_SETTINGS, settings_then, with_present_names
from harness.parameters import named_state
from harness.recipes import as_a_recipe, recipe_named_in
from harness.rules import state_layout
from harness.saved_files import has_saved, read_header
from harness.surveys import has_tokens

DATA_PLACES = ("input_bin", "input_val_bin", "extra_data")
# These belong to one run or to one start of it.
NOT_INHERITED = (
    *("run_dir", "run_name", "save_result", "output_json", "logit_avg_dir", "eval_logit_avg", "init_from"),
    *("fork_from", "fork_step", "keep_checkpoints_at", "profile", "mirror", "device", "peak_tflops", "self_check"),
)
NUMERICS = ("precision", "fp8_head", "fp8_layers")  # a resume may change these, but they affect the result
# Why a field that every trainer has cannot change. Config.fixed_in_a_fork adds the trainer's own.
FIXED = {
    "seed": "forks of one trunk share its start, so they are no independent seeds. Train a trunk for each seed",
    "vocab_size": "the weights depend on it",
    "eval_tokens": "the validations before the fork could not be ranked with those after it",
    **dict.fromkeys(
        ("seq_len", "total_batch_size", "doc_shuffle", "row_multiple", "packing"),
        "the place in the data depends on it, so rows would be skipped or repeated",
    ),
}


@dataclass(frozen=True)
class Parent:
    folder: Path  # its own, or the launcher's copy of what a fork needs of it
    name: str
    home: str  # its own folder, in either case
    saved: dict[str, Any]  # its config.json

    @staticmethod
    def read(given: str) -> Parent:
        folder = Path(os.path.abspath(os.path.expanduser(given)))
        saved = read_json(folder / "config.json") or planned_config(folder)
        if not isinstance(saved.get("config"), dict):
            raise UserError(f"{folder} has no config.json of this trainer's: give --fork-from the folder of a run")
        name = folder.name
        if (folder.parent / "run.json").exists():  # it is a point of a sweep
            name = f"{folder.parent.name}/{folder.name}"
        origin = read_json(folder / "origin.json")
        return Parent(folder, origin.get("run", name), origin.get("folder", str(folder)), saved)

    def settings(self, kind: type) -> dict[str, Any]:
        """What a fork inherits. A field that is newer than the parent gets the value that does what the parent did."""
        own = {setting.name for setting in fields(kind)}
        unknown = sorted(self.saved["config"].keys() - own - set(NOT_INHERITED))
        if unknown:
            raise UserError(
                f"{self.name} has the setting {flag(unknown[0])}, and this trainer has not: "
                "fork it with its own trainer.py"
            )
        older = VERSION_1_SETTINGS if self.saved.get("schema_version") == 1 else {}
        settings = older | self.saved["config"]
        inherited = own - set(NOT_INHERITED)
        return {name: value for name, value in settings.items() if name in inherited}

    def config_like(self, cfg: Any) -> Any:
        """The parent's settings, in a Config of the same class as `cfg`."""
        kind = type(cfg)
        return kind(**self.settings(kind))

    def checkpoints(self) -> dict[int, Path]:
        return {step_of(path): path for path in Checkpoints(self.folder).whole()}


def planned_config(folder: Path) -> dict[str, Any]:
    """What the launcher has noted of a run that may not have started: one on its own, or a point of a sweep."""
    for run, point in ((folder, ""), (folder.parent, folder.name)):
        configs = read_json(run / "planned.json").get("configs", {})
        config = configs.get(point)
        if config:
            return {"config": config}
    return {}


@contextlib.contextmanager
def with_inherited_recipe(given: Sequence[str], kind: type, with_data: bool) -> Iterator[list[str]]:
    """The flags, with the parent's settings as their recipe. The launcher has written that down, and names it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--fork-from", "--fork_from", nargs="?", default=os.environ.get("SLOWRUN_FORK_FROM"))
    parser.add_argument("--run-dir", "--run_dir", nargs="?", default=os.environ.get("SLOWRUN_RUN_DIR"))
    args, _ = parser.parse_known_args(given)
    if not args.fork_from or recipe_named_in(given):
        yield list(given)
        return
    has_begun = args.run_dir and Path(args.run_dir, "config.json").exists() and has_saved(Path(args.run_dir))
    # A fork that has begun reads its own saved settings, since its parent may have been deleted.
    source = Parent.read(args.run_dir if has_begun else args.fork_from)
    settings = source.settings(kind)
    settable = bool | int | float | str | list  # no flag or recipe can have given a field any other value
    recipe = {name: value for name, value in settings.items() if isinstance(value, settable)}
    if not with_data:
        recipe = {name: value for name, value in recipe.items() if name not in DATA_PLACES}
    with as_a_recipe(recipe) as recipe_flag:
        yield [*given, recipe_flag]


def changes_from(parent: Parent, cfg: Any) -> dict[str, list[Any]]:
    """Each setting that affects the result and differs, as [the parent's value, the fork's]."""
    now = as_json(asdict(cfg))
    parents_cfg = parent.config_like(cfg)
    before = settings_then(as_json(asdict(parents_cfg)), now)
    changes = {}
    for setting in fields(cfg):
        name = setting.name
        if (name in NUMERICS or not setting.metadata.get("free")) and before[name] != now[name]:
            changes[name] = [before[name], now[name]]
    return changes


def refuse_fixed_changes(parent: Parent, cfg: Any) -> None:
    again = parent.config_like(cfg)
    again.resolve()
    unsettled = changes_from(parent, again)
    if unsettled:
        raise UserError(
            f"Config.resolve changes {flag(next(iter(unsettled)))} once more when it is given the settings of "
            f"{parent.name}, so a fork would not go on as that did: have it leave resolved values as they are"
        )
    fixed = FIXED | cfg.fixed_in_a_fork()
    for name, (before, now) in changes_from(parent, cfg).items():
        if name in fixed:
            raise UserError(f"a fork cannot change {flag(name)} ({parent.name} has {before}, not {now}): {fixed[name]}")


def refuse_other_state(parent: Parent, model: Any, checkpoint: Path | None) -> None:
    """A flag may add a parameter, or hand one to another optimizer. So may another trainer."""
    parents_model = shapes_only(parent.config_like(model.cfg), model.vocab, model.kernels, False)
    theirs = state_layout(parents_model)
    ours = state_layout(model)
    for name in theirs | ours:
        if theirs.get(name) != ours.get(name):
            flags = ", ".join(map(flag, changes_from(parent, model.cfg)))
            raise UserError(
                f"with {flags}, {name} would be {ours.get(name, 'absent')}, and in {parent.name} it is "
                f"{theirs.get(name, 'absent')}: a fork takes over every weight with its optimizer state"
            )
    if not checkpoint:
        return
    about, shapes = read_header(checkpoint / "state.safetensors")
    saved = with_present_names(shapes, about)
    wanted = {name: list(x.shape) for name, x in named_state(model).items()}
    for name in wanted | saved:
        if wanted.get(name) != saved.get(name):
            raise UserError(f"{name} is not the same in {parent.name} and here: fork it with its own trainer and data")


def changes_in_set(before: dict[str, Any], data: Any, whose: str) -> list[str]:
    """How a set's training and validation tokens differ from its earlier surveys. `data` is None if it is left out."""
    changes = []
    now = data.facts["surveys"] if data else {}
    for split in ("train", "val"):
        is_same = has_tokens(data, split, before.get(split)) if data else split not in before
        if not is_same:
            old, new = (surveys.get(split, {"tokens": 0})["tokens"] for surveys in (before, now))
            sizes = "in its tokens, not their number" if old == new else f"{old:,} tokens then, {new:,} now"
            changes.append(f"the {split} data{whose} differs ({sizes})")
    return changes


def changes_in_data(saved: dict[str, Any], data: Any) -> list[str]:
    """`saved` is a run's config.json. A set that is added after its own changes the weights, and is no change here."""
    before = saved["data"]["surveys"]
    changes = changes_in_set(before, data, "")
    extra_sets = saved["data"].get("extra", [])
    extra_now = iter(getattr(data, "extra", []))  # an older release has no mixtures
    for about, surveys in zip(extra_sets, before.get("extra", []), strict=True):
        changes += changes_in_set(surveys, next(extra_now, None), f" of the set {about['name']}")
    return changes


def refuse_other_data(parent: Parent, data: Any) -> None:
    has_started = "data" in parent.saved
    if not has_started:
        return
    changes = changes_in_data(parent.saved, data)
    if changes:
        raise UserError(
            f"a fork goes on in its parent's data, and in {data.folder} {changes[0]}: "
            f"give the data of {parent.name}, or fine-tune it on other data with INIT_FROM"
        )


def listed(steps: Any) -> str:
    return ", ".join(map(str, sorted(steps)))


def choose_step(parent: Parent, wanted: int) -> int:
    """The step to fork from. If `wanted` is 0, it is the checkpoint before the decay, or else the newest."""
    found = parent.checkpoints()
    if not found:
        raise UserError(f"{parent.name} has no checkpoint to fork: INIT_FROM trains on from final weights alone")
    if wanted and wanted not in found:
        raise UserError(
            f"{parent.name} has no checkpoint of step {wanted}, only of {listed(found)}: fork one of those. "
            f"A fork of an earlier one can keep it, with --keep-checkpoints-at {wanted}"
        )
    before_decay = [step for step, path in found.items() if "before_decay" in why_kept(path)]
    return wanted or max(before_decay or found)


def awaited_step(parent: Parent, wanted: int, cfg: Any, schedule: Any) -> int:
    """Like choose_step, for a parent that has yet to run. Its config and schedule say which steps it will keep."""
    usual = step_before_decay(cfg, schedule) or schedule.steps
    step = wanted or usual
    asked_for = parent.saved["config"].get("keep_checkpoints_at", [])
    promised = {usual, *asked_for, schedule.steps}
    if step not in promised | parent.checkpoints().keys():
        raise UserError(
            f"{parent.name} will keep no checkpoint of step {step}, only of {listed(promised)}: "
            f"fork one of those, or submit it with --keep-checkpoints-at {step}"
        )
    return step


@functools.cache
def intact_header(checkpoint: Path) -> dict[str, Any]:
    """What a checkpoint says of itself. The points of a sweep share one reading of it."""
    state = checkpoint / "state.safetensors"
    if not state.is_file() or sha256_of(state) != read_json(checkpoint / "checkpoint.json").get("sha256"):
        raise UserError(f"{checkpoint} is damaged: restore it, or fork another step")
    return read_header(state)[0]


def settled_checkpoint(parent: Parent, wanted: int) -> Path | None:
    """The one that a fork will start from. None if the parent has yet to write it, or may yet write a later one."""
    found = parent.checkpoints()
    if wanted or not found:
        return found.get(wanted)
    is_completed = read_json(parent.folder / "metrics.json").get("status") == "completed"
    return found[choose_step(parent, 0)] if is_completed else None


def sets_before_fork(cfg: Any) -> set[int]:
    """The sets of a mixture that a fork's ancestors took rows of, by number. Where in doubt, a set counts."""
    if not extra_places(cfg) or not cfg.fork_from:
        return set()
    folder = Path(cfg.run_dir)
    saved = read_json(folder / "config.json") if has_saved(folder) else {}
    if saved:  # it has begun, and its parent may have been deleted
        return recorded_before_fork(saved)
    parent = Parent.read(cfg.fork_from)
    checkpoint = settled_checkpoint(parent, cfg.fork_step)
    if not checkpoint:
        return sets_trained_on(parent.saved)
    # A checkpoint counts each set's rows from the first step on, through every fork.
    return saved_stretch(intact_header(checkpoint).get("loader", {})).sets_used()


def last_change(lineage: Sequence[dict[str, Any]]) -> int:
    """The step up to which a fork had other settings or code; 0 if it never had."""
    for branch in lineage:
        if branch["changes"] or branch.get("other_code"):
            return branch["step"]
    return 0


def is_still_finished(cfg: Any, progress: dict[str, Any]) -> bool:
    """Whether the loss or the time that finished a run is within this config's limit too."""
    if progress["finished_by"] == "target_loss":
        return progress["validations"][-1][1] <= cfg.target_loss
    if progress["finished_by"] == "time_budget":
        mean_step = progress["train_seconds"] / progress["step"]
        return 0 < 60 * cfg.time_budget < progress["train_seconds"] + 3 * mean_step
    return False


def refuse_idle_fork(parent: Parent, cfg: Any, step: int, steps: int, header: dict[str, Any], other_code: bool) -> None:
    """Without a step of its own, a fork would report its parent's loss under other settings or code.

    `header` is the checkpoint's, and is empty while that is awaited.
    """
    finished_by = header.get("progress", {}).get("finished_by", "")
    has_changes = bool(changes_from(parent, cfg)) or other_code
    if steps < step or (steps == step and has_changes):
        raise UserError(
            f"with these flags the run ends at step {steps}, which leaves a fork of step {step} nothing to train: "
            "make it longer, or fork an earlier step"
        )
    has_same_patience = finished_by == "patience" and parent.saved["config"]["patience"] == cfg.patience
    if has_changes and finished_by and (has_same_patience or is_still_finished(cfg, header["progress"])):
        raise UserError(
            f"{flag(finished_by)} finished {parent.name} at step {step}, and would finish the fork at once: "
            "give it one that has not been reached"
        )


def jumps_in_schedule(theirs: Any, ours: Any, step: int) -> str:
    """In words, where the fork's schedule differs from its parent's at the last step before the fork."""

    def shown(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(shown, value))})"
        if isinstance(value, float):
            return f"{value:.3g}"
        return str(value)

    before = theirs.at(step - 1)._asdict()
    now = ours.at(step - 1)._asdict()
    jumps = []
    for name in now:
        old = shown(before[name])
        new = shown(now[name])
        if old != new:
            jumps.append(f"{name} from {old} to {new}")
    return ", ".join(jumps)


def changes_in_words(changes: dict[str, list[Any]]) -> str:
    words = [f"{flag(name)} {now} in place of {before}" for name, (before, now) in changes.items()]
    return ", ".join(words) or "its settings unchanged"
