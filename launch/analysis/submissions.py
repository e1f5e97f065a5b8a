"""How a run was submitted. That is known even if it died before it recorded its settings."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..runs import lookup
from ..runs.state import PointState, points_of

DEFINING_SETTINGS = ("TRAINER", "SHIPPED_TRAINER", "DATA_DIR", "INIT_FROM", "CHAINS")
SEED_IN_A_RECIPE = r"(?m)^seed = (.+)$"
SEED_IN_A_NAME = r"(?:^|_)seed=([^_]+)"


def seed_in(leaf: str) -> re.Match[str] | None:
    """Underscores join a grid's axes, but also stand within names, as in seed=1_data_seed=2, and within values."""
    found = list(re.finditer(SEED_IN_A_NAME, leaf))
    after_a_value = [each for each in found if not each.start() or "=" in leaf[: each.start()].rpartition("_")[2]]
    return next(iter(after_a_value or found), None)


def without_seed(leaf: str) -> str:
    seed = seed_in(leaf)
    return (leaf[: seed.start()] + leaf[seed.end() :]).lstrip("_") if seed else leaf


class Given(NamedTuple):
    """What a point was started with."""

    seed: str | None
    flags: str  # all the others


def recipe_of(point: PointState) -> str:
    """As it was written down at submission. A fork's has all its parent's settings."""
    path = point.run.folder / "recipe.toml"
    return path.read_text("utf-8", "replace") if os.access(path, os.R_OK) else ""


def point_in(folder: Path) -> PointState | None:
    with contextlib.suppress(UserError, OSError):
        found = lookup.by_folder(folder)
        if found:
            return next((point for point in points_of(found[0]) if point.folder == folder), None)
    return None


def earlier_point(folder: str, point: PointState) -> PointState | None:
    """The run in a folder that `point` names as its origin."""
    source = point_in(Path(folder)) if folder else None
    if not source or source.folder == point.folder:
        return None
    if source.run.record.created > point.run.record.created:  # its name may have been used again
        return None
    return source


def named_source(point: PointState) -> PointState | None:
    """The run that a fine-tuning was submitted to start from."""
    return earlier_point(point.run.record.settings.get("INIT_FROM", ""), point)


def given_to(point: PointState) -> Given:
    record = point.run.record
    seed_flag = r"(?:^| )(?:--)?seed[= ](\S+)"
    swept = point.run.swept_point(point.leaf)
    own_flags = sorted(swept.flags) if swept else []
    flags = " ".join(record.flags + own_flags)
    grid = "" if swept else point.leaf  # a grid's flags are known only from its folders' names
    # The recipe, then the flags, then the grid: as in the trainer, the last one counts.
    seeds = re.findall(SEED_IN_A_RECIPE, recipe_of(point))
    seeds += re.findall(seed_flag, flags)
    if seed := seed_in(grid):
        seeds.append(seed[1])
    other_flags = f"{re.sub(seed_flag, '', flags)} {without_seed(grid)}".strip()
    if seeds:
        return Given(seeds[-1], other_flags)
    source = named_source(point)  # a fine-tuning inherits its seed
    return Given(given_to(source).seed if source else None, other_flags)


def submitted_as(point: PointState, by_source_arm: bool = False) -> tuple[object, ...]:
    """The same for points that were submitted alike but for their seeds. It is known before they start.

    Forks have a parent for each seed, so they go by the settings that they take from it. With `by_source_arm`,
    fine-tunings likewise go by how their sources were submitted.
    """
    run = point.run
    settings: list[object] = [run.record.settings.get(name) for name in DEFINING_SETTINGS]
    if by_source_arm and (source := named_source(point)):
        settings[DEFINING_SETTINGS.index("INIT_FROM")] = submitted_as(source, by_source_arm)
    swept = run.swept_point(point.leaf)
    bundle = run.bundle_of(point.leaf)
    return (
        run.record.job,
        point.stage.name,
        run.record.bundles[bundle.name].digests[:1] if bundle else None,
        given_to(point).flags.replace(str(run.folder), ""),
        settings,
        (swept.arm, swept.recipe, swept.data) if swept else None,
        re.sub(SEED_IN_A_RECIPE, "", recipe_of(point)),
        bool(run.record.settings.get("FORK_FROM")),
    )
