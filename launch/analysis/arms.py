"""An arm is the runs that share code, data and every setting that affects the result, whatever their names."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..files import Json, read_json
from ..formatting import plural, shortlist
from ..runs import lineage
from ..runs.code import self_checks, sources
from ..runs.history import finite
from ..runs.state import PointState, states_of
from . import scores
from .configs import config_of, scored_tokens
from .submissions import earlier_point, given_to, point_in, submitted_as, without_seed

Seed = int | str | None  # None: another program's, which was given no --seed
LEAST_GAP = 0.01  # of a loss from its seed's mean; other hardware or kernels make less


def arm_name(point: PointState) -> str:
    return f"{point.run.name}/{without_seed(point.leaf)}".rstrip("/")


def standing(point: PointState) -> str:
    """The point's state, or `diverged`."""
    metrics = point.metrics
    if point.cause == "not_finite" and not point.active:
        return "diverged"
    if point.state != "completed":
        return point.state
    losses = [metrics[key] for key in ("val_loss", "best_val_loss") if metrics.get(key) is not None]
    if not all(map(finite, losses)):
        return "diverged"
    return metrics.get("status", "completed")


@dataclass(eq=False)
class Result:
    """One run, or one point of a sweep."""

    point: PointState
    config: Json
    has_older_faults: bool = False  # in its data, which its release did not check
    has_unchecked_data: bool = False  # and that has gone since

    @property
    def name(self) -> str:
        return self.point.name

    @property
    def seed(self) -> Seed:
        return self.config.get("seed")

    @property
    def settings(self) -> Json:
        return {key: value for key, value in self.config.items() if key != "seed"}

    @property
    def loss(self) -> float:
        return self.point.metrics["best_val_loss"]

    @property
    def other_score(self) -> float | None:
        """Its loss, if that is not the loss of the weights that it ends with."""
        return scores.other_score(self.point.metrics)

    @property
    def source_of_score(self) -> str:
        return scores.source_of_score(self.point.metrics) or "its best validation"

    @property
    def has_faulty_data(self) -> bool:
        return self.has_older_faults or bool(self.saved.get("data", {}).get("warnings"))

    @property
    def why_left_out(self) -> str:
        """Empty if its loss counts."""
        state = standing(self.point)
        if state == "diverged":
            return "diverged"
        if state != "completed":
            return f"unfinished ({state})"
        if not self.config or not finite(self.point.metrics.get("best_val_loss")):
            return "its metrics.json or config.json is missing or damaged"
        if self.has_faulty_data:
            return "its data is faulty, as `verify` explains"
        return ""

    @property
    def why_missing(self) -> str:
        """From the arm that it was submitted for."""
        return self.why_left_out or "failed, and was resumed with other settings"

    @property
    def has_ever_failed(self) -> bool:
        return any(event.get("outcome") == "failed" for event in self.point.all_events)

    @functools.cached_property
    def submitted_as(self) -> tuple[object, ...]:
        return submitted_as(self.point)

    def was_submitted_like(self, other: Result) -> bool:
        """A fork that waits for its parent may not know its step yet."""
        if "source's arm" in self.config:
            return submitted_as(self.point, by_source_arm=True) == submitted_as(other.point, by_source_arm=True)
        steps = {result.point.run.record.settings.get("FORK_STEP") for result in (self, other)}
        return self.submitted_as == other.submitted_as and (len(steps) == 1 or not all(steps))

    @functools.cached_property
    def saved(self) -> Json:
        return read_json(self.point.folder / "config.json")

    @functools.cached_property
    def code(self) -> sources.Code:
        return sources.code_of(self.point, self.saved)

    @functools.cached_property
    def self_check(self) -> self_checks.Standing:
        return self_checks.standing(self.point)


def extra_set_losses(result: Result) -> dict[str, float]:
    """A mixture's last validation on each set beside the first, under labels that say which tokens were scored."""
    losses = result.point.metrics.get("extra_val_losses")
    if not losses:
        return {}
    data = result.saved["data"]
    return {
        f"last val_loss on {about['name']} ({scored_tokens(surveys, about, result.saved)})": losses[about["name"]]
        for about, surveys in zip(data["extra"], data["surveys"]["extra"], strict=True)
        if about["name"] in losses
    }


def results_of(points: Iterable[PointState]) -> list[Result]:
    results = [Result(point, config_of(point)) for point in points]
    if results:
        pool_sources(results)
    return results


def source_of(result: Result) -> PointState | None:
    """The run whose final weights a fine-tuning has started from, if its folder still holds those."""
    origin = result.point.metrics.get("init_from") or {}
    source = point_in(Path(origin["folder"])) if origin.get("checksum") else None
    return source if source and source.metrics.get("weights_checksum") == origin["checksum"] else None


