"""Weighted mixtures of several sets of data: their flags, and which set each training row comes from.

The first set is --input-bin, and --extra-data names the others. Each set has an endless stream of rows of its own.
The mixture takes them in order, so a set repeats only when all of it has been seen.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from harness.config import flag, overridden
from harness.errors import UserError
from harness.token_files import absolute

MOST_SETS = 64
SET_NAME = r"\w[\w.+-]*"
WITHOUT_A_MIXTURE = {"extra_data": "", "data_weights": [], "decay_weights": []}


def parse_places(text: str) -> dict[str, str]:
    """By its name, the absolute place of each set in `PATH,NAME=PATH`. A path alone is named for its last part."""
    places: dict[str, str] = {}
    for item in text.split(","):
        item = item.strip()
        if not item:
            continue
        named = re.fullmatch(f"({SET_NAME})=(.+)", item)
        if named:
            name = named[1]
            place = absolute(named[2])
        else:
            place = absolute(item)
            name = os.path.basename(place.rstrip("/"))
        if name in places or not re.fullmatch(SET_NAME, name):
            raise UserError(f"--extra-data: {item} needs a name of its own, as in code={place}")
        if "," in place:
            raise UserError(f"--extra-data cannot take {place}, as commas separate the sets: link to it from elsewhere")
        places[name] = place
    if len(places) >= MOST_SETS:
        raise UserError(f"--extra-data names {len(places)} sets, and a mixture has at most {MOST_SETS}: join some")
    return places


def extra_places(cfg: Any) -> dict[str, str]:
    return parse_places(getattr(cfg, "extra_data", ""))  # a copy from before the harness has no such field


def one_set(cfg: Any, place: str) -> Any:
    """The config that opens one of a mixture's extra sets alone."""
    return overridden(cfg, WITHOUT_A_MIXTURE | {"input_bin": place, "input_val_bin": ""})


def spelled(places: dict[str, str]) -> str:
    """The places as the value of --extra-data."""
    return ",".join(f"{name}={place}" for name, place in places.items())


def check_weights(cfg: Any) -> None:
    sets = 1 + len(extra_places(cfg))
    given = {}
    for name in ("data_weights", "decay_weights"):
        weights = getattr(cfg, name, [])
        if weights:
            given[name] = weights
    if sets > 1 and not given:
        example = ":".join(["1"] * sets)
        raise UserError(f"--extra-data needs a weight for each set, DATA_DIR's first, as in --data-weights {example}")
    for name, weights in given.items():
        if sets == 1:
            raise UserError(f"{flag(name)} needs several sets: name those beside DATA_DIR with --extra-data")
        if len(weights) != sets:
            raise UserError(
                f"{flag(name)} has {len(weights)} weights for {sets} sets: "
                "give DATA_DIR's first, and then one for each of --extra-data"
            )
        if not any(weights):
            raise UserError(f"{flag(name)} are all 0: give at least one set a weight")


def sets_with_weight(settings: Mapping[str, Any]) -> set[int]:
    """The sets that a run's own steps take rows of, by number. 0 is the first."""
    stages = (settings.get("data_weights") or [1], settings.get("decay_weights") or [])
    return {number for weights in stages for number, weight in enumerate(weights) if weight > 0}


def recorded_before_fork(saved: Mapping[str, Any]) -> set[int]:
    """The sets that a run's ancestors took rows of, by its config.json. If that does not say, it may have been any."""
    settings = saved["config"]
    if not settings.get("fork_from"):
        return set()
    count = len(settings.get("data_weights") or settings.get("decay_weights") or [1])
    return set(saved.get("data", {}).get("sets_before_fork", range(count)))


def sets_trained_on(saved: Mapping[str, Any]) -> set[int]:
    """The sets that a run or its ancestors take rows of, by its config.json. A resume cannot change the weights."""
    return sets_with_weight(saved["config"]) | recorded_before_fork(saved)


def shares_of(weights: list[float]) -> list[Fraction]:
    """The weights as exact fractions that sum to 1, so that 7:3 and 0.7:0.3 give the very same rows."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def divide_rows(rows: int, weights: list[float]) -> list[int]:
    """Each set in turn takes its rounded share of what is left. So no set's count ever falls as `rows` grows."""
    counts = []
    share_left = Fraction(1)
    for share in shares_of(weights):
        count = 0
        if share:
            exact = rows * share / share_left
            count = math.floor(exact + Fraction(1, 2))  # round() would take a half to the even number
        counts.append(count)
        rows -= count
        share_left -= share
    return counts


