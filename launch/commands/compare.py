"""Test whether runs beat a baseline, pairing them by seed. Runs that differ only in their seed form one arm."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

from ..analysis import arms, charts, comparison, diffs, evaluations, sweeps
from ..analysis.arms import Arm, Result
from ..analysis.comparison import Comparison
from ..analysis.costs import gpu_hours
from ..analysis.submissions import without_seed
from ..config import sites
from ..environment import programs
from ..errors import UserError
from ..files import Json
from ..formatting import MINUTE, table
from ..paths import COMMAND
from ..runs import kernels, lineage, lookup, state
from ..runs.code import provenance
from ..runs.history import finite
from ..runs.state import PointState
from .shared import baselines, pages
from .shared.pages import DIFF_LINES_ON_THE_PAGE, Evaluations, Rows, mark, score
from .shared.parser import Parser

DIFF_LINES_PRINTED = 20

# Choosing the runs


def find(files: sweeps.SweepFiles, word: str) -> list[lookup.Found]:
    """A run, a point or a sweep file; or an arm of a sweep, by its points' name without the seed."""
    if not word:
        raise UserError("a run's name is empty: name a baseline, and the runs to compare with it")
    found = files.find(word)
    if found:
        return found
    try:
        run, leaf = lookup.find(files.settings, word)
    except UserError:
        sweep, _, arm = word.rpartition("/")
        if not sweep:
            raise
        run, _ = lookup.find(files.settings, sweep)
        points = [point for point in state.points_of(run) if point.leaf and without_seed(point.leaf) == arm]
        if not points:
            raise
        return [(run, point.folder.name) for point in points]
    if not run.trains:
        raise UserError(f"{run.name} trains no model: name a training run")
    return [(run, leaf)]


def choose(files: sweeps.SweepFiles, baseline: str, others: list[str]) -> tuple[list[PointState], set[Path]]:
    """The points, the baseline's first, and the folders of those that BASELINE names."""
    first = baselines.first_arm_of_a_file(files, baseline) + find(files, baseline)
    if not others and files.find(baseline):
        others = [sweeps.split(baseline)[0]]
    rest = []
    for word in others:
        rest += find(files, word)
    if not rest:  # the other points of the baseline's own run
        baselines_run, _ = first[0]
        rest = [(baselines_run, None)]
    named = {(run.folder, leaf) for run, leaf in first + rest}
    points = []
    for point in pages.training_points(first + rest):
        # An ensemble stands for its chains, unless a chain is named itself.
        if point.stage.name != "chains" or (point.run.folder, point.leaf) in named:
            points.append(point)
    in_baseline = {point.folder for point in points if pages.is_named(point, first)}
    return points, in_baseline


def split(
    files: sweeps.SweepFiles, results: list[Result], in_baseline: set[Path], word: str
) -> tuple[Arm, list[Arm], list[str]]:
    """The baseline's arm, the others, and a note if BASELINE holds several."""
    first = results[0]
    baselines.refuse_unclear_baseline(files, word, [each for each in results if each.point.folder in in_baseline])
    grouped = arms.group(results)
    candidates = []
    for arm in grouped:
        if any(result.point.folder in in_baseline for result in arm.results):
            candidates.append(arm)
    # If the first run has not started, its arm is unknown, and another must not become the baseline unnoticed.
    is_ambiguous = len(candidates) > 1 and not first.config
    if not candidates or not candidates[0].losses or is_ambiguous:
        raise UserError(
            f"the baseline has no finished run ({first.name}: {first.why_left_out}): see `{COMMAND} status {word}`"
        )
    baseline = candidates[0]
    others = [arm for arm in grouped if arm is not baseline]
    if not others:
        for result in results:
            if not result.config:  # it has not started, and may yet turn out to differ
                raise UserError(f"there is nothing to compare with {word} yet ({result.name}: {result.why_left_out})")
        raise UserError(
            "these runs are one arm, with the same code, data and every setting that affects the result: "
            f"name a run that differs, or see their seeds and times with `{COMMAND} report {word}`"
        )
    notes = []
    if len(candidates) > 1:
        notes.append(f"{word} holds {len(candidates)} arms, and the first is the baseline. Name another to choose it.")
    return baseline, others, notes


# An arm's figures


def train_seconds(arm: Arm) -> float | None:
    """The mean training time of the arm's runs."""
    seconds = [result.point.metrics.get("train_seconds") for result in arm.counted]
    known = [value for value in seconds if finite(value)]
    return statistics.fmean(known) if known else None


def total_gpu_hours(arm: Arm) -> float:
    """The cost of all the arm's runs, including those that are left out of the comparison."""
    return sum(gpu_hours(result.point) for result in arm.results)


def distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def circumstances(arm: Arm) -> dict[str, list[str]]:
    """What its runs ran on. None of this separates arms, so there may be several of each."""
    origins = [provenance.read(result.point, result.saved) for result in arm.results]
    commits = []
    for origin in origins:
        if not origin.commit:
            continue
        commit = origin.commit[:8]
        commits.append(f"{commit} with changes" if origin.uncommitted else commit)
    return {
        "hardware": distinct(origin.hardware for origin in origins),
        "paths": distinct(kernels.describe(result.point.metrics) for result in arm.results),
        "torch": distinct(origin.packages.get("torch", "") for origin in origins),
        "commit": distinct(commits),
    }


def measures(arm: Arm, found: Evaluations) -> dict[str, dict[arms.Seed, float]]:
    """The losses on a mixture's extra sets, and what `eval` jobs found, for each seed that has them."""
    values: dict[str, list[tuple[arms.Seed, float]]] = {}
    for result in arm.counted:
        figures = arms.extra_set_losses(result) | evaluations.latest_measures(found[result.name])
        for label, value in figures.items():
            values.setdefault(label, []).append((result.seed, value))
    means = {}
    for label, pairs in values.items():
        by_seed = arms.mean_by_seed(pairs)
        if len(by_seed) < len(arm.losses):  # MODEL=SWEEP scores only the best seed, which is not the arm's mean
            label += f", of only seed {' and '.join(sorted(map(str, by_seed)))}"
        means[label] = by_seed
    return means


# For people


def difference_cells(each: Comparison) -> list[str]:
    found = each.found
    if not found:
        return ["", "", "", ""]
    cells = [str(found.pairs), f"{found.mean:+.4f}"]
    if not found.interval or each.p_value is None:
        return [*cells, "", ""]
    low, high = found.interval
    return [*cells, f"{low:+.4f} to {high:+.4f}", f"{each.p_value:.2g}"]


def arms_table(baseline: Arm, comparisons: list[Comparison]) -> Rows:
    def row(arm: Arm, against_baseline: list[str]) -> list[str]:
        seconds = train_seconds(arm)
        minutes = "" if seconds is None else f"{seconds / MINUTE:.2f} min"  # a track's limit leaves little to spare
        cost = [minutes, f"{total_gpu_hours(arm):.2f}"]
        return [arm.name, arm.seeds_in_words, score(arm.mean), *against_baseline, *cost, mark(arm.self_check)]

    every = [baseline, *(each.arm for each in comparisons)]
    loss = "score" if any(arm.has_other_scores for arm in every) else "val loss"
    rows = [
        ["arm", "seeds", loss, "pairs", "difference", "95% interval", "p", "training", "GPU-hours", "self-check"],
        row(baseline, ["", "baseline", "", ""]),
    ]
    for each in comparisons:
        rows.append(row(each.arm, difference_cells(each)))
    has_self_check_marks = any(cells[-1] for cells in rows[1:])
    if has_self_check_marks:
        return rows
    return [cells[:-1] for cells in rows]


def verdicts_table(comparisons: list[Comparison]) -> Rows:
    rows = [["arm", "verdict"]]
    for each in comparisons:
        rows.append([each.arm.name, each.verdict])
    return rows


def changes_table(comparisons: list[Comparison]) -> Rows:
    rows = [["arm", "differs in", "baseline's", "its own"]]
    for each in comparisons:
        for key, values in each.changes.items():
            cells = ["(none)" if value is None else str(value) for value in values]
            rows.append([each.arm.name, key, *cells])
    return rows


def circumstances_table(every: list[Arm]) -> Rows:
    described = [circumstances(arm) for arm in every]
    headings = ["kernels" if key == "paths" else key for key in described[0]]  # `paths` is their key in JSON
    rows = [["arm", *headings]]
    for arm, about in zip(every, described, strict=True):
        cells = [" | ".join(values) for values in about.values()]
        rows.append([arm.name, *cells])
    return pages.without_empty_columns(rows)


def evaluation_table(every: list[Arm], found: Evaluations) -> Rows:
    rows = []
    for arm in every:
        for label, by_seed in measures(arm, found).items():
            mean = statistics.fmean(by_seed.values())
            rows.append([label, arm.name, str(len(by_seed)), score(mean)])
    if not rows:
        return []
    rows.sort(key=lambda row: row[0])
    return [["evaluation", "arm", "seeds", "mean"], *rows]


def notes_on_one_text(each: Comparison, found: Evaluations) -> list[str]:
    """For arms that `eval` has scored alike in every seed, in place of the advice to do that."""
    ours = measures(each.arm, found)
    notes = []
    for label, theirs in measures(each.baseline, found).items():
        is_whole = len(theirs) == len(each.baseline.losses)
        if label.startswith(("bits_per_byte on", "val_loss on")) and label in ours and is_whole:
            difference = statistics.fmean(ours[label].values()) - statistics.fmean(theirs.values())
            notes.append(f"By `eval`, the mean of {each.arm.name} is {difference:+.4f} from the baseline's in {label}.")
    return notes