def pool_sources(results: list[Result]) -> None:
    """Fine-tunings that each have a source of their own seed are seeds of one arm, if their sources are."""
    by_weights: dict[str, list[Result]] = {}
    for result in results:
        if result.config.get("init_sha256"):
            by_weights.setdefault(result.config["init_sha256"], []).append(result)
    found = {weights: source for weights, tuned in by_weights.items() if (source := source_of(tuned[0]))}
    # The sources may be fine-tunings too. They are pooled together, as only that shows which share one in their turn.
    for weights, theirs in zip(found, results_of(found.values()), strict=True):
        tuned = by_weights[weights]
        if any(result.seed != theirs.seed for result in tuned):
            continue
        digest = hashlib.sha256(json.dumps(theirs.settings, sort_keys=True).encode()).hexdigest()[:8]
        for result in tuned:
            del result.config["init_sha256"]
            result.config["source's arm"] = digest
            if earlier := shared_source(theirs.settings):
                result.config["earlier source"] = earlier


def shared_source(settings: Json) -> str:
    """The latest weights that all the seeds of an arm descend from; empty if there are none."""
    return settings.get("init_sha256") or settings.get("earlier source", "")


def mean_by_seed(values: Iterable[tuple[Seed, float]]) -> dict[Seed, float]:
    """A repeated seed counts once, with the mean of its runs."""
    by_seed: dict[Seed, list[float]] = {}
    for seed, value in values:
        by_seed.setdefault(seed, []).append(value)
    return {seed: statistics.fmean(repeats) for seed, repeats in by_seed.items()}


@dataclass
class Arm:
    name: str
    settings: Json
    results: list[Result] = field(default_factory=list)
    # Runs that were submitted as seeds of this arm, and died before they recorded its settings, or went on with others.
    strays: list[Result] = field(default_factory=list)
    # Seeds that died at an earlier stage, and so were never fine-tuned or forked as their siblings were.
    lost_earlier: list[Result] = field(default_factory=list)

    @property
    def counted(self) -> list[Result]:
        return [result for result in self.results if not result.why_left_out]

    @property
    def diverged(self) -> list[Result]:
        return [result for result in self.missing if result.why_left_out == "diverged"]

    @functools.cached_property
    def missing(self) -> list[Result]:
        """The runs that its figures leave out. A second run of the seed makes up for one, unless that diverged."""
        given = {given_to(result.point).seed for result in self.counted}
        missing = []
        for result in self.results + self.strays:
            if result.config:
                is_made_up_for = result.seed in self.losses
            else:  # it never started, so only the seed that it was submitted with is known
                is_made_up_for = given_to(result.point).seed in given
            if result.why_left_out == "diverged" or (result not in self.counted and not is_made_up_for):
                missing.append(result)
        return missing + self.lost_earlier

    @property
    def seeds_in_words(self) -> str:
        counted = len(self.losses)
        return f"{counted} of {counted + len(self.missing)}" if self.missing else str(counted)

    @property
    def missing_in_words(self) -> str:
        total = plural(len(self.counted) + len(self.missing), "run")
        reasons = dict.fromkeys(result.why_missing for result in self.missing)
        return f"no result from {len(self.missing)} of {total}: {', '.join(reasons)}"

    @property
    def has_other_scores(self) -> bool:
        return any(result.other_score is not None for result in self.counted)

    @property
    def self_check(self) -> self_checks.Standing:
        """The worst of the runs that its figures rest on."""
        return self_checks.combined([result.self_check for result in self.counted or self.results])

    @functools.cached_property
    def losses(self) -> dict[Seed, float]:
        return mean_by_seed((result.seed, result.loss) for result in self.counted)

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.losses.values()) if self.losses else None

    @property
    def has_unequal_repeats(self) -> bool:
        """Runs of one seed lie far further apart than the seeds do. Something that no run records must differ."""
        gaps = [abs(result.loss - self.losses[result.seed]) for result in self.counted]
        return self.deviation is not None and max(gaps) > max(LEAST_GAP, 5 * self.deviation)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.losses.values()) if len(self.losses) > 1 else None


def by_settings(results: list[Result]) -> list[Arm]:
    """In the order of their first runs, whose names they take."""
    arms: dict[str, Arm] = {}
    names = set()
    for result in results:
        if not result.config:
            continue
        key = json.dumps(result.settings, sort_keys=True)
        if key not in arms:
            name = arm_name(result.point)
            if name in names:
                name = result.name
            names.add(name)
            arms[key] = Arm(name, result.settings)
        arms[key].results.append(result)
    return list(arms.values())


def arms_meant_for(stray: Result, arms: list[Arm]) -> list[Arm]:
    """Those with a finished run that was submitted as it was: in its own sweep, or else elsewhere, if only one is."""
    in_its_sweep = {}  # by name, as is the next
    anywhere = {}
    for arm in arms:
        for other in arm.counted:
            if not other.was_submitted_like(stray):
                continue
            anywhere[arm.name] = arm
            if other.point.run.folder == stray.point.run.folder:
                in_its_sweep[arm.name] = arm
    if in_its_sweep:
        return list(in_its_sweep.values())
    if len(anywhere) == 1 and not stray.config:
        return list(anywhere.values())
    return []


