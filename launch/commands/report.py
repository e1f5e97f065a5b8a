"""Print runs side by side, and write one self-contained page of their curves."""

from __future__ import annotations

import statistics
from pathlib import Path

from ..backends import backend
from ..config import sites
from ..environment import programs
from ..errors import UserError
from ..files import Json, read_json, write_text
from ..formatting import duration, table
from ..render import render
from ..runs import charts, lookup, state
from ..runs.accounting import gpu_hours
from ..runs.history import finite, history_of
from ..runs.state import PointState
from .parser import Parser

RECORDS = {"tiny": 3.307, "slow": 3.195, "two_hour": 3.139, "unlimited": 2.987}  # Slowrun's, as of 2026-07-03
NOT_COMPARED = ("run_dir", "mirror", "peak_tflops", "wandb_project", "chain", "input_bin", "input_val_bin")
OUTSIDE_THE_RULES = (
    "* The run is outside its track's rules (official data, hardware, time), so its loss is not comparable."
)

Rows = list[list[str]]  # the first is the heading


def config_of(point: PointState) -> Json:
    """What may set a run apart from others: its config, and a digest of its data."""
    saved = read_json(point.folder / "config.json")
    config = {key: value for key, value in saved.get("config", {}).items() if key not in NOT_COMPARED}
    if config:
        survey = saved.get("data", {}).get("surveys", {}).get("train", {})
        digest = survey.get("sha256") or survey.get("sample_sha256", "")
        config["data"] = digest[:8]
    return config


def varied_keys(configs: list[Json]) -> list[str]:
    values: dict[str, set[str]] = {}
    for config in configs:
        for key, value in config.items():
            values.setdefault(key, set()).add(str(value))
    return [key for key, seen in values.items() if len(seen) > 1]


def gap(point: PointState) -> str:
    """The distance from the track's record, with a star if the run is outside its rules."""
    track = point.metrics.get("track")
    loss = point.metrics.get("best_val_loss")
    if not track or not finite(loss):
        return ""
    star = "" if track["met"] else "*"
    return f"{loss - RECORDS[track['name']]:+.3f} ({track['name']}){star}"


def score(value: object) -> str:
    return f"{value:.4f}" if finite(value) else ""


def side_by_side(points: list[PointState], configs: list[Json], varied: list[str]) -> Rows:
    rows = [["run", "state", *varied, "val loss", "bits/byte", "training", "GPU-hours", "from the record"]]
    for point, config in zip(points, configs, strict=True):
        metrics = point.metrics
        row = [point.name, point.state]
        row += [str(config.get(key, "")) for key in varied]
        row += [score(metrics.get("best_val_loss")), score(metrics.get("bits_per_byte"))]
        row.append(duration(metrics["train_seconds"]) if "train_seconds" in metrics else "")
        row += [f"{gpu_hours(point):.2f}", gap(point)]
        rows.append(row)
    return rows


def over_seeds(points: list[PointState], configs: list[Json], varied: list[str]) -> Rows:
    """Empty unless the seed varies."""
    others = [key for key in varied if key != "seed"]
    groups: dict[tuple[str, ...], list[float]] = {}
    for point, config in zip(points, configs, strict=True):
        loss = point.metrics.get("best_val_loss")
        if point.state == "completed" and finite(loss) and "ensemble_members" not in point.metrics:
            values = tuple(str(config.get(key, "")) for key in others)
            groups.setdefault(values, []).append(loss)
    if "seed" not in varied or not groups:
        return []
    rows = [[*others, "seeds", "mean val loss", "standard deviation"]]
    for values, losses in sorted(groups.items(), key=lambda group: statistics.mean(group[1])):
        spread = score(statistics.stdev(losses)) if len(losses) > 1 else ""
        rows.append([*values, str(len(losses)), score(statistics.mean(losses)), spread])
    return rows


def training_points(chosen: list[lookup.Found]) -> list[PointState]:
    runs = [run for run, _ in chosen]
    for run in runs:
        backend(run.backend).fetch(run)
    found = []
    for (_, leaf), points in zip(chosen, state.states(runs), strict=True):
        found += [point for point in points if point.stage.trains and point.is_named(leaf)]
    if not found:
        raise UserError("there is no training run to report: name one, or start one")
    return found


def write_page(path: Path, title: str, points: list[PointState], tables: dict[str, Rows], notes: list[str]) -> None:
    drawn, absent = charts.draw([history_of(point.folder)[0] for point in points])
    if absent:
        notes = [*notes, f"Not recorded for these runs: {', '.join(absent)}."]
    page = render(
        "report.html.j2", title=title, tables=tables.items(), notes=notes, charts=drawn, colours=charts.COLOURS
    )
    write_text(path, page)


def main(argv: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", nargs="*", help="by default the latest, with all the points of a sweep")
    parser.add_argument("--all", action="store_true", help="every training run")
    parser.add_argument(
        "--html", type=Path, help="default: report.html in the run's folder, or for several in RUNS_DIR"
    )
    args = parser.parse_args(argv)
    settings, _ = sites.resolve()
    programs.enter_if_missing("matplotlib", settings)
    chosen: list[lookup.Found]
    if args.all:
        chosen = [(run, None) for run in lookup.every(settings)]
    else:
        chosen = [lookup.find(settings, word, training=True) for word in args.runs or [None]]
    points = training_points(chosen)

    configs = [config_of(point) for point in points]
    varied = varied_keys(configs)
    tables = {"Runs": side_by_side(points, configs, varied)}
    if rows := over_seeds(points, configs, varied):
        tables["Over seeds"] = rows
    notes = [OUTSIDE_THE_RULES] if any(gap(point).endswith("*") for point in points) else []
    print("\n\n".join([*map(table, tables.values()), *notes]))

    if len(chosen) == 1:
        folder = chosen[0][0].folder
        title = folder.name
    else:
        folder = settings.path("RUNS_DIR")
        title = f"{len(points)} runs"
    page = args.html or folder / "report.html"
    write_page(page, title, points, tables, notes)
    print(f"\ncurves: {page}")
    return 0
