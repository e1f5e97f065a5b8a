"""Edits of a trainer that would have no effect, so that the baseline would be trained under the idea's name."""

from __future__ import annotations

import ast
import os
import shlex
from collections import Counter
from pathlib import Path

from ..config.trainers import origin_of, shipped_for
from ..errors import UserError
from ..files import Json
from ..formatting import toml_value
from ..older_runs import is_older_trainer
from ..paths import ROOT
from ..record import BUNDLE
from .description import Description
from .draft import Draft

# What train/programs/chain.py replaces: whole methods by their class, and the values of `at` that it discards.
REPLACED_IN_A_CHAIN = {"Schedule": ("rows", "lr_factor"), "Trainer": ("make_loader", "after_validation")}
DISCARDED_IN_A_CHAIN = ("lr", "decay", "weight_decay")


def body_of(trainer: ast.Module, class_name: str) -> list[ast.stmt]:
    classes = [node for node in trainer.body if isinstance(node, ast.ClassDef) and node.name == class_name]
    return classes[-1].body if classes else []


def functions_named(name: str, nodes: list[ast.stmt]) -> list[ast.FunctionDef]:
    return [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name]


# Defaults


def defaults_in(trainer: ast.Module) -> dict[str, str]:
    """The expression of each default of its Config, without the help text and the limits."""
    defaults = {}
    for field in body_of(trainer, "Config"):
        if isinstance(field, ast.AnnAssign) and field.value:
            default = field.value.args[0] if isinstance(field.value, ast.Call) and field.value.args else field.value
            defaults[ast.unparse(field.target)] = ast.unparse(default)
    return defaults


def edited_defaults(own: ast.Module, original: ast.Module) -> list[str]:
    before = defaults_in(original)
    return [name for name, default in defaults_in(own).items() if default != before.get(name, default)]


def as_flags(settings: Json) -> str:
    words = []
    for name, value in settings.items():
        text = value if isinstance(value, str) else toml_value(value)
        words.append(f"--{name.replace('_', '-')}={text}")
    return shlex.join(words)


def is_overridden(run: Description, name: str) -> bool:
    is_from_recipe = name in run.recipe and name not in run.given and run.config.get(name) == run.recipe[name]
    return is_from_recipe and run.recipe[name] != run.defaults[name]


def idle_default(edited: list[str], run: Description, recipe: str) -> str:
    """A flag settles which value is meant. `recipe` says in words what lies between the defaults and the flags."""
    if ours := {name: run.defaults[name] for name in run.idle_defaults if name in edited}:
        return (
            f"changes the default of {', '.join(ours)}, which stands for other fields only as a flag or in a recipe, "
            f"so the edit would have no effect: give {as_flags(ours)}"
        )
    if ours := {name: value for name, value in run.defaults.items() if name in edited and is_overridden(run, name)}:
        theirs = {name: run.recipe[name] for name in ours}
        return (
            f"changes the default of {', '.join(ours)}, but {recipe} overrides that, so the edit would have no effect. "
            f"For your value, give {as_flags(ours)}. For the other, give {as_flags(theirs)}"
        )
    return ""


# Code


def repeated_rule(own: ast.Module) -> str:
    """Of two equal keys Python keeps the last, whereas of two that fit a parameter the first counts."""
    functions = functions_named("update_rules", [*own.body, *body_of(own, "GPT")])
    for table in (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Dict)):
        counts = Counter(key.value for key in table.keys if isinstance(key, ast.Constant))
        if repeated := [key for key, count in counts.items() if count > 1]:
            return f"has the key {repeated[0]!r} twice in update_rules: delete one line"
    return ""


def name_set_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    if isinstance(node, ast.AugAssign):
        return ast.unparse(node.target)
    return node.arg if isinstance(node, ast.keyword) else None


def code_unused_by_chains(trainer: ast.Module) -> dict[str, list[str]]:
    """The statements of each such place."""
    found = {}
    for owner, names in REPLACED_IN_A_CHAIN.items():
        for name in names:
            for method in functions_named(name, body_of(trainer, owner)):
                statements = method.body[1:] if ast.get_docstring(method) else method.body
                found[f"{owner}.{name}"] = list(map(ast.dump, statements))
    for method in functions_named("at", body_of(trainer, "Schedule")):
        for node in ast.walk(method):
            if (variable := name_set_by(node)) in DISCARDED_IN_A_CHAIN:
                found.setdefault(f"`{variable}` in Schedule.at", []).append(ast.dump(node))
    return found


def edit_unused_by_chains(own: ast.Module, original: ast.Module) -> str:
    before = code_unused_by_chains(original)
    for place, statements in code_unused_by_chains(own).items():
        if statements != before.get(place):
            return f"changes {place}, which a chain replaces: undo that edit, or make it in train/programs/chain.py"
    return ""


# All together


def trainer_of(earlier_run: Path | None) -> str:
    """Empty if it has none of this format. The path may name a file of weights."""
    for folder in [earlier_run, *earlier_run.parents[:3]] if earlier_run else []:
        if os.path.isfile(folder / BUNDLE):
            source = (folder / BUNDLE).read_bytes()
            return "" if is_older_trainer(source) else source.decode(errors="replace")
    return ""


def refuse(draft: Draft, runs: list[Description], program: str = "", earlier_run: Path | None = None) -> None:
    """A fork or a fine-tuning has the settings of an `earlier_run` as its recipe."""
    bundle = draft.bundles[draft.trainer]
    path = Path(bundle.original or ROOT / shipped_for(draft.settings))  # that one may be edited in place
    if bundle.path or not path.is_file():  # a fork runs its parent's bundle, whatever the copy is now
        return
    source = path.read_bytes()
    if is_older_trainer(source):  # its release had other defaults
        return
    text = source.decode(errors="replace")
    unedited = draft.surroundings.unedited_trainer(origin_of(text), text)
    if not bundle.original and text == unedited:
        return
    try:
        own = ast.parse(source)
        original = ast.parse((trainer_of(earlier_run) or unedited).encode())
    except SyntaxError:  # the job's Python may be newer than the launcher's
        return
    recipe = "the earlier run's setting" if earlier_run else "the recipe"
    edited = edited_defaults(own, original)
    problems = [repeated_rule(own), *(idle_default(edited, run, recipe) for run in runs)]
    if program == "chain":
        problems.append(edit_unused_by_chains(own, original))
    if problem := next(filter(None, problems), ""):
        raise UserError(f"{path.name} {problem}")
