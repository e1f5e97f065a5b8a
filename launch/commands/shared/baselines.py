"""Which arm of a sweep file is the baseline, although the file may have been edited between its submissions."""

from __future__ import annotations

from pathlib import Path

from ...analysis import sweeps
from ...analysis.arms import Result, arm_name
from ...analysis.submissions import given_to, without_seed
from ...config.settings import Settings
from ...errors import UserError
from ...files import read_toml
from ...paths import COMMAND
from ...planning.sweeps import repeats, sweep_file
from ...record import SweptPoint
from ...runs import lookup


def first_arm_of_a_file(settings: Settings, word: str) -> list[lookup.Found]:
    """By the file as it is now, which may have been reordered since its first run. Empty for any other word."""
    file, arm = sweeps.split(word)
    if arm or not Path(file).is_file() or not sweeps.find(settings, word):
        return []
    first, *_ = sweep_file.arms_of(read_toml(Path(file)))
    try:
        return sweeps.find(settings, f"{file}/{first}") if first else []
    except UserError as error:
        raise UserError(
            f"{error}. It is the file's first arm. If it is new, submit it; if renamed, give {file}/OLD_NAME"
        ) from None


def values_but_the_seed(point: SweptPoint) -> dict[str, list[str]]:
    return repeats.final_values(point.flags) | {"--seed": []}


def refuse_dropped_baseline(settings: Settings, word: str, first: lookup.Found) -> None:
    """As when a rate is tuned on an axis, and then fixed. Later arms would win by that rate."""
    file, _ = sweeps.split(word)
    run, leaf = first
    if not Path(file).is_file() or len(sweeps.runs_of(settings, file)) < 2:
        return
    baseline = run.swept_point(leaf) if leaf else run.record.swept[0]
    in_the_file = sweep_file.read(Path(file), shipped_recipes=None)
    if baseline and values_but_the_seed(baseline) not in map(values_but_the_seed, in_the_file):
        raise UserError(
            f"the baseline would be {run.name}/{without_seed(baseline.folder)}, whose flags {file} no longer has. "
            f"Name one by its run, as in `{COMMAND} compare RUN/ARM {file}`; `{COMMAND} report {file}` lists them"
        )


def arm_in_the_file(result: Result) -> str:
    swept = result.point.run.swept_point(result.point.leaf)
    return swept.arm if swept else ""


def differing_settings(one: Result, other: Result) -> set[str]:
    """None are known until both have started."""
    if not one.config or not other.config:
        return set()
    return {key for key in one.settings | other.settings if one.settings.get(key) != other.settings.get(key)}


def refuse_two_baselines(named: list[Result]) -> None:
    """A file that is edited and submitted again keeps its arms' names, and either version of its baseline may be meant.

    `named` are the results that BASELINE names, the oldest first. More seeds, draws or values of an axis are no edit.
    """
    first = named[0]
    of_its_arm = [result for result in named if arm_in_the_file(result) == arm_in_the_file(first)]
    later = [result for result in of_its_arm if result.point.run.folder != first.point.run.folder]
    axes: set[str] = set()
    for sibling in of_its_arm:
        if sibling not in later:
            axes |= differing_settings(first, sibling)
    for other in reversed(later):
        # An unchanged point would have been skipped.
        has_same_seed = given_to(other.point).seed == given_to(first.point).seed
        is_queued_again = not other.config and other.point.leaf == first.point.leaf and has_same_seed
        if is_queued_again or differing_settings(first, other) - axes:
            run = other.point.run
            file = run.record.settings["SWEEP"]
            newer = arm_name(other.point)
            raise UserError(
                f"the baseline of {file} was changed between two submissions, so it is both {arm_name(first.point)} "
                f"and {newer}. Compare one submission's arms with `{COMMAND} compare {run.name}`, "
                f"or all of them with `{COMMAND} compare {newer} {file}`"
            )
