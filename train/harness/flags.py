"""From a recipe, SLOWRUN_<FIELD> variables and flags to a checked Config."""

from __future__ import annotations

import argparse
import difflib
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

from harness.config import AnyConfig, RunConfig, flag
from harness.errors import UserError
from harness.mixtures import check_weights
from harness.older_formats import VERSION_1_RECIPES, VERSION_1_SETTINGS, has_old_recipes
from harness.recipes import recipe_files
from harness.variables import read_variables, refuse_mistyped_variables

Settings = dict[str, Any]  # from one source: a recipe, the environment or the command line


def type_of(setting: Field[Any], default: Any) -> type:
    """A field's type: the first name in its annotation, as in `float` or `int | None`, or else its default's."""
    annotation = getattr(setting.type, "__name__", str(setting.type))
    first_name = re.split(r"\W", annotation)[0]
    for kind in (bool, int, float, str, list, tuple):
        if kind.__name__ == first_name:
            return kind
    return type(default)


def unmet_need(setting: Field[Any], wanted: type, value: Any) -> str:
    """What the value must be and is not; empty if it is good. A field that was not made by `opt` has no bounds."""
    meta = setting.metadata
    low = meta.get("low", -math.inf)
    high = meta.get("high", math.inf)

    def is_number(x: Any) -> bool:
        # type() and not isinstance(), for which True would be an int.
        return type(x) in (int, float) and math.isfinite(x) and low <= x <= high

    def is_row(row: Any) -> bool:
        return isinstance(row, list) and len(row) == meta["width"] and all(map(is_number, row))

    if "choices" in meta:
        good = value in meta["choices"]
        need = "one of " + ", ".join(map(repr, meta["choices"]))
    elif wanted is str:
        good = isinstance(value, str)
        need = "text"
    elif wanted is bool:
        good = value in (0, 1)
        need = "true or false"
    elif "steps" in meta:
        good = isinstance(value, list) and all(type(step) is int and is_number(step) for step in value)
        need = "steps from 1, joined by commas, as in 12,500"
    elif "ratio" in meta:
        good = isinstance(value, list) and all(map(is_number, value))
        need = "weights from 0, joined by colons, as in 7:2:1"
    elif "width" in meta:
        good = isinstance(value, list) and all(map(is_row, value))
        need = f"a list of lists of {meta['width']} numbers"
    elif wanted in (list, tuple):
        good = isinstance(value, list)
        need = "a list, as in [1, 2]"
    elif wanted in (int, float):
        good = is_number(value) and wanted(value) == value
        need = "a whole number" if wanted is int else "a number"
        if low > -math.inf:
            need += f" from {low}"
        if high < math.inf:
            need += f" to {high}"
    else:
        return "declared in Config as bool, int, float, str or list"
    return "" if good else need


def aliases_of(kind: type[RunConfig]) -> dict[str, str]:
    """Each other name of a field, with the field that it stands for."""
    own = {setting.name for setting in fields(kind)}
    aliases = dict(kind.aliases)
    if kind.other_flags:
        aliases |= kind.other_flags.ALIASES
    # An edit may have made an alias a field of its own, or have removed the field that it stands for.
    return {alias: target for alias, target in aliases.items() if alias not in own and target in own}


def other_fields(kind: type[RunConfig]) -> tuple[Field[Any], ...]:
    """Flags that are not fields of the Config, and are translated into its fields."""
    return fields(kind.other_flags) if kind.other_flags else ()


def unknown_flag(kind: type[RunConfig], name: str, origin: str) -> UserError:
    """A guess is shown with its help, so that a flag that only looks alike is not taken for the one that was meant."""
    helps = {}
    for setting in (*other_fields(kind), *fields(kind)):
        helps[setting.name] = setting.metadata.get("help", "")
    if name in helps:
        instead = helps[name].rpartition("; ")[2]
        return UserError(f"{origin}: {flag(name)} is for the command line only. Here, set {instead}")
    aliases = aliases_of(kind)
    for alias, target in aliases.items():
        helps[alias] = helps[target]

    hint = "--help lists them"
    last_word = name.replace("learning_rate", "lr").rpartition("_")[2]
    related = [other for other in helps if last_word in other.split("_") and other not in aliases]
    close = difflib.get_close_matches(name, helps, n=1, cutoff=0.85)
    if not close:  # in a short name, two swapped letters fall below that cutoff
        close = [other for other in helps if sorted(other) == sorted(name)]
    if close:
        hint = f"did you mean {flag(close[0])} ({helps[close[0]]})?"
    elif 0 < len(related) <= 8:
        hint = f"see {', '.join(map(flag, related))} in --help"
    return UserError(f"{origin}: {flag(name)} is not a trainer setting: {hint}")


