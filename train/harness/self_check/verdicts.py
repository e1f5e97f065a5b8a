"""Run the self-check once for each piece of code, and keep what it found.

`TRAINER --self-check` reads {"configs": [...]}, each as `--describe` gave it, and answers {"verdicts": [...]}.
A pass is remembered in the cache folder. A job runs the check itself if it finds none there.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from harness.code_scan import names_in_own_code, outside_inputs
from harness.errors import UserError
from harness.files import read_json, sha256_of, write_json
from harness.helpers import helpers_of, imported_helpers
from harness.origins import IS_BUNDLE, bundle_path, cache_folder, is_unedited, with_our_imports
from harness.ranks import World
from harness.saved_files import has_saved
from harness.self_check.causality import check_every_stage
from harness.self_check.children import CheckFailed, CheckUnavailable, side_by_side
from harness.self_check.dividing import check_ranks, dependence_on_micro_batch
from harness.self_check.reloading import check_reloading
from harness.self_check.resuming import check_resuming, train_unbroken
from harness.self_check.scoring import check_scores
from harness.self_check.seeding import check_seeding
from harness.self_check.small_runs import shrunk, with_settings, write_made_up_tokens
from harness.self_check.unweighted_sets import problem_with_unweighted_sets
from harness.self_check.updating import check_updates
from harness.self_check.variables import problem_with_variables
from harness.source import files_of, runnable_file, source_digest, source_of

SELF_CHECK_FILE = "self_check.json"  # in a run's folder: the verdict on each trainer that it has had, by SHA-256
SETTINGS_FILE = r'"([\w./-]+\.(json|toml|ya?ml))"'
TORCHRUN_VARIABLES = r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"


@dataclass
class Verdict:
    outcome: str  # shipped, passed, failed, skipped, needed, or unavailable on this machine
    problem: str = ""
    notes: list[str] = field(default_factory=list)
    depends_on_micro_batch: bool = False


def run_checks(trainer_class: Any, cfg: Any, folder: Path) -> Verdict:
    write_made_up_tokens(cfg, folder / "data")
    cfg = with_settings(cfg, {"input_bin": str(folder / "data"), "self_check": False})
    works: dict[str, Callable[[Path], Any]] = {
        "stages": functools.partial(check_every_stage, trainer_class, cfg),
        "updates": functools.partial(check_updates, trainer_class, cfg),
        "unbroken": functools.partial(train_unbroken, trainer_class, cfg),
        "micro_batches": functools.partial(dependence_on_micro_batch, trainer_class, cfg),
    }
    _, _, unbroken, parameter = side_by_side(folder, works)
    works = {
        "resuming": lambda _: check_resuming(trainer_class, cfg, folder, unbroken),
        "ranks": lambda _: check_ranks(trainer_class, cfg, folder),
        "reloading": lambda _: check_reloading(trainer_class, folder / "unbroken", unbroken["unsaved"]),
        "seeding": functools.partial(check_seeding, trainer_class, cfg),
    }
    _, notes, _, _ = side_by_side(folder, works)
    # This comes last, as state that lasts from one run to the next would fail it for the wrong reason.
    side_by_side(folder, {"scores": functools.partial(check_scores, trainer_class, cfg)})
    if parameter:
        notes.append(
            f"the gradient depends on the size of the micro-batch, most in {parameter}. A loss over a whole batch "
            "rightly does, so `compare` keeps apart runs whose micro-batches differ"
        )
    return Verdict("passed", notes=notes, depends_on_micro_batch=bool(parameter))


def settings_files(trainer_class: Any) -> dict[str, Path]:
    """The files of settings that the trainer names, by those names. Its run's own records are none."""
    run = bundle_path().parent if IS_BUNDLE else None
    folders = [folder for folder in map(Path, (os.getcwd(), *sys.path)) if folder != run]
    found = {}
    for string in names_in_own_code(trainer_class):
        if name := re.fullmatch(SETTINGS_FILE, string):
            places = (folder / name[1].removeprefix("/") for folder in folders)
            if path := next(filter(os.path.isfile, places), None):
                found[name[1]] = path
    return found


def kind_of_number(value: float, default: Any) -> list[Any]:
    """So that a sweep needs few checks. An edit may be off at 0, at 1, at its default, or far from where it acts."""
    if value in (0, 1, default) or not math.isfinite(value):
        return [value]
    return [value > 0, math.floor(math.log10(abs(value)))]


