"""Show runs side by side, and write a self-contained HTML page of their curves."""

from __future__ import annotations

import argparse
import csv
import json
import sys
from dataclasses import asdict
from pathlib import Path

from ..analysis import arms, charts, diffs, evaluations, leaderboard, nanochat_track, scores, sweeps
from ..analysis.arms import Result
from ..analysis.costs import gpu_hours, training_flops
from ..analysis.leaderboard import gap
from ..config import sites
from ..environment import programs
from ..files import Json
from ..formatting import duration, shortlist, table
from ..runs import kernels, lineage, lookup
from ..runs.code import provenance, self_checks
from ..runs.history import finite
from ..runs.state import PointState
from .shared import pages
from .shared.pages import DIFF_LINES_ON_THE_PAGE, Evaluations, Rows, mark, score
from .shared.parser import Parser

OUTSIDE_THE_RULES = "* The run is outside its track's rules on hardware or time, so it could not be the record."
OTHER_VALIDATION = "These runs were scored on different validation tokens. Compare only losses with the same."
ESTIMATED = "~ An estimate: by an edited trainer's formula, or 6 x parameters x tokens if the run counted no FLOPs."
MOST_COLUMNS = 8
SIZES = {"parameters": "parameters", "tokens": "tokens", "flops": "FLOPs"}


def varied_keys(configs: list[Json]) -> list[str]:
    values: dict[str, set[str]] = {}
    for config in configs:
        for key, value in config.items():
            values.setdefault(key, set()).add(str(value))
    return [key for key, seen in values.items() if len(seen) > 1]


def columns_for(varied: list[str]) -> list[str]:
    """Runs of different recipes differ in dozens of settings, and a table has room for a few."""
    # The sort is stable, and False comes first, so these four move to the front and the rest keep their order.
    by_importance = sorted(varied, key=lambda key: key not in ("seed", "code", "data", "validation"))
    shown = by_importance[:MOST_COLUMNS]
    return [key for key in varied if key in shown]


def score_cell(metrics: Json) -> str:
    """Empty where the score is the loss of the weights, as it is for most runs."""
    other = scores.other_score(metrics)
    name = scores.source_of_score(metrics)
    if name and other is not None:
        return f"{score(other)} ({name})"
    return score(other)


def side_by_side(results: list[Result], varied: list[str]) -> Rows:
    losses = ["val loss", "bits/byte", "score"]
    rows = [["run", "state", *varied, *losses, "training", "GPU-hours", "from the record", "self-check"]]
    for result in results:
        point = result.point
        metrics = point.metrics
        row = [point.name, arms.standing(point)]
        if result.has_faulty_data:
            row[-1] += ", on faulty data"
        row += [str(result.config.get(key, "")) for key in varied]
        row.append(score(scores.loss_of_weights(metrics)))
        row.append(score(metrics.get("bits_per_byte")))
        row.append(score_cell(metrics))
        row.append(duration(metrics["train_seconds"]) if "train_seconds" in metrics else "")
        row.append(f"{gpu_hours(point):.2f}")
        row.append(gap(point))
        row.append(mark(self_checks.standing(point)))
        rows.append(row)
    return pages.without_empty_columns(rows)


def over_seeds(results: list[Result], varied: list[str]) -> Rows:
    """A row for each arm, the best first, and those that lack a seed last. Empty unless the seed varies."""
    finished = [arm for arm in arms.group(results) if arm.losses]
    lacks_a_seed = any(arm.missing for arm in finished)
    if not finished or ("seed" not in varied and not lacks_a_seed):
        return []
    others = [key for key in varied if key != "seed"]
    mean = "mean score" if any(arm.has_other_scores for arm in finished) else "mean val loss"
    rows = [["arm", *others, "seeds", mean, "standard deviation", "diverged", "self-check"]]
    # Losses on different validation tokens cannot be ranked together, so those are grouped first.
    for arm in sorted(finished, key=lambda arm: (arm.settings["validation"], bool(arm.missing), arm.mean)):
        row = [arm.name]
        row += [str(arm.settings.get(key, "")) for key in others]
        row += [arm.seeds_in_words, score(arm.mean), score(arm.deviation)]
        row.append(str(len(arm.diverged)) if arm.diverged else "")
        row.append(mark(arm.self_check))
        rows.append(row)
    return pages.without_empty_columns(rows)


def time_table(points: list[PointState]) -> Rows:
    """Where a step's time goes, measured over the steps of each run's last start."""
    heading: list[str] = []
    rows = []
    for point in points:
        timed = point.metrics.get("step_time", {})
        parts = timed.get("seconds", {})
        whole = sum(parts.values())
        if not whole:
            continue
        heading = ["timed run", "a step", *parts, "slowest"]
        slowest = timed.get("slowest")
        lagging = ""
        if slowest:
            lagging = f"rank {slowest['rank']} on {slowest['node']}, by {slowest['lag']:.0%}"
        shares = [f"{part / whole:.0%}" for part in parts.values()]
        rows.append([point.name, f"{whole:.3g} s", *shares, lagging])
    if not rows:
        return []
    return pages.without_empty_columns([heading, *rows])


