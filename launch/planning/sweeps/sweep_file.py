"""SWEEP=ideas.toml: from a file of arms, axes and draws to points. docs/guides/sweeps.md describes the file."""

from __future__ import annotations

import itertools
import math
import os
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import near_names
from ...config.secrets import refuse_secrets
from ...config.settings import check_text
from ...errors import UserError, choices
from ...files import Json, read_toml
from ...formatting import toml_value
from ...record import SweptPoint
from .sweep import FLAG_NAME, folder_name

MOST_POINTS = 2000
DRAWN_DIGITS = 4
DISTRIBUTIONS = ("uniform", "log_uniform", "choice")
PATHS = ("recipe", "trainer", "data")
TAKEN_NAMES = ("code", "project", "init", "parent", "checkpoints")  # by other folders of a run
# Keys that a sweep file may not have, and what to use in their place.
INSTEAD = {
    "run-dir": "RUNS_DIR and RUN_NAME",
    "input-bin": "`data`",
    "input-val-bin": "`data`, or give the flag after --",
    "extra-data": "the flag after --, with data-weights for each arm, in which a set may have 0",
    "init-from": "INIT_FROM",
    "arm": "[arms.NAME]",
    "flags": "each flag as a key of its own, as in weight-decay = 0.4",
    "arms": "[arms.NAME] only at the top of the file",
}

Values = dict[str, str]  # by flag, as the command line spells them
Axis = list[Values]  # the flags that move together, at each step


@dataclass(frozen=True)
class Distribution:
    kind: str
    arguments: list[Any]

    def draw(self, arm: str, flag: str, number: int) -> str:
        """A draw depends on nothing else in the file. Python keeps only random() the same in all its versions."""
        part = random.Random(f"{arm} {flag} {number}").random()
        if self.kind == "choice":
            return self.arguments[int(part * len(self.arguments))]
        low, high = self.arguments
        if self.kind == "uniform":
            value = low + part * (high - low)
        else:  # log_uniform
            value = low * (high / low) ** part
        rounded = float(f"{value:.{DRAWN_DIGITS}g}")
        # A short number is easier to read and to type again, unless rounding has pushed it out of the range.
        return str(rounded if low <= rounded <= high else value)


# Values


def text_of(flag: str, value: Any) -> str:
    """One value. A list is one only as {value = [...]}."""
    if isinstance(value, list):
        raise UserError(
            f"{flag} has a list within a list, which may mean one value or several: write one as "
            "{value = [...]}, and several as [{value = [...]}, {value = [...]}]"
        )
    if isinstance(value, dict) and list(value) == ["value"]:
        value = value["value"]
    try:
        if isinstance(value, dict):
            raise TypeError
        text = value if isinstance(value, str) else toml_value(value)
    except TypeError:
        raise UserError(f"{flag} cannot be {value}: give a number, true, false, or text in quotes") from None
    refuse_secrets([f"--{flag}={text}"])
    return check_text(flag, text)


def texts_of(flag: str, values: Any) -> list[str]:
    if not isinstance(values, list) or not values:
        raise UserError(f"{flag} needs a list of values, not {values!r}")
    return [text_of(flag, value) for value in values]


def distribution_of(flag: str, table: Json) -> Distribution:
    kind = next(iter(table), "")
    if len(table) != 1 or kind.replace("-", "_") not in DISTRIBUTIONS:
        forms = [*DISTRIBUTIONS, "value"]
        raise UserError(
            f"{flag} is a table, which must have one key: {choices(kind, forms)}. "
            f'An arm is written [arms.NAME], and a flag with a dot "{flag}.NAME"'
        )
    arguments = table[kind]
    kind = kind.replace("-", "_")
    if kind == "choice":
        return Distribution(kind, texts_of(flag, arguments))
    is_a_pair = isinstance(arguments, list) and len(arguments) == 2
    if not is_a_pair or not all(type(end) in (int, float) and abs(end) < math.inf for end in arguments):
        raise UserError(f"{flag}: {kind} takes two numbers, as in [0.1, 1.0], not {arguments!r}")
    low, high = arguments
    if low >= high:
        raise UserError(f"{flag}: {kind} takes its lower end first, then a higher one")
    if kind == "log_uniform" and low <= 0:
        raise UserError(f"{flag}: log_uniform takes numbers above 0")
    return Distribution(kind, arguments)


