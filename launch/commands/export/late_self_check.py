"""The self-check for a run of an older release, which had none. `export --slowrun` runs it on an edited trainer."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path

from ... import older_runs
from ...analysis.arms import Result
from ...analysis.configs import compared_fields
from ...config.settings import Settings
from ...environment import bundles as bundler
from ...environment import programs
from ...errors import UserError
from ...files import Json, write_text
from ...formatting import toml_value
from ...runs.code import sources
from ...runtime.identity import sha256_of


def ask(settings: Settings, bundle: Path, question: str, request: Json) -> Json:
    """No SLOWRUN_<FIELD> variable may change the run's settings, or skip the check."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SLOWRUN_")}
    variables |= programs.caches(settings) | {"PYTHONDONTWRITEBYTECODE": "1"}
    command = [*programs.python(settings), str(bundle), question]
    done = subprocess.run(
        command,
        input=json.dumps(request),
        env=variables,
        capture_output=True,
        text=True,
        errors="replace",
    )
    return programs.answer_in("its trainer", done)


def recipe_of(config: Json) -> str:
    """All the run's settings that bear on its result."""
    kept = {name: value for name, value in compared_fields(config).items() if value is not None}
    return "".join(f"{name} = {toml_value(value)}\n" for name, value in kept.items())


def verdict_on(settings: Settings, result: Result, trainer: Path) -> Json:
    place = sources.place_in_snapshot(result.point, trainer) or trainer
    with tempfile.TemporaryDirectory(prefix="slowrun-export-") as folder:
        bundle = Path(folder, "trainer.py")
        recipe = Path(folder, "recipe.toml")
        write_text(bundle, bundler.make(settings, str(trainer), place=str(place))["bundle"])
        write_text(recipe, recipe_of(result.saved["config"]))
        flags = [f"--recipe={recipe}", "--device=cpu", f"--run-dir={folder}/run"]
        (run,) = ask(settings, bundle, "--describe", {"variants": [flags], "look": False})["runs"]
        verdict = run["self_check"]
        if verdict["outcome"] != "needed":
            return verdict
        return ask(settings, bundle, "--self-check", {"configs": [verdict["config"]]})["verdicts"][0]


def require(settings: Settings, result: Result) -> None:
    trainer = result.code.trainer
    if result.self_check.outcome or not trainer or sha256_of(trainer) in older_runs.RELEASED_TRAINERS:
        return
    print("self-check: its trainer is edited and has never been checked, so it is now, on the CPU", flush=True)
    try:
        verdict = verdict_on(settings, result, trainer)
    except UserError as error:
        verdict = {"outcome": "unavailable", "problem": str(error)}
    if verdict["outcome"] == "failed":
        raise UserError(f"{result.name} cannot be an entry, as its trainer fails the self-check: {verdict['problem']}")
    if verdict["outcome"] != "passed":
        raise UserError(f"{result.name} needs the self-check, which cannot run here: {verdict['problem']}")
    print("self-check: passed", flush=True)