def evaluation_table(found: Evaluations) -> Rows:
    rows = [["run", "measure", "value", "eval job"]]
    for name, its_evaluations in found.items():
        for evaluation in its_evaluations:
            for label, value in evaluation.measures().items():
                rows.append([name, label, score(value), evaluation.run])
    return rows if len(rows) > 1 else []


def nanochat_table(points: list[PointState], found: Evaluations) -> Rows:
    """A row for each run on nanochat's track that has a CORE score."""
    rows = [["run", "CORE", "clock", "from the record", "rules"]]
    for point in points:
        entry = nanochat_track.entry_of(point, found[point.name])
        if entry and entry.core is not None:
            distance = "" if entry.hours_from_record is None else f"{entry.hours_from_record:+.2f} h"
            rules = "; ".join(entry.missed.values()) or "met"
            rows.append([point.name, score(entry.core), f"{entry.hours:.2f} h", distance, rules])
    return rows if len(rows) > 1 else []


def number(value: object) -> float | None:
    """A finite number or None, since JSON has no NaN."""
    return value if finite(value) else None


def figures(result: Result) -> Json:
    """The columns of the CSV file, and the first keys of a run in JSON."""
    point = result.point
    metrics = point.metrics
    flops, is_estimate = training_flops(point)
    return {
        "run": point.name,
        "state": arms.standing(point),
        "seed": result.seed,
        "best_val_loss": number(metrics.get("best_val_loss")),
        "val_loss": number(metrics.get("val_loss")),
        "weights_val_loss": scores.loss_of_weights(metrics),
        "bits_per_byte": number(metrics.get("bits_per_byte")),
        "parameters": number(metrics.get("parameter_count")),
        "tokens": number(metrics.get("tokens_seen")),
        "flops": flops,
        "flops_estimated": is_estimate,
        "train_seconds": number(metrics.get("train_seconds")),
        "gpu_hours": gpu_hours(point),
        "from_record": leaderboard.distance(point),
        "self_check": result.self_check.outcome,
        "faulty_data": None if result.has_unchecked_data else result.has_faulty_data,
    }


def arm_names(results: list[Result]) -> dict[str, str]:
    """The name of each run's arm, by the run's name."""
    names = {}
    for arm in arms.group(results):
        for result in arm.results + arm.strays:
            names[result.name] = arm.name
    return names


def print_json(results: list[Result], found: Evaluations, notes: list[str]) -> None:
    arm_of = arm_names(results)
    runs = []
    for result in results:
        origin = provenance.read(result.point, result.saved)
        run = figures(result) | asdict(origin)
        run["arm"] = arm_of.get(result.name)
        run["paths"] = result.point.metrics.get("paths", [])
        run["forked_from"] = result.point.metrics.get("forked_from", [])
        run["step_time"] = result.point.metrics.get("step_time")
        run["settings"] = result.settings
        run["evaluations"] = [asdict(evaluation) for evaluation in found[result.name]]
        entry = nanochat_track.entry_of(result.point, found[result.name])
        if entry:
            run["nanochat"] = asdict(entry) | {"hours_from_record": entry.hours_from_record}
        runs.append(run)
    summaries = [
        {
            "name": arm.name,
            "seeds": list(arm.losses),
            "missing": [result.name for result in arm.missing],
            "mean": arm.mean,
            "standard_deviation": arm.deviation,
            "self_check": arm.self_check.outcome,
        }
        for arm in arms.group(results)
    ]
    answer = {"schema_version": 1, "runs": runs, "arms": summaries, "notes": notes}
    print(json.dumps(answer, indent=1))


