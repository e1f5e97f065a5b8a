"""Whether a run's code has passed the trainer's self-check, by the verdicts in its self_check.json."""

from __future__ import annotations

from typing import NamedTuple

from ... import older_runs
from ...files import Json, read_json
from .. import state
from ..state import PointState
from . import bundles, sources

FILE = "self_check.json"
FIRST_CHECKED_FORMAT = 3
MARK = "not verified"
PROBLEMS = {
    "failed": "its trainer failed the self-check",
    "skipped": "its trainer is edited, and the self-check was skipped",
    "absent": "its trainer is edited, and nothing shows that it passed the self-check",
    "lost": "it no longer holds the trainer that it ran, and nothing shows that this passed the self-check",
    "inherited": "it starts from the weights of an edited trainer whose self-check was skipped",
}


class Standing(NamedTuple):
    # shipped, passed, or a key of PROBLEMS. None for another program, and for a run from before the self-check.
    outcome: str | None = None
    depends_on_micro_batch: bool = False

    @property
    def problem(self) -> str:
        """Why the run is not verified; empty if this is no reason."""
        return PROBLEMS.get(self.outcome or "", "")


def combined(standings: list[Standing]) -> Standing:
    """The worst of them."""
    outcomes = {standing.outcome for standing in standings}
    worst = next((outcome for outcome in (*PROBLEMS, "passed", "shipped") if outcome in outcomes), None)
    return Standing(worst, any(standing.depends_on_micro_batch for standing in standings))


def verdicts_of(point: PointState) -> dict[str, Json]:
    """By each trainer's SHA-256. One that is damaged counts as absent."""
    trainers = read_json(point.folder / FILE).get("trainers")
    if not isinstance(trainers, dict):
        return {}
    return {sha256: verdict for sha256, verdict in trainers.items() if isinstance(verdict, dict)}


def is_due(point: PointState, saved: Json) -> bool:
    """A self-contained copy still writes its own format, so it also counts how it was started."""
    if saved.get("schema_version", 0) >= FIRST_CHECKED_FORMAT or point.run.record.bundles:
        return True
    trainers = sources.trainers_of(point, saved).values()
    return any(path and bundles.is_bundle(bundles.text_of(path)) for path in trainers)


def standing_of_trainer(point: PointState, sha256: str, verdicts: dict[str, Json]) -> Standing:
    verdict = verdicts.get(sha256, {})
    if verdict.get("outcome") == "passed":
        return Standing("passed", bool(verdict.get("depends_on_micro_batch")))
    if verdict.get("outcome") in ("failed", "skipped"):  # even of the shipped trainer, if another script started it
        return Standing(verdict["outcome"])
    path = sources.find_trainer(point, sha256)
    if sha256 in older_runs.RELEASED_TRAINERS or (path and bundles.is_sealed(path.read_bytes())):
        return Standing("shipped")
    return Standing("absent" if path else "lost")


def standing(point: PointState) -> Standing:
    """Every trainer that took steps must have passed. So must those of an ensemble's chains, and of a source."""
    saved = read_json(point.folder / "config.json")
    if "config" not in saved or not is_due(point, saved):
        return Standing()
    chains = []
    if point.stage.name == "ensemble":
        chains = [other for other in state.points_of(point.run) if other.stage.name == "chains"]
    # Its own verdict comes last, and so counts. It may have skipped the check that its chains passed with that file.
    verdicts = {sha256: verdict for each in (*chains, point) for sha256, verdict in verdicts_of(each).items()}
    found = [standing_of_trainer(point, sha256, verdicts) for sha256 in sources.trainers_of(point, saved)]
    found = found or [Standing("lost")]
    if any(source.get("self_check") == "skipped" for source in point.metrics.get("lineage", [])):
        found.append(Standing("inherited"))
    return combined(found + [standing(chain) for chain in chains])