class Stretch(NamedTuple):
    """The steps from one change of the weights to the next. A checkpoint holds the one that it lies in."""

    first_step: int
    weights: list[float]
    taken: list[int]  # the rows of each set before it

    def with_sets(self, count: int) -> Stretch:
        """A fork may add sets, of which nothing was taken."""
        padding = [0] * (count - len(self.weights))
        return Stretch(self.first_step, [*self.weights, *padding], [*self.taken, *padding])

    def sets_used(self) -> set[int]:
        """Those that have given rows, in it or before it."""
        return {number for number, weight in enumerate(self.weights) if weight or self.taken[number]}


FIRST_SET_ALONE = Stretch(0, [1], [0])


def saved_stretch(loader_state: dict[str, Any]) -> Stretch:
    """The stretch that a checkpoint lies in. One without a loader's state is of a run on one set."""
    if not loader_state:
        return FIRST_SET_ALONE
    return Stretch(**loader_state["mix"])


class Mix:
    """Which set each training row comes from. Every step has each set in its share, to within a few rows."""

    def __init__(self, cfg: Any) -> None:
        self.batch_rows = cfg.batch_rows
        self.sets = max(1, len(cfg.data_weights), len(cfg.decay_weights))
        self.weights = cfg.data_weights or FIRST_SET_ALONE.with_sets(self.sets).weights
        self.decay_weights = cfg.decay_weights
        self.decay_step = 0  # the first with the decay's weights; 0 for none
        self.go_on_from(Stretch(0, self.weights, [0] * self.sets), 0)

    def follow(self, schedule: Any) -> None:
        """Call this before the first row is taken. The schedule says when the learning rate begins to decay."""
        if not self.decay_weights:
            return
        first_row = schedule.rows(schedule.before_decay()).start
        self.decay_step = first_row // self.batch_rows
        if not self.decay_step:
            raise UserError(
                "--decay-weights needs a learning rate that is constant and then decays, and this run's is never "
                "constant: make the run longer or its decay shorter, or give --data-weights alone"
            )
        self.go_on_from(self.stretches[0], 0)

    def stretch_to_save(self, position: int) -> Stretch:
        """For the checkpoint of a run that has taken the rows before `position`."""
        first_known = self.stretches[0].first_step * self.batch_rows
        last_taken = position - 1
        return self.stretch_at(max(first_known, last_taken))

    def go_on_from(self, saved: Stretch, position: int) -> None:
        """A fork may have other weights than the saved ones. Each set then goes on from where the parent left it."""
        step = position // self.batch_rows
        self.stretches = [saved.with_sets(self.sets)]
        self.dealt: tuple[int, list[tuple[int, int]]] = (-1, [])  # a step, and its rows
        if step < self.decay_step or not self.decay_step:
            self.change_weights(step, self.weights)
        if self.decay_step:
            self.change_weights(max(step, self.decay_step), self.decay_weights)

    def change_weights(self, step: int, weights: list[float]) -> None:
        if shares_of(weights) != shares_of(self.stretches[-1].weights):
            taken = self.taken_before(step * self.batch_rows)
            self.stretches.append(Stretch(step, weights, taken))

    def stretch_at(self, position: int) -> Stretch:
        begun = [each for each in self.stretches if each.first_step * self.batch_rows <= position]
        return begun[-1]

    def taken_before(self, position: int) -> list[int]:
        """The rows that each set has given to the steps before the one with this row."""
        stretch = self.stretch_at(position)
        steps = position // self.batch_rows - stretch.first_step
        counts = divide_rows(steps * self.batch_rows, stretch.weights)
        return [earlier + count for earlier, count in zip(stretch.taken, counts, strict=True)]

    def deal(self, step: int) -> list[tuple[int, int]]:
        """For each of a step's rows: its set, and its position in that set's stream."""
        next_row = self.taken_before(step * self.batch_rows)
        after_step = self.taken_before((step + 1) * self.batch_rows)
        counts = np.subtract(after_step, next_row)  # [sets]
        in_order = np.repeat(np.arange(self.sets), counts)  # [batch_rows], the set of each row
        # In a regular pattern, one rank or one group of a meta-gradient step might get all its rows from one set.
        sets = np.random.RandomState(step).permutation(in_order)
        rows = []
        for index in sets.tolist():
            rows.append((index, next_row[index]))
            next_row[index] += 1
        return rows

    def locate(self, position: int) -> tuple[int, int]:
        """A training row's set, and its position in that set's stream."""
        if self.sets == 1:
            return 0, position
        step, row = divmod(position, self.batch_rows)
        if self.dealt[0] != step:
            self.dealt = (step, self.deal(step))
        return self.dealt[1][row]