def notes_on(results: list[Result], every: list[Arm], comparisons: list[Comparison], found: Evaluations) -> list[str]:
    notes = [f"{result.name} is left out: {result.why_left_out}." for result in results if result.why_left_out]
    for arm in every:
        notes += arms.caveats(arm)
    for each in comparisons:
        scored_alike = notes_on_one_text(each, found) if each.measured == "incomparable" else []
        notes += scored_alike or each.notes
    notes += diffs.notes(every)
    notes += lineage.notes([result.point for result in results])
    described = [circumstances(arm) for arm in every]
    for key, words in (("hardware", "hardware"), ("paths", "kernels"), ("torch", "versions of torch")):
        values: set[str] = set()
        for about in described:
            values.update(about[key])
        if len(values) > 1:
            notes.append(f"The runs had different {words}, which affects their times.")
    tests = sum(each.p_value is not None for each in comparisons)
    if tests > 1:
        notes.append(f"p is adjusted for {tests} arms, by Holm's method. Each interval is for its arm alone.")
    return notes


def draw(every: list[Arm], comparisons: list[Comparison]) -> list[tuple[str, str]]:
    """Each run's curves, in the colour of its arm."""
    histories = []
    colours = []
    for colour, arm in enumerate(every):
        for result in arm.results:
            histories.append(charts.History.of(result.point))
            colours.append(colour)
    drawn, _ = charts.draw(histories, colours)
    differences = [(each.found.mean, each.found.interval) if each.found else None for each in comparisons]
    if any(differences):
        drawn.insert(0, ("Difference from the baseline, with its 95% interval", charts.intervals(differences)))
    return drawn


# For programs


def arm_json(arm: Arm, found: Evaluations) -> Json:
    return {
        "name": arm.name,
        "runs": [result.name for result in arm.results],
        "seeds": list(arm.losses),
        "losses": list(arm.losses.values()),
        "missing": [result.name for result in arm.missing],
        "mean": arm.mean,
        "standard_deviation": arm.deviation,
        "train_seconds": train_seconds(arm),
        "gpu_hours": total_gpu_hours(arm),
        "self_check": arm.self_check.outcome,
        **circumstances(arm),
        "evaluations": {label: statistics.fmean(seeds.values()) for label, seeds in measures(arm, found).items()},
    }


def comparison_json(each: Comparison) -> Json:
    found = each.found
    return {
        "name": each.arm.name,
        "pairs": found.pairs if found else 0,
        "difference": found.mean if found else None,
        "interval": found.interval if found else None,
        "p_value": each.p_value,
        "unadjusted_p_value": found.p_value if found else None,
        "method": found.method if found else None,
        "outcome": each.outcome,
        "verdict": each.verdict,
        "seeds_needed": each.seeds_needed,
        "changes": each.changes,
    }


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("compare", __doc__)
    parser.add_argument("baseline", help="a run, a sweep, SWEEP/POINT with or without its seed, or FILE.toml/ARM")
    parser.add_argument(
        "runs",
        nargs="*",
        default=[],
        help="the runs to compare; the default is the rest of the baseline's sweep",
    )
    parser.add_argument(
        "--html",
        type=Path,
        help="the page to write; the default is compare.html, in the sweep's folder or RUNS_DIR",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and write a page only with --html")
    return parser.parse_intermixed_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    pages.check_page_path(args.html)
    settings, _ = sites.resolve()
    # The launcher's own Python may lack these.
    for module in ("scipy", "matplotlib"):
        programs.enter_if_missing(module, settings)
    files = sweeps.SweepFiles(settings)
    word = files.as_baseline(args.baseline, args.runs)
    points, in_baseline = choose(files, word, args.runs)
    results = pages.checked_results(settings, points)
    baseline, others, notes = split(files, results, in_baseline, word)
    every = [baseline, *others]
    comparisons = comparison.compare(baseline, others)
    found = pages.evaluations_of(settings, points)
    notes += notes_on(results, every, comparisons, found)
    tables = {
        "Arms": arms_table(baseline, comparisons),
        "Verdicts": verdicts_table(comparisons),
        "What differs": changes_table(comparisons),
        "Forks": lineage.table(points),
        "Evaluations": evaluation_table(every, found),
        "What they ran on": circumstances_table(every),
    }
    tables = {title: rows for title, rows in tables.items() if rows}

    if args.json:
        answer = {
            "schema_version": 1,
            "baseline": arm_json(baseline, found),
            "arms": [comparison_json(each) | arm_json(each.arm, found) for each in comparisons],
            "left_out": [{"run": each.name, "why": each.why_left_out} for each in results if each.why_left_out],
            "notes": notes,
        }
        print(json.dumps(answer, indent=1))
    else:
        edits = [f"{heading}:\n{text}" for heading, text in diffs.listings(every, DIFF_LINES_PRINTED)]
        pages.print_sections([*map(table, tables.values()), *edits, "\n".join(notes)])
    if args.html or not args.json:
        page = args.html or pages.page_folder(settings, points) / "compare.html"
        listings = diffs.listings(every, DIFF_LINES_ON_THE_PAGE)
        pages.write_page(page, f"Compared with {baseline.name}", tables, notes, draw(every, comparisons), listings)
        print(f"\ncurves: {page}", file=sys.stderr if args.json else sys.stdout)
    return 0
