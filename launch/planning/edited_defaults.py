"""A recipe overrides the defaults of Config, so an edit to one of those may have no effect on a run."""

from __future__ import annotations

import ast
import contextlib
import shlex
from pathlib import Path

from ..config.trainers import origin_of
from ..errors import UserError
from ..files import Json
from ..formatting import toml_value
from ..older_runs import is_older_trainer
from ..paths import ROOT
from .description import Description


def defaults_in(trainer: bytes) -> Json:
    """Those of its Config that are written as `name: type = opt(literal, ...)`."""
    classes = [node for node in ast.parse(trainer).body if isinstance(node, ast.ClassDef) and node.name == "Config"]
    defaults = {}
    for field in classes[-1].body if classes else []:
        if isinstance(field, ast.AnnAssign) and isinstance(field.value, ast.Call) and field.value.args:
            with contextlib.suppress(ValueError):
                defaults[ast.unparse(field.target)] = ast.literal_eval(field.value.args[0])
    return defaults


def edited_defaults(copy: Path) -> Json:
    source = copy.read_bytes()
    if is_older_trainer(source):  # its release had other defaults
        return {}
    shipped = defaults_in((ROOT / origin_of(source.decode(errors="replace"))).read_bytes())
    own = {}
    with contextlib.suppress(SyntaxError):  # the job's Python may be newer than the launcher's
        own = defaults_in(source)
    return {name: value for name, value in own.items() if value != shipped.get(name, value)}


def as_flags(settings: Json) -> str:
    words = []
    for name, value in settings.items():
        text = value if isinstance(value, str) else toml_value(value)
        words.append(f"--{name.replace('_', '-')}={text}")
    return shlex.join(words)


def takes_from_recipe(run: Description, name: str) -> bool:
    return name in run.recipe and name not in run.given and run.config.get(name) == run.recipe[name]


def refuse_overridden(copy: Path, runs: list[Description]) -> None:
    """The runs would be taken for a test of that edit. A flag settles which value is meant."""
    idle = {}
    for name, value in edited_defaults(copy).items():
        if all(takes_from_recipe(run, name) and run.recipe[name] != value for run in runs):
            idle[name] = value
    if idle:
        of_the_recipe = {name: runs[0].recipe[name] for name in idle}
        raise UserError(
            f"{copy.name} changes the default of {', '.join(idle)}, but the recipe overrides that, so the edit would "
            f"have no effect. For your value, give {as_flags(idle)}. For the recipe's, give {as_flags(of_the_recipe)}"
        )