def from_text(text: str, wanted: type) -> Any:
    """The value that the text spells. Text that spells none is returned as it is, for the caller to refuse."""
    try:
        if wanted in (int, float):
            return float(text)  # also for a whole number, which may be written as 1e6
        if wanted is bool:
            return json.loads(text.lower())
        if wanted is str:
            return text
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def ratio_from(value: Any) -> list[Any]:
    """The weights in a text such as 7:2:1 or 7,2,1."""
    if value == "":
        return []
    return [from_text(weight, float) for weight in re.split("[:,]", str(value))]


def checked(kind: type[Any], name: str, value: Any, origin: str) -> Any:
    """A field's value, from a recipe or from text, with the field's type and within its bounds."""
    known = {setting.name: setting for setting in fields(kind)}
    if name not in known:
        raise unknown_flag(kind, name, origin)
    setting = known[name]
    wanted = type_of(setting, getattr(kind(), name))
    parsed = from_text(value, wanted) if isinstance(value, str) else value
    if "steps" in setting.metadata and not isinstance(parsed, list):  # the brackets may be left out
        parsed = from_text(f"[{value}]", list)
    if "ratio" in setting.metadata and not isinstance(parsed, list):
        parsed = ratio_from(value)
    need = unmet_need(setting, wanted, parsed)
    if need:
        raise UserError(f"{origin}: {flag(name)} must be {need}, not {value!r}")
    return wanted(parsed)


def checked_settings(kind: type[RunConfig], values: dict[str, Any], origin: str) -> Settings:
    """The checked settings from one source. A later source overrides an earlier one."""
    settings = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        name = aliases_of(kind).get(name, name)
        settings[name] = checked(kind, name, value, origin)
    return kind.expand(settings)


def load_recipe(kind: type[RunConfig], name: str, old: bool = False) -> Settings:
    """A shipped recipe or a TOML file, over those that it extends. `old` takes them as format version 1 had them."""
    settings: Settings = {}
    if not name and not kind.default_recipe:
        return settings
    for recipe in recipe_files(name, VERSION_1_RECIPES if old else None):
        if recipe.is_shipped and not kind.default_recipe:
            raise UserError(
                f"the recipe {recipe.name} is for train_gpt.py, and this is another trainer: "
                "leave the recipe out, or give a TOML file of this trainer's flags"
            )
        if "cycle_epochs" in recipe.values and not hasattr(kind(), "cycle_epochs"):
            raise UserError(f"the recipe {Path(recipe.name).stem} trains in cycles: use the job train_unlimited")
        settings |= checked_settings(kind, recipe.values, recipe.name)
    return settings


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def add_flag(parser: Parser, setting: Field[Any], default: Any, aliases: dict[str, str]) -> None:
    """The flag gets no default in argparse, so that one which was not given cannot override the recipe."""
    name = setting.name
    spellings = [flag(name)]
    spellings += [flag(alias) for alias, target in aliases.items() if target == name]
    note = f"{setting.metadata.get('help', '')} (default: {default!r})"
    note = note.replace("%", "%%")  # argparse formats a help text with %
    metavar = "|".join(map(str, setting.metadata.get("choices", "X")))
    if isinstance(default, bool):
        parser.add_argument(*spellings, dest=name, metavar=metavar, help=note, nargs="?", const="true")
        parser.add_argument(flag("no_" + name), dest=name, action="store_false", help=argparse.SUPPRESS)
    else:
        parser.add_argument(*spellings, dest=name, metavar=metavar, help=note)


