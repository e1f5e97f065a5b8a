"""Skip the points of a sweep file that have been submitted before. A point is known by what it computes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from ...errors import AlreadySubmitted, NothingToDo
from ...formatting import plural, shortlist
from ...paths import COMMAND
from ...record import SweptPoint
from ..draft import Draft, EarlierPoint

BY_CONTENT = ("--recipe", "--input-bin", "--input-val-bin")  # what they name is compared, wherever it lies


def plain(text: str) -> str:
    """So that 1 is 1.0, and 1e-3 is 0.001."""
    with contextlib.suppress(ValueError, OverflowError):
        return json.dumps(json.loads(text, parse_int=float))
    return text


def final_values(flags: list[str]) -> dict[str, list[str]]:
    """Whatever the flags' order and spelling. Words before the first flag stand under the empty name."""
    values: dict[str, list[str]] = {"": []}
    name = ""
    for word in flags:
        if word.startswith("--"):
            name, _, value = word.partition("=")
            name = name.replace("_", "-")
            values[name] = [plain(value)] if "=" in word else []
        else:
            values[name].append(plain(word))
    return {name: words for name, words in values.items() if name not in BY_CONTENT}


def identified(
    draft: Draft,
    point: SweptPoint,
    programs: list[Any],
    data_places: list[str],
    fingerprint: str = "",
) -> SweptPoint:
    """A program is all that decides the result beside flags, variables and data: code, recipe and first weights.

    The first of `programs` is as this release spells it, and the others as older ones may have.
    """
    values = final_values(draft.flags + point.flags)
    texts = [json.dumps([program, values, draft.trainer_variables], sort_keys=True) for program in programs]
    identity, *older = (hashlib.sha256(text.encode()).hexdigest() for text in texts)
    draft.identities |= dict.fromkeys(older, identity)
    return replace(
        point,
        identity=identity,
        data_places=data_places,
        data_sha256=hashlib.sha256(fingerprint.encode()).hexdigest() if fingerprint else "",
    )


def has_same_data(one: SweptPoint, other: SweptPoint) -> bool:
    """Data that could not be read at submission, as while it is being prepared, is known only by its place."""
    if one.data_sha256 and other.data_sha256:
        return one.data_sha256 == other.data_sha256
    return one.data_places == other.data_places


def advice_on(skipped: list[EarlierPoint]) -> list[str]:
    """What the user must do for those points to complete."""
    stalled: dict[str, list[str]] = {}
    for earlier in skipped:
        if earlier.state not in ("completed", "pending", "running"):
            stalled.setdefault(earlier.run, []).append(f"{earlier.point.folder} ({earlier.state})")
    return [
        f"{run} has not finished {shortlist(names)}: continue it with `{COMMAND} resume {run}`"
        for run, names in stalled.items()
    ]


def say_what_is_overridden(draft: Draft, points: list[SweptPoint]) -> None:
    typed = final_values(draft.flags)
    names = [name for point in points for name in final_values(point.flags) if name and name in typed]
    typed_names = {re.sub(r"=.*", "", word).replace("_", "-") for word in draft.flags}
    if any(point.recipe for point in points) and (draft.settings["RECIPE"] or "--recipe" in typed_names):
        names.append("the recipe")
    if names:
        draft.say(
            "note", f"where the sweep file sets {shortlist(list(dict.fromkeys(names)))}, that overrides what you gave"
        )


def new_points(draft: Draft, points: list[SweptPoint]) -> list[SweptPoint]:
    """Those that neither an earlier run of the file has, nor an earlier place in it. They are `identified`."""
    file = draft.settings["SWEEP"]
    before: dict[str, list[EarlierPoint]] = {}
    for earlier in draft.surroundings.earlier_points(file):
        # An older release computed another digest for the same point.
        identity = draft.identities.get(earlier.point.identity, earlier.point.identity)
        before.setdefault(identity, []).append(earlier)

    seen: dict[str, list[SweptPoint]] = {}
    new = []
    skipped = []
    twins = []
    for point in points:
        alike = seen.setdefault(point.identity, [])
        if twin := next((other for other in alike if has_same_data(point, other)), None):
            twins.append(f"{point.folder} is {twin.folder}")
            continue
        alike.append(point)
        found = [earlier for earlier in before.get(point.identity, []) if has_same_data(point, earlier.point)]
        if found:
            completed = [earlier for earlier in found if earlier.state == "completed"]
            earlier = completed[0] if completed else found[-1]
            skipped.append(earlier)
            if earlier.point.arm != point.arm:
                draft.borrowed.setdefault(point.arm, []).append(earlier.point.key)
        else:
            new.append(point)

    runs = shortlist(list(dict.fromkeys(earlier.run for earlier in skipped)))
    if not new:
        nothing_new = f"{file} has nothing new: its {plural(len(skipped), 'point')} can be found in {runs}"
        kind = NothingToDo if all(earlier.state == "completed" for earlier in skipped) else AlreadySubmitted
        raise kind("\n".join([nothing_new, *advice_on(skipped)]))
    line = f"{file}: {plural(len(new), 'new point')}"
    if skipped:
        line += f"; {len(skipped):,} skipped, as already submitted in {runs}"
    draft.say("sweep", line)
    if twins:
        draft.say("note", f"these points are the same, and run only once: {shortlist(twins)}")
    for advice in advice_on(skipped):
        draft.say("warning", advice)
    return new
