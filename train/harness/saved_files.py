"""Find a run's weights, what they say of themselves, and the trainer that wrote them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from harness.checkpoints import Checkpoints
from harness.errors import UserError, first_line
from harness.files import read_json, refuse_newer, sha256_of


def weights_of(run: Path) -> Path:
    """A file of weights itself, or a run folder's final weights, or else its newest checkpoint."""
    for path in (run, run / "model.safetensors"):
        if path.is_file():
            return path
    if not run.exists():
        raise UserError(f"{run} does not exist: give a run folder, or a file of weights")
    checkpoints = Checkpoints(run).whole()
    # A finished run's last checkpoint need not hold the weights of the loss that it shows.
    if read_json(run / "metrics.json").get("status") == "completed":
        remedy = "resume it, which rebuilds them" if checkpoints else "restore model.safetensors, or train it again"
        raise UserError(f"{run} has finished, but its weights have been removed: {remedy}")
    if checkpoints:
        return checkpoints[-1] / "state.safetensors"
    raise UserError(f"{run} has no weights yet: wait for its first checkpoint")


def newest_weights(run: Path) -> Path:
    """A run that has gone on after a limit still has the final weights of its first ending, which are older."""
    checkpoints = Checkpoints(run).whole()
    if checkpoints and read_json(run / "metrics.json").get("status", "completed") != "completed":
        return checkpoints[-1] / "state.safetensors"
    return weights_of(run)


def not_a_run(folder: Path, exported_from: str | None) -> UserError:
    """An export has lost the run's settings, and its parameters are renamed and merged."""
    run = (
        f"{exported_from}, the run that it was exported from" if exported_from else "the run that it was exported from"
    )
    return UserError(
        f"{folder} holds a model for transformers, and this needs a run: give {run}. Without that, transformers' own "
        f"Trainer and `generate` take the folder, and so does eval, as MODEL=hf:{folder}"
    )


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """What a file of weights says of itself, and the shapes of the model's tensors. It is quick on a login node."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            if "slowrun" not in metadata and metadata.get("format") == "pt":
                raise not_a_run(path.parent, metadata.get("exported_from"))
            about = json.loads(metadata["slowrun"])
            names = [name for name in file.keys() if "/" not in name]  # noqa: SIM118
            shapes = {name: file.get_slice(name).get_shape() for name in names}
    except UserError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise UserError(
            f"{path} is no file of weights from train_gpt.py, or is damaged ({first_line(error)}): "
            "give a run, or its model.safetensors"
        ) from None
    refuse_newer(path, about)
    if "config" not in about:
        raise UserError(f"{path} holds no model yet: wait for its run to finish")
    return about, shapes


def run_folder_of(weights: Path) -> Path:
    folder = weights.absolute().parent
    if folder.name == "snapshots":
        return folder.parent
    if folder.parent.name == "checkpoints":
        return folder.parent.parent
    return folder


def is_written_by_a_run(weights: Path) -> bool:
    """A file of any other name was put there, and may be of another run."""
    return weights.name in ("model.safetensors", "state.safetensors") or weights.parent.name == "snapshots"


def has_saved(folder: Path) -> bool:
    return bool(Checkpoints(folder).whole()) or (folder / "model.safetensors").exists()


def submitted_trainer(folder: Path) -> Path | None:
    """Before version 3, a job ran the trainer where it lay in the snapshot that submit.sh took."""
    for run in (folder, folder.parent):
        if (run / "run.json").exists():
            record = json.loads((run / "run.json").read_bytes())
            for point in record.get("swept", []):  # an arm of a sweep file may have a trainer of its own
                if run / point["folder"] == folder and (run / point["trainer"]).is_file():
                    return run / point["trainer"]
            own = record["settings"].get("TRAINER", "")
            _, in_snapshot, name = own.partition(f"/{run.name}/project/")
            if not in_snapshot:  # the run may have been renamed
                _, in_snapshot, name = own.rpartition("/project/")
            path = run / "project" / name if in_snapshot else run / "code/train/train_gpt.py"
            return path if path.is_file() else None
    return None


def trainer_of(weights: Path, digest: str | None) -> Path | None:
    """The trainer that wrote a file of weights, if its run folder has it. Version 1 recorded no digest."""
    folder = run_folder_of(weights)
    submitted = submitted_trainer(folder)
    if not digest:
        return submitted
    candidates = [submitted] if submitted else []  # first, as the modules that it imports lie beside it
    candidates += sorted([*folder.glob("trainer*.py"), *folder.glob(".trainers/*.py")])
    if (folder.parent / "run.json").exists():  # a point of a sweep, whose job ran one of these
        candidates += sorted(folder.parent.glob("trainer*.py"))
    return next((path for path in candidates if sha256_of(path) == digest), None)
