"""List runs with their state, progress, loss and ETA; say why one waits or has failed, and what to do."""

from __future__ import annotations

import json
import sys
from typing import TypedDict

from ..config import sites
from ..files import Json
from ..formatting import duration, shortlist, table
from ..runs import diagnose, lookup, state
from ..runs.history import last_row
from ..runs.state import PointState
from .parser import Parser

SHOWN = 20
HEADING = ["RUN", "JOB", "STATE", "PROGRESS", "LOSS", "VAL LOSS", "ETA"]


class Facts(TypedDict):
    """One object of `status --json`."""

    schema_version: int
    run: str
    job: str
    job_id: str
    state: str
    progress: float | None
    step: int | None
    steps: int | None
    train_loss: float | None
    val_loss: float | None
    eta_seconds: float | None
    reason: str
    next: str
    folder: str
    log: str | None


def progress(point: PointState, row: Json) -> float | None:
    if point.state == "completed":
        return 1.0
    metrics = point.metrics
    if "tokens_written" in metrics:  # a preparation
        done = metrics["tokens_written"]
        planned = metrics["tokens_planned"]
    else:
        done = row.get("_step", metrics.get("steps_completed"))
        planned = metrics.get("steps_planned")
    if done is None or not planned:
        return None
    return min(1.0, done / planned)


def facts(point: PointState) -> Facts:
    row = last_row(point.folder)
    explanation = diagnose.explain(point)
    logs = point.logs
    return Facts(
        schema_version=1,
        run=point.name,
        job=point.run.record.job,
        job_id=point.job,
        state=point.state,
        progress=progress(point, row),
        step=row.get("_step"),
        steps=point.metrics.get("steps_planned"),
        train_loss=row.get("train/loss"),
        val_loss=point.metrics.get("best_val_loss"),
        eta_seconds=row.get("train/eta_seconds") if point.state == "running" else None,
        reason=explanation.why,
        next=explanation.step,
        folder=str(point.folder),
        log=str(logs[-1]) if logs else None,
    )


def cells(row: Facts) -> list[str]:
    if row["step"] and row["steps"]:
        done = f"{row['step']}/{row['steps']}"
    elif row["progress"] is not None:
        done = f"{row['progress']:.0%}"
    else:
        done = ""
    losses = [f"{loss:.4f}" if isinstance(loss, float) else "" for loss in (row["train_loss"], row["val_loss"])]
    eta = duration(row["eta_seconds"]) if row["eta_seconds"] else ""
    return [row["run"], row["job_id"], row["state"], done, *losses, eta]


def is_of_interest(point: PointState) -> bool:
    """A helper stage, such as the demo's preparation, is so only until it has completed."""
    return point.stage.trains or point.folder == point.run.folder or point.state != "completed"


def active_or_recent(groups: list[list[PointState]]) -> list[list[PointState]]:
    older = [points for points in groups[:-SHOWN] if any(point.active for point in points)]
    return older + groups[-SHOWN:]


def warn_of_unread(listing: lookup.Listing) -> None:
    for error in listing.unreadable.values():
        print(f"warning: {error}", file=sys.stderr)
    if listing.closed:
        names = sorted(folder.name for folder in listing.closed)
        print(f"note: left out, as you may not read them: {shortlist(names)}", file=sys.stderr)


def print_table(rows: list[Facts]) -> None:
    heading, *lines = table([HEADING, *map(cells, rows)]).splitlines()
    print(heading)
    for line, row in zip(lines, rows, strict=True):
        print(line)
        if row["reason"]:
            print(f"    why: {row['reason']}")
        if row["next"]:
            print(f"    next: {row['next']}")


def main(argv: list[str]) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument("run", nargs="?", help="by default, all that are active and the latest others")
    parser.add_argument("--all", action="store_true", help="every run")
    parser.add_argument("--json", action="store_true", help="a list with an object for every run")
    args = parser.parse_args(argv)
    settings, _ = sites.resolve()
    hidden = 0
    if args.run:
        points = state.chosen_points(*lookup.find(settings, args.run))
    else:
        listing = lookup.listing(settings)
        warn_of_unread(listing)
        groups = state.states(listing.runs)
        shown = groups if args.all or args.json else active_or_recent(groups)
        hidden = len(groups) - len(shown)
        points = [point for group in shown for point in group if is_of_interest(point)]
    rows = [facts(point) for point in points]

    if args.json:
        print(json.dumps(rows, indent=1))
    elif rows:
        print_table(rows)
    else:
        print(f"there are no runs in {settings['RUNS_DIR']}")
    if hidden:
        print(f"and {hidden} older runs; --all lists them")
    return 0
