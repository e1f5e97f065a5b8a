"""Check that a run finished, its loss fell, its files agree, its weights load and any edit passed the self-check.

It exits non-zero if any check fails.
"""

from __future__ import annotations

import argparse
import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from ..analysis import leaderboard, nanochat_track
from ..backends import backend
from ..config import consent, sites
from ..config.settings import Settings
from ..environment import programs
from ..errors import UserError
from ..files import Json, read_json
from ..formatting import shortlist
from ..older_runs import DataFaults
from ..paths import ROOT
from ..runs import diagnose, integrity, kernels, lookup, state
from ..runs.code import self_checks
from ..runs.history import finite, history_of
from ..runs.state import PointState
from .shared import pages
from .shared.parser import RUN_HELP, Parser

FINEWEB = ("HuggingFaceFW/fineweb", "HuggingFaceFW/fineweb-edu")
TRACKS = ("tiny", "slow", "two_hour", "unlimited", nanochat_track.NAME)


class Check(NamedTuple):
    name: str
    ok: bool
    found: str


def fault_in_steps(metrics: Json, rows: list[Json]) -> str:
    steps = [row["_step"] for row in rows]
    done = metrics.get("steps_completed")
    logs_every_step = "steps_planned" in metrics  # as our own trainer does
    if logs_every_step:
        expected = list(range(1, len(steps) + 1))
    else:  # another trainer may skip steps, but never repeats one or goes back
        expected = sorted(set(steps))
    if steps != expected or steps[-1:] != [done]:
        return f"history has {len(steps)} rows up to step {max(steps, default=0)}, and metrics say {done} steps"
    if metrics.get("finished_by") == "steps" and done != metrics.get("steps_planned"):
        return f"only {done} of {metrics.get('steps_planned')} steps were run"
    return ""


def validations_agree(metrics: Json, rows: list[Json]) -> bool:
    logged = [row["val/loss"] for row in rows if "val/loss" in row]
    claimed = [loss for _, loss in metrics.get("validations", [])] or logged
    if not logged or claimed != logged:
        return False
    scores = list(metrics.get("scores", {}).values()) or logged  # of the last weights, and of their averages
    return all(loss in scores for loss in (logged[-1], metrics.get("val_loss"), metrics.get("best_val_loss")))


def check_history(metrics: Json, rows: list[Json], damage: str) -> Check:
    fault = damage or fault_in_steps(metrics, rows)
    if fault:
        return Check("history", False, fault)
    if not validations_agree(metrics, rows):
        return Check("history", False, "the validation losses in history and metrics differ")
    return Check("history", True, f"history and metrics agree on {metrics['steps_completed']} steps")


def check_finite(metrics: Json, rows: list[Json]) -> Check:
    fault = "a loss is missing or not finite"
    for row in rows:
        losses = [row[key] for key in ("train/loss", "val/loss") if key in row]
        if not all(finite(loss) for loss in losses):
            return Check("finite", False, f"{fault} at step {row['_step']}")
    if not all(finite(metrics.get(key)) for key in ("initial_val_loss", "val_loss", "best_val_loss")):
        return Check("finite", False, fault)
    return Check("finite", True, "all losses are finite")


def check_losses(metrics: Json, rows: list[Json]) -> Iterator[Check]:
    yield check_finite(metrics, rows)
    first = metrics.get("initial_val_loss")
    last = metrics.get("val_loss")
    if finite(first) and finite(last):
        yield Check("loss_fell", last < first, f"the validation loss went from {first:.4f} to {last:.4f}")


def ran_a_copy(point: PointState) -> bool:
    """Whether an unchecked program was a copy of a trainer, as under CHECK_TRAINER=0 or in a run of format 1."""
    saved = read_json(point.folder / "config.json")
    return all(key in saved for key in ("schema_version", "config", "data"))


def check_weights(point: PointState, settings: Settings) -> Check:
    path = point.folder / "model.safetensors"
    if not path.exists():
        return failed_with_advice("weights", "there are no weights", point)
    fault = integrity.fault_of_weights(point.folder, point.metrics, read_all=True)
    if fault:
        return Check("weights", False, f"{fault}. Next: {integrity.remedy(point)}")
    # An older code snapshot has a sampler of its own. In format 1, that knows only the shipped model.
    has_own_sampler = (point.run.code / "train/sample.py").exists() and not point.stage.foreign
    if has_own_sampler:
        code = point.run.code
        sampler = ["train/sample.py"]
    else:
        code = ROOT
        sampler = ["train", "sample"]
    try:
        count = programs.ask(settings, [*sampler, str(path), "--check"], code=code)
    except UserError as error:
        return Check("weights", False, str(error))
    if isinstance(count, dict):  # in place of the number of parameters, why the weights do not load
        if point.stage.foreign and count["cause"] == "missing_package":  # only its job had that package
            return Check("weights", True, "the weights' file is whole; its trainer cannot be imported here to load it")
        return Check("weights", False, count["message"])
    as_reported = count == point.metrics.get("parameter_count")
    return Check("weights", as_reported, f"the weights load, with {count:,} parameters")


