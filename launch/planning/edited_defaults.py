"""A recipe overrides the defaults of Config, so an edit to one of those may have no effect on a run."""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path

from ..config.trainers import origin_of
from ..files import Json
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


def overridden(copy: Path, runs: list[Description]) -> list[str]:
    """A warning for each edited default that no run has, as its recipe sets another value."""
    warnings = []
    for name, value in edited_defaults(copy).items():
        if all(name in run.recipe and run.config.get(name) == run.recipe[name] != value for run in runs):
            warnings.append(
                f"{copy.name} changes the default of {name} to {value!r}, but the recipe sets it to "
                f"{runs[0].recipe[name]!r}, so that edit has no effect here. Give it as --{name.replace('_', '-')}"
            )
    return warnings
