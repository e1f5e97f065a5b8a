"""Which arm of a sweep file is the baseline, although the file may have been edited between its submissions."""

from __future__ import annotations

from pathlib import Path

from ...analysis import sweeps
from ...analysis.arms import Result, arm_name
from ...analysis.submissions import given_to, without_seed
from ...errors import UserError
from ...files import read_toml
from ...paths import COMMAND
from ...planning.sweeps import sweep_file
from ...record import Run
from ...runs import lookup


def first_arm_of_a_file(files: sweeps.SweepFiles, word: str) -> list[lookup.Found]:
    """By the file as it is now, which may have been reordered since its first run. Empty for any other word."""
    file, arm = sweeps.split(word)
    if arm or not Path(file).is_file() or not files.find(word):
        return []
    first, *_ = sweep_file.arms_of(read_toml(Path(file)))
    try:
        return files.find(f"{file}/{first}") if first else []
    except UserError as error:
        raise UserError(
            f"{error}. It is the file's first arm. If it is new, submit it; if renamed, give {file}/OLD_NAME"
        ) from None


def arms_in_the_file(result: Result, runs: list[Run]) -> set[str]:
    swept = result.point.run.swept_point(result.point.leaf)
    return sweeps.arms_with(swept, runs) if swept else set()


def are_different_baselines(one: Result, other: Result) -> bool:
    if one.config and other.config:
        return one.settings != other.settings
    # One has not started. If it were a point that an earlier run has, unchanged, it would have been skipped.
    has_same_name = without_seed(one.point.leaf) == without_seed(other.point.leaf)
    return not has_same_name or given_to(one.point).seed == given_to(other.point).seed


def refuse_unclear_baseline(files: sweeps.SweepFiles, word: str, named: list[Result]) -> None:
    """`named` are the results that the word names, the oldest first.

    Once a file has been submitted again, its oldest point may be outdated: a key above the arms has changed, or a rate
    has been tuned on an axis and then fixed. Later arms would win by that change.
    """
    file, _ = sweeps.split(word)
    runs = files.runs_of(file) if file else []
    if len(runs) < 2:
        return
    first, *rest = named
    its_arms = arms_in_the_file(first, runs)
    for other in reversed(rest):
        if its_arms & arms_in_the_file(other, runs) and are_different_baselines(first, other):
            newer = arm_name(other.point)
            raise UserError(
                f"{file} was submitted more than once, and its baseline may be {arm_name(first.point)} or {newer}. "
                f"Name the one that you mean, as in `{COMMAND} compare {newer} {file}`"
            )