def check_snapshots(point: PointState) -> Iterator[Check]:
    """Check the saved weights that are members of the run's mixture or ensemble. `clean` may have removed them."""
    damaged = integrity.damaged_snapshots(point)
    if damaged:
        names = shortlist([f"snapshots/{path.name}" for path in damaged])
        yield Check("snapshots", False, f"damaged: {names}. Next: restore that, as no checkpoint can rebuild it")


def check_data(point: PointState, older: DataFaults) -> Iterator[Check]:
    """Check the data that the run trained on. A trainer of format 1 does not refuse replaced data by itself."""
    submitted = point.run.record.data_sha256.get(point.leaf)
    data = read_json(point.folder / "config.json").get("data", {})
    surveys = data.get("surveys")
    trained_on = hashlib.sha256(json.dumps(surveys).encode()).hexdigest()
    if submitted and surveys and submitted != trained_on:
        yield Check("data", False, "it trained on other data than it was submitted with")
    found_now = older.get(point.folder, [])
    if found_now is None:
        yield Check("data", True, "its data has gone; its release did not check that for validation text in training")
    if "assumed_unseen" in data:
        sources = shortlist(data["assumed_unseen"])
        yield Check("data", True, f"by --assume-unseen, its validation text was not checked against that of {sources}")
    if "sampled_sources" in data:
        sources = shortlist(data["sampled_sources"])
        yield Check("data", True, f"the training text of {sources} was only sampled, which can miss scattered copies")
    for fault in found_now or data.get("warnings", []):
        yield Check("data", False, fault)


def check_code(point: PointState) -> Iterator[Check]:
    """The shipped trainer needs no self-check, and the runs of older releases had none."""
    standing = self_checks.standing(point)
    if standing.problem:
        advice = "train it again without SELF_CHECK=0, --no-self-check or CHECK_TRAINER=0"
        if standing.outcome == "lost":
            advice = f"put that back as {point.folder / 'trainer.py'}"
        if standing.outcome == "inherited":
            advice = "train its source again without SELF_CHECK=0, and fine-tune that"
        yield Check("self_check", False, f"{standing.problem}. Next: {advice}")
    elif standing.outcome == "passed":
        yield Check("self_check", True, "its edited trainer passed the self-check")


def check_cuda(metrics: Json) -> Check:
    was_ever_on_cpu = any(name == "cpu" for name, _ in metrics.get("hardware", []))
    device = "cpu" if was_ever_on_cpu else metrics.get("device")
    return Check("cuda", device == "cuda", f"it trained on {device}")


def check_fineweb(point: PointState) -> Check:
    """By what the trainer found in the data's manifest, or by the files' published checksums; never by a name."""
    data = read_json(point.folder / "config.json").get("data", {})
    files_agree = data == point.metrics.get("data")
    extra = data.get("extra")
    if extra:
        names = [each["name"] for each in extra]
        return Check("fineweb", False, f"the data is mixed with {shortlist(names)}")
    if data.get("official"):
        return Check("fineweb", files_agree, "the data is from Slowrun's published files")
    manifest = data.get("manifest") or {}
    source = manifest.get("source", {})
    is_fineweb = source.get("kind") == "hub" and source.get("name") in FINEWEB
    origin = source.get("name", "files without a manifest")
    return Check("fineweb", is_fineweb and files_agree, f"the data is from {origin}")


def check_nanochat_track(entry: nanochat_track.Entry, wanted: str) -> Check:
    found = f"it ran for the nanochat track, in {entry.hours:.2f} hours on its clock"
    if entry.missed:
        found += f", and missed its rules: {'; '.join(entry.missed.values())}"
    else:
        found += f", and has a CORE score of {entry.core:.4f}; the record is {nanochat_track.RECORD_HOURS} hours"
    return Check("track", not entry.missed and wanted in ("", nanochat_track.NAME), found)


def check_track(point: PointState, wanted: str, evaluations: pages.Evaluations) -> Check:
    entry = nanochat_track.entry_of(point, evaluations[point.name])
    if entry:
        return check_nanochat_track(entry, wanted)
    track = point.metrics.get("track")
    if not track:
        return Check("track", False, "it ran for no track")
    found = f"it ran for the {track['name']} track"
    missed = [rule.replace("_", " ") for rule, met in track["rules"].items() if not met]
    if missed:
        found += f", and missed its rules on {', '.join(missed)}"
    is_met = track["met"]
    if leaderboard.is_scored_unlike_the_records(point):
        is_met = False
        found += (
            f"; its loss is not like the records', which have --eval-tokens {leaderboard.VALIDATION_TOKENS}, "
            f"a --row-multiple of at most {leaderboard.ROW_MULTIPLE} and a --seq-len of at most {leaderboard.CONTEXT}"
        )
    return Check("track", is_met and wanted in ("", track["name"]), found)