def make_parser(kind: type[RunConfig]) -> Parser:
    parser = Parser(description=kind.__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    recipe = os.environ.get("SLOWRUN_RECIPE", kind.default_recipe)
    parser.add_argument("--recipe", default=recipe, help="a recipe's name or path")
    defaults = kind()
    aliases = aliases_of(kind)
    of_the_run = {setting.name for setting in fields(RunConfig)}
    trainers_own_first = sorted(fields(kind), key=lambda setting: setting.name in of_the_run)
    for setting in trainers_own_first:
        add_flag(parser, setting, getattr(defaults, setting.name), aliases)

    group = parser.add_argument_group(*kind.other_flags.HEADING) if kind.other_flags else parser
    for setting in other_fields(kind):
        if not hasattr(defaults, setting.name):
            metavar = "|".join(setting.metadata.get("choices", "X"))
            group.add_argument(flag(setting.name), metavar=metavar, help=setting.metadata["help"])
    return parser


def with_hyphens(word: str) -> str:
    """--run_dir=my_run becomes --run-dir=my_run: only the flag's name changes."""
    return re.sub(r"^--[\w-]+", lambda found: found[0].replace("_", "-"), word)


def read_flags(argv: Sequence[str], kind: type[RunConfig]) -> dict[str, Any]:
    """The flags that were given, still as text. They may be spelt with - or _."""
    words = [with_hyphens(word) for word in argv]
    given, rest = make_parser(kind).parse_known_args(words)
    if rest and rest[0].startswith("--"):
        name = rest[0].removeprefix("--").partition("=")[0]
        raise unknown_flag(kind, name.replace("-", "_"), "command line")
    if rest:
        raise UserError(f"command line: {rest[0]!r} belongs to no flag (see --help)")
    return {name: value for name, value in vars(given).items() if value is not None}


def refuse_idle_in_program(kind: type[RunConfig], names: list[str]) -> None:
    for pattern, instead in getattr(kind, "IDLE_FLAGS", {}).items():
        for name in names:
            if re.fullmatch(pattern, name):
                raise UserError(f"{flag(name)} would do nothing in this program: use {instead}")


def refuse_idle_recipe(cfg: RunConfig, recipe_name: str, overrides: list[str]) -> None:
    """What a user's recipe changes in the one that it extends must act, as a flag must. It may repeat anything."""
    kind = type(cfg)
    *extended, own = recipe_files(recipe_name)
    if own.is_shipped or not extended:
        return
    before = vars(kind()) | load_recipe(kind, extended[-1].name)
    changed = [name for name, value in checked_settings(kind, own.values, own.name).items() if value != before[name]]
    try:
        refuse_idle_in_program(kind, changed)
        if kind.other_flags:
            kind.other_flags.refuse_idle(cfg, changed, beside=overrides)
    except UserError as error:
        raise UserError(f"{own.name}: {error}") from None


def parse_config(argv: Sequence[str], kind: type[AnyConfig], old: bool | None = None) -> tuple[AnyConfig, Settings]:
    """The config, and the recipe under it. Flags override SLOWRUN_<FIELD> variables, and those the recipe.

    `old` takes the recipes as format version 1 had them. By default, the run folder says whether to.
    """
    flags = read_flags(argv, kind)
    recipe_name = flags.pop("recipe")
    field_names = {setting.name for setting in fields(kind)}
    own_flags = {}
    others = {}
    for name, text in flags.items():
        if name in field_names:
            own_flags[name] = text
        else:
            others[name] = checked(kind.other_flags, name, text, "command line")
    chosen = checked_settings(kind, read_variables(kind), "environment")
    chosen |= checked_settings(kind, own_flags, "command line")

    recipe = load_recipe(kind, recipe_name, old=bool(old))
    if old:
        recipe = VERSION_1_SETTINGS | recipe
    settings = recipe | chosen
    cfg = kind(**settings)
    if "run_name" in flags and "run_dir" not in settings:
        cfg.run_dir = f"runs/{cfg.run_name}"
    if old is None and has_old_recipes(cfg.run_dir):
        return parse_config(argv, kind, old=True)

    refuse_idle_in_program(kind, list(flags))
    if others:
        kind.other_flags.translate(cfg, others)
    cfg.resolve()
    check_weights(cfg)
    if kind.other_flags:
        kind.other_flags.refuse_idle(cfg, list(flags))
    if not Path(cfg.run_dir, "config.json").exists():  # a run that has begun keeps its settings
        refuse_mistyped_variables(kind)
        if recipe_name:
            refuse_idle_recipe(cfg, recipe_name, [*flags, *chosen])
    vars(cfg)["given"] = frozenset(chosen)
    return cfg, recipe