def as_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. An apostrophe before it keeps it text."""
    if not isinstance(value, str):
        return value
    is_like_a_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_like_a_formula else value


def print_csv(results: list[Result], varied: list[str], found: Evaluations) -> None:
    arm_of = arm_names(results)
    rows = []
    for result in results:
        origin = provenance.read(result.point, result.saved)
        row = figures(result)
        row["arm"] = arm_of.get(result.name)
        row["commit"] = origin.commit
        row["hardware"] = origin.hardware
        row["paths"] = kernels.describe(result.point.metrics)
        for key, value in result.settings.items():
            if key in varied:
                column = f"setting {key}" if key in row else key  # a setting may have the name of a figure
                row[column] = value
        rows.append(row | evaluations.latest_measures(found[result.name]))

    columns: list[str] = []
    for row in rows:
        columns += [key for key in row if key not in columns]
    writer = csv.writer(sys.stdout)
    writer.writerow(map(as_cell, columns))
    for row in rows:
        writer.writerow([as_cell(row.get(key)) for key in columns])


def scaling_table(results: list[Result]) -> Rows:
    loss = "score" if any(result.other_score is not None for result in results) else "val loss"
    rows = [["run", *SIZES.values(), loss]]
    for result in results:
        if result.why_left_out:
            continue
        run = figures(result)
        flops = f"{run['flops']:.3e}" if run["flops"] else ""
        if run["flops_estimated"]:
            flops = f"~{flops}"
        counts = [f"{run[key]:,}" if run[key] else "" for key in ("parameters", "tokens")]
        rows.append([run["run"], *counts, flops, score(run["best_val_loss"])])
    return rows


def scaling_charts(results: list[Result]) -> list[tuple[str, str]]:
    """A run that is unfinished has no point, but keeps its colour."""
    runs = [{} if result.why_left_out else figures(result) for result in results]
    drawn = []
    for key, label in SIZES.items():
        points = [(run[key], run["best_val_loss"]) if run.get(key) else None for run in runs]
        if any(points):
            drawn.append((f"Loss against {label}", charts.scaling(points, label)))
    return drawn


def notes_on(results: list[Result], varied: list[str], scaling: bool) -> list[str]:
    every = arms.group(results)
    notes: list[str] = []
    for arm in every:
        notes += arms.caveats(arm)
    notes += diffs.notes(every)
    notes += lineage.notes([result.point for result in results])
    faulty = [result.name for result in results if result.has_faulty_data]
    if faulty:
        notes.append(f"{shortlist(faulty)}: its data is faulty, as `verify` explains. Do not trust its loss.")
    gone = [result.name for result in results if result.has_unchecked_data]
    if gone:
        notes.append(f"{shortlist(gone)}: its data has gone, and was never checked for validation text in training.")
    if len(varied) > MOST_COLUMNS:
        notes.append(f"The runs differ in {len(varied)} settings. --csv, --json and `compare` show them all.")
    if "validation" in varied:
        notes.append(OTHER_VALIDATION)
    if any(leaderboard.is_outside_the_rules(result.point) for result in results):
        notes.append(OUTSIDE_THE_RULES)
    if scaling and any(training_flops(result.point)[1] for result in results):
        notes.append(ESTIMATED)
    return notes


def write_page(
    path: Path, results: list[Result], tables: dict[str, Rows], notes: list[str], args: argparse.Namespace
) -> None:
    histories = [charts.History.of(result.point) for result in results]
    drawn, absent = charts.draw(histories, every_key=bool(args.html))
    if not args.html:
        others = charts.other_keys(histories)
        if others:
            notes = [*notes, f"`report --html FILE` also plots {shortlist(others, 8)}."]
    if args.scaling:
        drawn = scaling_charts(results) + drawn
    if absent:
        notes = [*notes, f"Not recorded for these runs: {', '.join(absent)}."]
    names = {result.point.run.name for result in results}
    title = names.pop() if len(names) == 1 else f"{len(results)} runs"
    listings = diffs.listings(arms.group(results), DIFF_LINES_ON_THE_PAGE)
    pages.write_page(path, title, tables, notes, drawn, listings)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", nargs="*", help="runs or sweep files; the default is the latest run")
    parser.add_argument("--all", action="store_true", help="report every training run")
    parser.add_argument(
        "--html", type=Path, help="plot every logged metric on this page; by default report.html gets the main curves"
    )
    parser.add_argument("--scaling", action="store_true", help="also plot loss against parameters, tokens and FLOPs")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON, and write a page only with --html")
    forms.add_argument(
        "--csv", action="store_true", help="print CSV with a row for each run, and write a page only with --html"
    )
    return parser.parse_intermixed_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    pages.check_page_path(args.html)
    settings, _ = sites.resolve()
    is_for_people = not args.json and not args.csv
    if is_for_people or args.html:
        programs.enter_if_missing("matplotlib", settings)
    chosen: list[lookup.Found]
    if args.all:
        chosen = [(run, None) for run in lookup.every(settings)]
    else:
        chosen = []
        files = sweeps.SweepFiles(settings)
        for word in args.runs or [None]:  # None finds the latest run
            chosen += files.find(word or "") or [lookup.find(settings, word, training=True)]
    points = pages.training_points(chosen)

    results = pages.checked_results(settings, points)
    configs = [result.config for result in results]
    varied = varied_keys(configs)
    found = pages.evaluations_of(settings, points)
    tables = {
        "Runs": side_by_side(results, columns_for(varied)),
        "Over seeds": over_seeds(results, columns_for(varied)),
        "Forks": lineage.table(points),
        "Where a step's time goes": time_table(points),
        "Evaluations": evaluation_table(found),
        "nanochat's leaderboard": nanochat_table(points, found),
        "Scaling": scaling_table(results) if args.scaling else [],
    }
    tables = {title: rows for title, rows in tables.items() if rows}
    notes = notes_on(results, varied, args.scaling)

    if args.json:
        print_json(results, found, notes)
    elif args.csv:
        print_csv(results, varied, found)
    else:
        pages.print_sections([*map(table, tables.values()), "\n".join(notes)])
    if is_for_people or args.html:
        page = args.html or pages.page_folder(settings, points) / "report.html"
        write_page(page, results, tables, notes, args)
        print(f"\ncurves: {page}", file=sys.stdout if is_for_people else sys.stderr)
    return 0