def check_demands(point: PointState, args: argparse.Namespace, evaluations: pages.Evaluations) -> Iterator[Check]:
    """The checks that the command's options ask for."""
    metrics = point.metrics
    if args.require_cuda:
        yield check_cuda(metrics)
    if args.require_fineweb:
        yield check_fineweb(point)
    if args.min_parameters is not None:
        count = metrics.get("parameter_count") or 0
        found = f"it has {count:,} parameters; at least {args.min_parameters:,.0f} are required"
        yield Check("parameters", count >= args.min_parameters, found)
    if point.stage.name == "chains":  # a chain's score is that of its ensemble
        return
    if args.max_val_loss is not None:
        loss = metrics.get("best_val_loss")
        found = f"its best loss is {loss}; at most {args.max_val_loss} is allowed"
        yield Check("val_loss", finite(loss) and loss <= args.max_val_loss, found)
    if args.track is not None:
        yield check_track(point, args.track, evaluations)


def failed_with_advice(name: str, found: str, point: PointState) -> Check:
    why, step = diagnose.explain(point)
    if why and why not in found:
        found += f": {why}"
    if step:
        found += f". Next: {step}"
    return Check(name, False, found)


def checks(
    point: PointState, args: argparse.Namespace, settings: Settings, older: DataFaults, evaluations: pages.Evaluations
) -> Iterator[Check]:
    metrics = point.metrics
    standing = point.state
    if standing == "completed":  # the job has ended well, but the trainer may have stopped before the end
        standing = metrics.get("status", "completed")
    if standing != "completed":  # it has no final losses or weights yet, and their lack is no further fault
        yield failed_with_advice("finished", f"it is {standing}", point)
        return
    yield Check("finished", True, "it is completed")
    if point.stage.trains and not metrics:
        yield failed_with_advice("metrics", "there is no readable metrics.json", point)
    elif point.stage.trains:
        rows, damage = history_of(point.folder)
        yield from check_losses(metrics, rows)
        yield check_history(metrics, rows, damage)
        yield from check_data(point, older)
        yield from check_code(point)
        if not point.stage.foreign or ran_a_copy(point):  # another trainer's weights are its own affair
            yield check_weights(point, settings)
            yield from check_snapshots(point)
    yield from check_demands(point, args, evaluations)


def data_warnings(points: list[PointState]) -> list[str]:
    """The faults that the trainer found in the data. Each also fails the check `data`."""
    warnings = []
    for point in points:
        data = read_json(point.folder / "config.json").get("data", {})
        warnings += data.get("warnings", [])
    return list(dict.fromkeys(warnings))  # the points of a sweep often share their data


def print_outcomes(points: list[PointState], outcomes: list[tuple[PointState, Check]]) -> None:
    def whose(point: PointState) -> str:
        return f"{point.name}: " if len(points) > 1 else ""

    for point, check in outcomes:
        verdict = "ok" if check.ok else "FAIL"
        print(f"{verdict:<6}{whose(point)}{check.found}")
    for point in points:
        used = kernels.describe(point.metrics)
        if used:
            print(f"kernels: {whose(point)}{used}")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("verify", __doc__)
    parser.add_argument("run", nargs="?", help=RUN_HELP)
    parser.add_argument("--require-cuda", action="store_true", help="fail unless it trained only on GPUs")
    parser.add_argument(
        "--require-fineweb",
        action="store_true",
        help="fail unless it trained on FineWeb, by the data's manifest",
    )
    parser.add_argument("--min-parameters", type=float, metavar="N", help="fail if the model has fewer parameters")
    parser.add_argument("--max-val-loss", type=float, metavar="LOSS", help="fail if its best validation loss is higher")
    parser.add_argument(
        "--track",
        nargs="?",
        const="",
        choices=("", *TRACKS),
        help="fail unless it met the rules of this track; the default is its own",
    )
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    settings, _ = sites.resolve()
    run, leaf = lookup.find(settings, args.run, training=True)
    consent.require(run.folder)
    backend(run.backend).fetch(run, weights=True)
    points = state.chosen_points(run, leaf)
    points = [point for point in points if point.stage.trains] or points
    asks_for_a_score = args.max_val_loss is not None or args.track is not None
    if asks_for_a_score and all(point.stage.name == "chains" for point in points):
        raise UserError(f"--max-val-loss and --track judge the ensemble, not a chain: give them with {run.name}")
    warnings = data_warnings(points)
    older = pages.older_data_faults(settings, points)
    evaluations = pages.evaluations_of(settings, points) if args.track is not None else {}  # it reads every run
    outcomes = []
    for point in points:
        for check in checks(point, args, settings, older, evaluations):
            outcomes.append((point, check))
    passed = all(check.ok for _, check in outcomes)
    name = points[0].name if leaf else run.name  # one point says nothing of the rest of its sweep
    if args.json:
        listed = [
            {"run": point.name, "check": check.name, "ok": bool(check.ok), "found": check.found}
            for point, check in outcomes
        ]
        answer = {"schema_version": 1, "run": name, "ok": passed, "checks": listed, "warnings": warnings}
        answer["paths"] = {point.name: point.metrics.get("paths", []) for point in points}
        print(json.dumps(answer, indent=1))
    else:
        print_outcomes(points, outcomes)
        print(f"{name} is {'verified' if passed else 'NOT verified'}")
    return 0 if passed else 1
