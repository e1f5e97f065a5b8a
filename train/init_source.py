"""The model that a run is fine-tuned from, and the trainer that is to do it."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import train_gpt as gpt
from saved_model import SavedModel

SHIPPED_TRAINER = Path(__file__).absolute().with_name("train_gpt.py")
# The first release's trainer, unedited. The present one computes the same bits, and has what that one lacks.
FIRST_RELEASE_SHA256 = "06baeb8b666c652f1359069cada4974739d22503446dce8bd4b6a7de81ca27be"
RECORD = "init.json"  # in the fine-tuned run's folder
ORIGIN = "origin.json"  # beside a copy of the source's weights: where they are from


@dataclass(frozen=True)
class Source:
    """All that is needed of it but the weights themselves, so that a run outlives it."""

    given: str  # --init-from, as an absolute path
    weights: str
    about: dict[str, Any]
    shapes: dict[str, list[int]]
    lineage: list[dict[str, Any]]  # the source, then its own source, and so on

    @staticmethod
    def read(given: str) -> Source:
        saved = SavedModel.open(given)
        digest = gpt.sha256_of(saved.path)
        origin = gpt.read_json(saved.path.with_name(ORIGIN))
        if origin.get("sha256") != digest:
            steps = saved.about.get("progress", {}).get("step")
            if saved.is_final:
                steps = saved.metrics().get("steps_completed")
            origin = {
                "run": saved.folder.name,
                "folder": str(saved.folder),
                "weights": os.path.relpath(saved.path, saved.folder),
                "sha256": digest,
                "steps": steps,
            }
        return Source(given, str(saved.path), saved.about, saved.shapes, [origin, *saved.about.get("lineage", [])])

    @property
    def name(self) -> str:
        return self.lineage[0]["run"]

    def record_in(self, folder: Path) -> None:
        gpt.write_json(folder / RECORD, {"schema_version": 1, "source": asdict(self)})


@dataclass(frozen=True)
class Start:
    source: Source
    trainer: Path
    flags: list[str]  # for the trainer
    notes: list[str]


def recorded_source(folder: Path, given: str) -> Source | None:
    """A run with a checkpoint of its own goes by its record, as the source may have gone, or been trained further."""
    record = gpt.read_json(folder / RECORD)
    if not record or not gpt.has_saved(folder):
        return None
    source = Source(**record["source"])
    is_another = given and given != source.given and os.path.exists(given)
    return None if is_another else source


def own_trainer_of(source: Source) -> tuple[Path, list[str]]:
    """The trainer that the source needs, and what to say of that."""
    saved = SavedModel.open(source.weights)
    own = saved.trainer
    digest = gpt.sha256_of(own) if own else saved.about.get("trainer_sha256")
    if digest in (None, FIRST_RELEASE_SHA256, gpt.sha256_of(SHIPPED_TRAINER)):
        return SHIPPED_TRAINER, []
    if not own:
        raise gpt.UserError(
            f"{source.weights} was written by another trainer than this one, and its run folder's trainer.py is not "
            "beside it: put that there, or name the trainer to use, as TRAINER or --trainer"
        )
    return own, [f"{source.name} has a trainer of its own, which goes on here; TRAINER or --trainer names another"]


def find_start(argv: Sequence[str]) -> Start:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--init-from", "--init_from", default=os.environ.get("SLOWRUN_INIT_FROM", ""))
    parser.add_argument("--trainer", type=Path)
    parser.add_argument("--run-dir", "--run_dir", default=os.environ.get("SLOWRUN_RUN_DIR", ""))
    parser.add_argument("--run-name", "--run_name", "--run", default="")
    try:
        args, flags = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise gpt.UserError(f"{error} (see --help)") from None
    folder = Path(args.run_dir or f"runs/{args.run_name or 'default'}")
    flags.append(f"--run-dir={folder}")
    if args.run_name:
        flags.append(f"--run-name={args.run_name}")

    given = os.path.abspath(os.path.expanduser(args.init_from)) if args.init_from else ""
    if given and gpt.run_folder_of(Path(given, "any") if os.path.isdir(given) else Path(given)) == folder.absolute():
        raise gpt.UserError(f"{folder} cannot start from itself: give another --run-dir")
    source = recorded_source(folder, given)
    notes: list[str] = []
    if source:
        trainer = resuming_trainer(folder, source)
    elif given:
        source = Source.read(given)
        if not args.trainer:
            trainer, notes = own_trainer_of(source)
    else:
        raise gpt.UserError("give --init-from a run folder, or a file of weights")

    if args.trainer:
        trainer = args.trainer.expanduser().absolute()
        if not trainer.is_file():
            raise gpt.UserError(f"--trainer {trainer} is no file: give a copy of train_gpt.py")
    return Start(source, trainer, flags, notes)


def resuming_trainer(folder: Path, source: Source) -> Path:
    """The one that the run has had: where it first lay if it is still there, as its own modules lie beside it."""
    kept = folder.absolute() / "trainer.py"
    candidates = [SHIPPED_TRAINER]
    if os.path.exists(source.weights) and (own := SavedModel.open(source.weights).trainer):
        candidates.append(own)
    return next((path for path in candidates if gpt.sha256_of(path) == gpt.sha256_of(kept)), kept)
