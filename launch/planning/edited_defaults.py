"""A recipe overrides the defaults of Config, so an edit to one of those may have no effect on a run."""

from __future__ import annotations

import ast
import os
import shlex
from pathlib import Path

from ..config.trainers import origin_of
from ..errors import UserError
from ..files import Json
from ..formatting import toml_value
from ..older_runs import is_older_trainer
from ..paths import ROOT
from ..plan import Bundle
from ..record import BUNDLE
from .description import Description


def defaults_in(trainer: bytes) -> dict[str, str]:
    """The expression of each default of its Config, without the help text and the limits."""
    classes = [node for node in ast.parse(trainer).body if isinstance(node, ast.ClassDef) and node.name == "Config"]
    defaults = {}
    for field in classes[-1].body if classes else []:
        if isinstance(field, ast.AnnAssign) and field.value:
            default = field.value.args[0] if isinstance(field.value, ast.Call) and field.value.args else field.value
            defaults[ast.unparse(field.target)] = ast.unparse(default)
    return defaults


def original_of(source: bytes, earlier_run: Path | None) -> bytes:
    """The trainer of the run whose settings are taken over, or else the shipped one."""
    for folder in [earlier_run, *earlier_run.parents[:3]] if earlier_run else []:  # it may name a file of weights
        if os.path.isfile(folder / BUNDLE) and not is_older_trainer(theirs := (folder / BUNDLE).read_bytes()):
            return theirs
    return (ROOT / origin_of(source.decode(errors="replace"))).read_bytes()


def edited_defaults(copy: Path, earlier_run: Path | None) -> list[str]:
    source = copy.read_bytes()
    if is_older_trainer(source):  # its release had other defaults
        return []
    try:
        before = defaults_in(original_of(source, earlier_run))
        return [name for name, default in defaults_in(source).items() if default != before.get(name, default)]
    except SyntaxError:  # the job's Python may be newer than the launcher's
        return []


def as_flags(settings: Json) -> str:
    words = []
    for name, value in settings.items():
        text = value if isinstance(value, str) else toml_value(value)
        words.append(f"--{name.replace('_', '-')}={text}")
    return shlex.join(words)


def is_overridden(run: Description, name: str) -> bool:
    is_from_recipe = name in run.recipe and name not in run.given and run.config.get(name) == run.recipe[name]
    return is_from_recipe and run.recipe[name] != run.defaults[name]


def refuse_overridden(bundle: Bundle, runs: list[Description], earlier_run: Path | None = None) -> None:
    """Such a run would be taken for a test of that edit. A flag settles which value is meant.

    A fork or a fine-tuning has the settings of an `earlier_run` as its recipe.
    """
    if bundle.path or not os.path.isfile(bundle.original):  # a fork runs its parent's bundle, whatever the copy now is
        return
    copy = Path(bundle.original)
    edited = edited_defaults(copy, earlier_run)
    for run in runs:
        if idle := {name: run.defaults[name] for name in run.idle_defaults if name in edited}:
            raise UserError(
                f"{copy.name} changes the default of {', '.join(idle)}, which stands for other fields only as a flag "
                f"or in a recipe, so the edit would have no effect: give {as_flags(idle)}"
            )
        own = {name: value for name, value in run.defaults.items() if name in edited and is_overridden(run, name)}
        if own:
            other = "the earlier run's setting" if earlier_run else "the recipe"
            theirs = {name: run.recipe[name] for name in own}
            raise UserError(
                f"{copy.name} changes the default of {', '.join(own)}, but {other} overrides that, so the edit would "
                f"have no effect. For your value, give {as_flags(own)}. For the other, give {as_flags(theirs)}"
            )