def predecessor_of(result: Result) -> PointState | None:
    """The run that it is a fork of, or else the source of its own seed that it is a fine-tuning of."""
    if branches := lineage.branches(result.point.metrics):
        return earlier_point(branches[0].folder, result.point)
    return source_of(result) if "source's arm" in result.config else None


def seeds_lost_earlier(arm: Arm, arms_of_run: dict[Path, list[Arm]]) -> list[Result]:
    """Those that died in a sweep from whose other seeds the arm descends. `arms_of_run` is filled in as needed."""
    seeds = {result.seed for result in arm.results}
    lost = []
    stage = arm.counted
    while len(earlier := {point.folder: point for point in map(predecessor_of, stage) if point}) > 1:
        for folder, run in {point.run.folder: point.run for point in earlier.values()}.items():
            if folder not in arms_of_run:
                arms_of_run[folder] = group_by_submission(results_of(states_of(run)))
            for theirs in arms_of_run[folder]:
                if any(result.point.folder in earlier for result in theirs.results):
                    lost += theirs.missing
        stage = results_of(earlier.values())
    return [result for result in lost if result.config.get("seed", given_to(result.point).seed) not in seeds]


def group_by_submission(results: list[Result]) -> list[Arm]:
    """A seed that died early, or has not started, joins the arm of its siblings, where its absence counts.

    So does one that failed and was saved by other settings, such as fp32, though it has an arm of its own too.
    """
    arms = by_settings(results)
    finished = [arm for arm in arms if arm.counted]
    home = {result: arm for arm in finished for result in arm.results}
    placed = set()
    for result in results:
        if result in home and not result.has_ever_failed:
            continue
        for arm in arms_meant_for(result, finished):
            if arm is not home.get(result):
                arm.strays.append(result)
                placed.add(result)
    # An arm without a result is dropped if all its runs have found their place in others.
    return [arm for arm in arms if arm.counted or not placed.issuperset(arm.results)]


def group(results: list[Result]) -> list[Arm]:
    """Going on with only the seeds that have survived a stage flatters an arm, unless all the others do so too."""
    arms = group_by_submission(results)
    arms_of_run: dict[Path, list[Arm]] = {}
    lost = [seeds_lost_earlier(arm, arms_of_run) for arm in arms]
    for arm, its_own in zip(arms, lost, strict=True):
        arm.lost_earlier = [seed for seed in its_own if len(arms) == 1 or not all(seed in each for each in lost)]
    return arms


def share_chains(ensembles: Arm) -> bool:
    """A chain's seed is the run's plus its own number."""
    if "ensemble_members" not in ensembles.settings:
        return False
    chains = len(ensembles.results[0].point.run.record.stages[0].points)
    seeds = sorted(int(seed or 0) for seed in ensembles.losses)
    return any(later - earlier < chains for earlier, later in itertools.pairwise(seeds))


def caveats(arm: Arm) -> list[str]:
    """What a reader of the arm's mean should know."""
    notes = []
    for problem in self_checks.PROBLEMS.values():
        if names := [result.name for result in arm.results if result.self_check.problem == problem]:
            notes.append(f"{shortlist(names)}: {self_checks.MARK}, as {problem}. Do not trust its loss.")
    if arm.self_check.depends_on_micro_batch:
        notes.append(
            f"The self-check found that the gradient of {arm.name} depends on the micro-batch, "
            "so its runs are one arm only if they have the same micro-batch size and number of ranks."
        )
    for seed in arm.losses:
        repeats = [result.name for result in arm.counted if result.seed == seed]
        if len(repeats) > 1:
            which = "have no known seed" if seed is None else f"repeat seed {seed}"
            notes.append(f"{shortlist(repeats)} {which}, so their mean counts once.")
    if arm.settings["code"] == sources.UNKNOWN and len(arm.losses) > 1:
        notes.append(f"The runs of {arm.name} did not save their code. It is assumed to be the same.")
    if share_chains(arm):
        notes.append(f"The ensembles of {arm.name} share chains, so their spread is too small: space their seeds out.")
    if others := [result for result in arm.counted if result.other_score is not None]:
        notes.append(
            f"{shortlist([result.name for result in others])}: the score is that of "
            f"{others[0].source_of_score}, and not of the weights that were kept. "
            "Their own loss is the run's val loss in `report`."
        )
    for result in arm.counted:
        if result.code.was_changed:
            notes.append(f"{result.name} was resumed with an edited trainer.")
        first = result.point.metrics.get("initial_val_loss")
        if finite(first) and result.loss > first:
            notes.append(f"{result.name} ended above its initial loss. It is counted.")
    return notes