def verdict_file(trainer_class: Any, small: Any) -> Path:
    """A verdict holds for the code with its files, and for all flags but the seed. Floats count by their kind."""
    flags = asdict(small)
    for setting in fields(small):
        if isinstance(flags[setting.name], float):
            flags[setting.name] = kind_of_number(flags[setting.name], setting.default)
    files = imported_helpers(files_of(trainer_class)[0]) | helpers_of(source_of(trainer_class), sys.path)
    files |= settings_files(trainer_class)
    files |= {str(path): path for path in outside_inputs(trainer_class, small)}
    helpers = {name: sha256_of(path) for name, path in files.items()}
    key = json.dumps([source_digest(trainer_class), helpers, flags | {"seed": 0}], sort_keys=True)
    return cache_folder() / "self_checks" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def remembered_verdict(trainer_class: Any, small: Any) -> Verdict | None:
    try:
        return Verdict(**json.loads(verdict_file(trainer_class, small).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def check_now(trainer_class: Any, small: Any) -> Verdict:
    if verdict := remembered_verdict(trainer_class, small):
        return verdict
    path = verdict_file(trainer_class, small)
    try:
        with tempfile.TemporaryDirectory(prefix="slowrun-check-") as folder:
            verdict = run_checks(trainer_class, small, Path(folder))
    except CheckFailed as failure:
        return Verdict("failed", str(failure))
    except (CheckUnavailable, OSError) as obstacle:
        return Verdict("unavailable", str(obstacle))
    with contextlib.suppress(OSError):  # a read-only cache only means checking again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, asdict(verdict))
    return verdict


def serve_self_check(program: Any) -> None:
    for name in [name for name in os.environ if re.fullmatch(TORCHRUN_VARIABLES, name)]:
        del os.environ[name]
    os.environ.pop("SLOWRUN_DATA_SHA256", None)  # a job is bound to its data, and the check makes up its own
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONBREAKPOINT"] = "0"  # nobody could answer one
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    verdicts = []
    for settings in json.load(sys.stdin)["configs"]:
        verdicts.append(check_now(program.trainer, program.trainer.config_class(**settings)))
        if verdicts[-1].outcome != "passed":
            break
    print("\n" + json.dumps({"verdicts": list(map(asdict, verdicts))}))


def is_started_by_another_script(trainer_class: Any) -> bool:
    """Such a script may subclass or replace any part of the trainer, and no run folder would hold that."""
    if IS_BUNDLE:
        return False
    classes = (trainer_class, trainer_class.config_class, trainer_class.schedule_class, trainer_class.engine_class)
    return trainer_class.__module__ != "__main__" or len(files_of(*classes)) > 1


def known_verdict(trainer_class: Any, cfg: Any) -> Verdict:
    """As far as it is known without running the check."""
    is_wrapped = is_started_by_another_script(trainer_class)
    if is_unedited(source_of(trainer_class)) and not is_wrapped:
        return Verdict("shipped")
    if not getattr(cfg, "self_check", os.environ.get("SLOWRUN_SELF_CHECK") != "0"):
        return Verdict("skipped")  # even after a pass, as the job then skips its check at the full size too
    if is_wrapped:
        problem = f"{Path(sys.argv[0]).name} is built on another file's classes, but a run keeps one trainer"
        return Verdict("failed", f"{problem}. Make the edit in a copy of train_gpt.py")
    if problem := problem_with_variables(trainer_class) or problem_with_unweighted_sets(trainer_class, cfg):
        return Verdict("failed", problem)
    return remembered_verdict(trainer_class, shrunk(trainer_class, cfg)) or Verdict("needed")


def self_check_standing(trainer_class: Any, cfg: Any) -> dict[str, Any]:
    """For `--describe`. If the check is needed, "config" is what to give `--self-check`."""
    verdict = known_verdict(trainer_class, cfg)
    config = asdict(shrunk(trainer_class, cfg)) if verdict.outcome == "needed" else None
    return asdict(verdict) | {"config": config}


def verdict_in_a_job(trainer_class: Any, cfg: Any) -> Verdict:
    verdict = known_verdict(trainer_class, cfg)
    if verdict.outcome != "needed":
        return verdict
    print("self-check: this code has not passed before, so it is checked on the CPU at a small size", flush=True)
    request = json.dumps({"configs": [asdict(shrunk(trainer_class, cfg))]})
    command = [sys.executable, str(runnable_file(trainer_class)), "--self-check"]
    result = subprocess.run(command, input=request, env=with_our_imports(), capture_output=True, text=True)
    if result.returncode:
        last_words = result.stderr.strip().rpartition("\n")[2]
        return Verdict("unavailable", last_words or f"code {result.returncode}")
    return Verdict(**json.loads(result.stdout.splitlines()[-1])["verdicts"][0])


def has_unchecked_steps(folder: Path, digest: str) -> bool:
    """Whether the run has saved steps that this trainer took without the check. No later pass vouches for those."""
    verdict = read_json(folder / SELF_CHECK_FILE).get("trainers", {}).get(digest, {})
    metrics = read_json(folder / "metrics.json") or {"trainers": [digest]}  # a new fork has only its checkpoint
    return verdict.get("outcome") == "skipped" and has_saved(folder) and digest in metrics.get("trainers", [])


def accept_verdict(verdict: Verdict, digest: str, folder: Path | None) -> None:
    """Refuse the run, or record the verdict in its folder if this process writes there."""
    anyway = "To start it anyway, as a run that is not verified, set SELF_CHECK=0 or pass --no-self-check"
    if verdict.outcome == "failed":
        raise UserError(f"the trainer fails its self-check: {verdict.problem}. {anyway}")
    if verdict.outcome == "unavailable":
        raise UserError(f"the trainer's self-check cannot run here: {verdict.problem}. {anyway}")
    if verdict.outcome == "shipped" or not folder:
        return
    print(f"self-check: {verdict.outcome}", *(f"note: {note}" for note in verdict.notes), sep="\n", flush=True)
    if has_unchecked_steps(folder, digest):
        return
    folder.mkdir(parents=True, exist_ok=True)
    trainers = read_json(folder / SELF_CHECK_FILE).get("trainers", {}) | {digest: asdict(verdict)}
    write_json(folder / SELF_CHECK_FILE, {"schema_version": 1, "trainers": trainers})


def require_self_check(trainer_class: Any, cfg: Any, world: World, program_digest: str) -> None:
    verdict = world.tell(asdict(verdict_in_a_job(trainer_class, cfg)) if world.rank == 0 else None)
    world.tick()
    accept_verdict(Verdict(**verdict), program_digest, Path(cfg.run_dir) if world.writes else None)