# An arm


def spelled(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def entries_of(table: Json) -> dict[str, tuple[str, Any]]:
    """By one spelling, each key as it is written, for a program that minds, and its value."""
    entries = {}
    for key, value in table.items():
        written = "seed" if key == "seeds" else key.lstrip("-")
        flag = spelled(written)
        if not re.fullmatch(FLAG_NAME, written, re.ASCII):
            raise UserError(f"{key!r} is not a flag's name")
        if flag in INSTEAD:
            raise UserError(f"{key} cannot stand here: use {INSTEAD[flag]}")
        if flag in entries:
            raise UserError(f"{flag} is given twice: give it once")
        if key == "seeds" and not (isinstance(value, list) and all(type(seed) is int for seed in value)):
            raise UserError(f"seeds must be a list of whole numbers, as in [1, 2, 3], not {value!r}")
        entries[flag] = (written, value)
    return entries


def groups_of(paired: Any) -> list[list[str]]:
    is_one_group = isinstance(paired, list) and paired and isinstance(paired[0], str)
    groups = [paired] if is_one_group else paired
    are_lists = isinstance(groups, list) and all(isinstance(group, list) and len(group) > 1 for group in groups)
    if not are_lists or not all(isinstance(name, str) for group in groups for name in group):
        raise UserError('paired must name flags, as in ["n-layer", "n-embd"], or be a list of such lists')
    return [["seed" if name == "seeds" else spelled(name) for name in group] for group in groups]


def axes_of(lists: dict[str, list[str]], groups: list[list[str]]) -> list[Axis]:
    """In the order of the file."""
    names = [name for group in groups for name in group]
    for name in names:
        if name not in lists:
            raise UserError(
                f"paired names {name}, which is not a list here: make it one, or give the arm its own paired"
            )
        if names.count(name) > 1:
            raise UserError(f"paired names {name} twice: name it once")
    axes = {}
    for flag in lists:
        group = next((group for group in groups if flag in group), [flag])
        if len({len(lists[name]) for name in group}) > 1:
            raise UserError(f"{' and '.join(group)} are paired: give them equally many values")
        steps = list(zip(*(lists[name] for name in group), strict=True))
        if len(set(steps)) < len(steps):
            raise UserError(f"{flag} repeats a value: give each once")
        axes[group[0]] = [dict(zip(group, step, strict=True)) for step in steps]
    return list(axes.values())


def count_of_draws(draws: Any, drawn: dict[str, Distribution]) -> int:
    if draws is not None and (type(draws) is not int or draws < 1):
        raise UserError(f"draws must be a whole number from 1, not {draws!r}")
    if not drawn:
        return 1
    if draws is None:
        raise UserError(f"{next(iter(drawn))} is drawn at random: say how often, as in draws = 8")
    return draws


def path_of(key: str, text: str, beside: Path, shipped_recipes: list[str]) -> str:
    if key == "recipe" and text in shipped_recipes:
        return text
    if key == "data" and "://" in text:
        return text
    if not text:
        raise UserError(f"{key} is empty: give a path, or leave it out")
    path = os.path.normpath(beside / os.path.expanduser(text))
    if key == "recipe" and not os.path.isfile(path):
        raise UserError(
            f"there is no recipe {path}{near_names.hint(path)}: "
            f"give a path from the sweep file. {choices(text, shipped_recipes)}"
        )
    if key == "trainer" and not os.path.isfile(path):
        raise UserError(f"there is no trainer {path}{near_names.hint(path)}: give a path from the sweep file")
    return path


def arm_points(arm: str, shared: Json, own: Json, beside: Path, shipped_recipes: list[str]) -> Iterator[SweptPoint]:
    entries = entries_of(shared) | entries_of(own)
    _, draws = entries.pop("draws", ("", None))
    _, paired = entries.pop("paired", ("", []))
    # A flag has one value, a list that makes an axis, or a distribution to draw from.
    fixed: Values = {}
    lists: dict[str, list[str]] = {}
    drawn: dict[str, Distribution] = {}
    for flag, (_, value) in entries.items():
        if isinstance(value, list):
            lists[flag] = texts_of(flag, value)
        elif isinstance(value, dict) and list(value) != ["value"]:
            drawn[flag] = distribution_of(flag, value)
        else:
            fixed[flag] = text_of(flag, value)
    if "draws" in (own if arm else shared) and not drawn:
        raise UserError("draws has nothing to draw: give a flag a value such as {uniform = [0.1, 1.0]}")

    # The seed varies last, and ends a folder's name, so that the seeds of one setting stand together.
    axes = sorted(axes_of(lists, groups_of(paired)), key=lambda axis: "seed" in axis[0])
    draws = count_of_draws(draws, drawn)
    count = draws * math.prod(map(len, axes))
    if count > MOST_POINTS:
        raise UserError(f"it has {count:,} points, and a file may have {MOST_POINTS:,}: split it into several")
    for number, steps in itertools.product(range(1, draws + 1), itertools.product(*axes)):
        varied = {flag: text for step in steps for flag, text in step.items()}
        samples = {flag: source.draw(arm, flag, number) for flag, source in drawn.items()}
        values = fixed | samples | varied
        paths = {}
        for key in PATHS:
            if key in values:
                paths[key] = path_of(key, values.pop(key), beside, shipped_recipes)

        # The folder's name says only what sets the point apart within its arm.
        parts = [arm, f"draw={number}" if drawn else ""]
        parts += [f"{flag}={text}" for flag, text in varied.items()]
        yield SweptPoint(
            folder=folder_name(list(filter(None, parts))),
            arm=arm,
            flags=[f"--{written}={values[flag]}" for flag, (written, _) in entries.items() if flag in values],
            recipe=paths.get("recipe", ""),
            trainer=paths.get("trainer", ""),
            data=paths.get("data", ""),
        )


# The file


def arms_of(content: Json) -> dict[str, Json]:
    """A file without any is one arm without a name."""
    arms = content.get("arms", {})
    if not isinstance(arms, dict):
        raise UserError("write each arm as [arms.NAME], with its flags below that line")
    for name, table in arms.items():
        if not isinstance(table, dict):
            raise UserError(f"arms.{name} is not a table: write it as [arms.{name}], with its flags below that line")
        if not re.fullmatch(r"\w[\w+-]{0,59}", name, re.ASCII):
            raise UserError(f"an arm cannot be called {name!r}: use up to 60 letters, digits and _ - +")
        if name in TAKEN_NAMES:
            raise UserError(f"an arm cannot be called {name}, as a run has a folder of that name: choose another")
    return arms or {"": {}}


def read(path: Path, shipped_recipes: list[str]) -> list[SweptPoint]:
    """The file's points, with absolute paths. Two may have one folder's name, where values differ only in signs."""
    if not path.is_file():
        raise UserError(
            f'there is no sweep file {path}{near_names.hint(path)}: give one, or a grid as in SWEEP="seed=1,2,3"'
        )
    content = read_toml(path)
    shared = {key: value for key, value in content.items() if key != "arms"}
    points: list[SweptPoint] = []
    where = str(path)
    try:
        for arm, own in arms_of(content).items():
            where = f"{path}, arm {arm}" if arm else str(path)
            points += arm_points(arm, shared, own, path.parent, shipped_recipes)
            if len(points) > MOST_POINTS:
                raise UserError(f"the file has over {MOST_POINTS:,} points by now: split it into several")
        if not points[0].folder:
            raise UserError("it varies nothing: give it seeds = [1, 2, 3], a list of values, or [arms.NAME]")
    except UserError as error:
        raise UserError(f"{where}: {error}") from None

    taken = set()
    for index, point in enumerate(points):
        if point.folder in taken:
            point.folder = f"{index}_{point.folder}"
        taken.add(point.folder)
    return points
