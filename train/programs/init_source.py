"""The model that a run is fine-tuned from."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import DamagedFile, UserError
from harness.files import read_json, sha256_of, write_json
from harness.saved_files import has_saved, is_written_by_a_run, newest_weights, read_header, run_folder_of, trainer_of
from harness.self_check.verdicts import SELF_CHECK_FILE
from harness.trained_on import training_record
from programs.awaited_source import (
    AWAITED_RECORD,
    PLANNED_DIGEST,
    awaited_folder,
    has_completed,
    planned_weights,
    take_copy,
)

INIT_RECORD = "init.json"  # in the fine-tuned run's folder
ORIGIN_RECORD = "origin.json"  # beside a copy of the source's weights: where they are from


def has_skipped_check(folder: Path) -> bool:
    """Whether an edit trained this run without the self-check. Its weights may have learned from validation text."""
    verdicts = read_json(folder / SELF_CHECK_FILE).get("trainers", {})
    trainers = read_json(folder / "metrics.json").get("trainers") or verdicts
    return any(verdicts.get(digest, {}).get("outcome") == "skipped" for digest in trainers)


@dataclass(frozen=True)
class Source:
    """All that is needed of it but the weights themselves, so that a run outlives it."""

    given: str  # --init-from, as an absolute path
    weights: str
    about: dict[str, Any]
    shapes: dict[str, list[int]]  # by the names in its file
    lineage: list[dict[str, Any]]  # the source, then its own source, and so on

    @staticmethod
    def read(given: str) -> Source:
        if awaited := awaited_folder(Path(given)):
            source = Source.read(str(awaited)) if has_completed(awaited) else Source.planned(awaited)
            return replace(source, given=given)
        path = newest_weights(Path(given))
        about, shapes = read_header(path)
        digest = sha256_of(path)
        origin = read_json(path.with_name(ORIGIN_RECORD))
        if origin.get("sha256", digest) != digest:
            raise DamagedFile(f"{path} is no longer the copy that was taken of {origin.get('run')}: start a new run")
        if "sha256" not in origin:
            folder = run_folder_of(path)
            steps = about.get("progress", {}).get("step")
            checksum = None  # by which `compare` knows that the folder still holds these weights
            if path.name == "model.safetensors":
                metrics = read_json(folder / "metrics.json")
                checksum = metrics.get("weights_checksum")
                steps = metrics.get("saved_step", metrics.get("steps_completed"))
            origin = {
                "run": folder.name,
                "folder": str(folder),
                "weights": os.path.relpath(path, folder),
                "sha256": digest,
                "checksum": checksum,
                "steps": steps,
                "data": training_record(folder) if is_written_by_a_run(path) else [],
            }
            if is_written_by_a_run(path) and has_skipped_check(folder):
                origin["self_check"] = "skipped"
        return Source(given, str(path), about, shapes, [origin, *about.get("lineage", [])])

    @staticmethod
    def planned(folder: Path) -> Source:
        about, shapes, name = planned_weights(folder)
        origin = {"run": folder.name, "folder": str(folder), "weights": "model.safetensors", "sha256": name}
        return Source(str(folder), str(folder / "model.safetensors"), about, shapes, [origin])

    @property
    def name(self) -> str:
        return self.lineage[0]["run"]

    @property
    def is_planned(self) -> bool:
        """Whether its run has yet to complete, so that all this is only what the launcher expects of it."""
        return self.lineage[0]["sha256"].startswith(PLANNED_DIGEST)

    @property
    def was_awaited(self) -> bool:
        """Whether its run had yet to complete when this one was submitted."""
        return Path(self.given).with_name(AWAITED_RECORD).exists()

    def was_trained_with(self, codes: Sequence[str], new_settings: Sequence[str]) -> bool:
        """Whether its trainer has each piece of code word for word, and they read none of those settings."""
        trainer = trainer_of(Path(self.lineage[0]["folder"], "model.safetensors"), self.about.get("trainer_sha256"))
        text = trainer.read_text(encoding="utf-8") if trainer else ""
        read = re.findall(r"\.(\w+)", "".join(codes))
        return all(code in text for code in codes) and set(read).isdisjoint(new_settings)

    def record_in(self, folder: Path) -> None:
        copy = Path(self.given)
        awaited = awaited_folder(copy)
        if awaited and not has_saved(folder):
            if not has_completed(awaited):
                raise UserError(f"{awaited} did not complete, and this run starts from it: resume that first")
            take_copy(Path(self.weights), copy, copy.with_name(ORIGIN_RECORD), self.lineage[0])
        write_json(folder / INIT_RECORD, {"schema_version": 1, "source": asdict(self)})


class FoundSource(NamedTuple):
    source: Source
    folder: Path  # of the fine-tuned run
    is_resumed: bool
    flags: list[str]  # without --init-from


def recorded_source(folder: Path, given: str) -> Source | None:
    """A run with a checkpoint of its own goes by its record, as the source may have gone, or been trained further."""
    record = read_json(folder / INIT_RECORD)
    if not record or not has_saved(folder):
        return None
    source = Source(**record["source"])
    is_another = given and given != source.given and os.path.exists(given)
    return None if is_another else source


def parse_some(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    try:
        return parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UserError(f"{error} (see --help)") from None


def find_source(argv: Sequence[str]) -> FoundSource:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--init-from", "--init_from", default=os.environ.get("SLOWRUN_INIT_FROM", ""))
    parser.add_argument("--run-dir", "--run_dir", default=os.environ.get("SLOWRUN_RUN_DIR", ""))
    parser.add_argument("--run-name", "--run_name", "--run", default="")
    args, flags = parse_some(parser, argv)
    folder = Path(args.run_dir or f"runs/{args.run_name or 'default'}")
    flags.append(f"--run-dir={folder}")
    if args.run_name:
        flags.append(f"--run-name={args.run_name}")

    given = os.path.abspath(os.path.expanduser(args.init_from)) if args.init_from else ""
    if given and run_folder_of(Path(given, "any") if os.path.isdir(given) else Path(given)) == folder.absolute():
        raise UserError(f"{folder} cannot start from itself: give another --run-dir")
    if source := recorded_source(folder, given):
        return FoundSource(source, folder, True, flags)
    if not given:
        raise UserError("give --init-from a run folder, or a file of weights")
    return FoundSource(Source.read(given), folder, False, flags)
