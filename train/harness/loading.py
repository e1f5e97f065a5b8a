"""Build a saved model, with the trainer that wrote it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.config import RunConfig, flag
from harness.consent import require_consent
from harness.errors import MissingPackage, UserError
from harness.files import read_json, read_tensors, sha256_of
from harness.helpers import code_digest, files_of_package, helpers_of, packages_imported_by, refuse_changed_inputs
from harness.kernel_choice import kernels_for_all
from harness.older_formats import RELEASED_TRAINERS, as_a_present_model, with_present_names
from harness.origins import is_unedited
from harness.parameters import misfit, named_state
from harness.ranks import World
from harness.rebuilding import model_for_weights
from harness.saved_files import trainer_of, weights_of
from harness.source import source_digest, source_of


def import_trainer(path: Path, name: str = "") -> ModuleType:
    """A trainer's file, as a module. It can import what lies beside it."""
    name = name or f"train_gpt_{sha256_of(path)[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses look for it there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def own_modules_first() -> Iterator[None]:
    """A bundle puts its run's snapshot first on the path. Afterwards, that must not hide the caller's modules."""
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = [*before, *(folder for folder in sys.path if folder not in before)]


def refuse_other_helpers(trainer: Path, snapshot: Path) -> None:
    """Python imports a name once, so another version of a module would build another model without a word."""
    for name, kept in helpers_of(trainer.read_bytes(), [str(snapshot)]).items():
        imported = getattr(sys.modules.get(name), "__file__", None)
        if imported and Path(imported).is_file() and Path(imported).read_bytes() != kept.read_bytes():
            raise UserError(
                f"this run was trained with {kept}, but {imported}, which differs, is imported already: "
                "load the run in a new process, before that module"
            )


def refuse_changed_helpers(trainer: Path, recorded: dict[str, str]) -> None:
    """`recorded` has the digests of the modules that the run imported from outside its project."""
    refuse_changed_inputs(recorded)
    for name, path in helpers_of(trainer.read_bytes(), sys.path).items():
        if name in recorded and code_digest(path) != recorded[name]:
            raise UserError(
                f"{path} has changed since this run was trained with it, and the run has no copy: "
                "put the earlier version first on PYTHONPATH"
            )


def import_helpers(trainer: Path, snapshot: Path) -> None:
    """While the snapshot comes first on the path. A function that imports one later might find another version."""
    for name in sorted(packages_imported_by(trainer.read_bytes())):
        if files_of_package(name, [str(snapshot)]):
            with contextlib.suppress(ImportError):  # it may be for training alone
                importlib.import_module(name)


def working_folder(trainer: Path) -> Path:
    """Where the job ran, so that a file of settings that it opens by a relative path is the run's own."""
    for run in trainer.parents[:3]:  # it may lie in a point's folder, or among earlier trainers
        started_in = read_json(run / "run.json").get("cwd")
        if started_in and (run / started_in).is_dir():
            return run / started_in
    return Path.cwd()


def load_with(trainer: Path, weights: Path, device: torch.device) -> tuple[Any, Any, dict[str, Any]]:
    require_consent(trainer)
    trainer = trainer.absolute()
    weights = weights.absolute()
    with own_modules_first(), contextlib.chdir(working_folder(trainer)):
        try:
            module = import_trainer(trainer)
        except ModuleNotFoundError as error:
            fix = "install that, or put its file beside the trainer"
            raise MissingPackage(f"{trainer} imports {error.name} (ModuleNotFoundError): {fix}") from None
        snapshot = Path(module.__file__ or trainer).parent
        refuse_other_helpers(trainer, snapshot)
        import_helpers(trainer, snapshot)
        try:
            model, phase, about = module.load_model(weights, device)
        except module.UserError as error:  # each bundle has a class of its own
            raise UserError(str(error)) from None
        if about.get("outside_helpers"):
            refuse_changed_helpers(trainer, about["outside_helpers"])
    return as_a_present_model(model, phase), phase, about


def computes_the_same(kind: type[RunConfig], digest: str | None) -> bool:
    """Whether this trainer is the one with that SHA-256, or is the unedited successor of an unedited release."""
    if digest in RELEASED_TRAINERS.values():
        return is_unedited(source_of(kind))
    return digest == source_digest(kind)


def load_saved(
    kind: type[RunConfig], path: str | Path, device: str | torch.device, own_trainer: bool
) -> tuple[Any, Any, dict[str, Any]]:
    """See load_model in the trainer, whose Config `kind` is."""
    weights = weights_of(Path(path).expanduser())
    device = torch.device(device)
    tensors, about = read_tensors(weights)
    digest = about.get("trainer_sha256")
    if own_trainer and not computes_the_same(kind, digest):
        trainer = trainer_of(weights, digest)
        if trainer and not computes_the_same(kind, sha256_of(trainer)):
            return load_with(trainer, weights, device)
        if digest and not trainer:
            raise UserError(
                f"{weights} was written by another trainer than this one, and may mean something else in this model: "
                "put its run's trainer.py beside it"
            )

    tensors = with_present_names(tensors, about)
    if unknown := about["config"].keys() - {setting.name for setting in fields(kind)}:
        problem = f"this trainer has no {flag(min(unknown))}"
    else:
        cfg = kind(**about["config"], compile="off")
        model = model_for_weights(cfg, about, kernels_for_all(cfg, World(device)), device)
        problem = misfit(named_state(model), tensors)
    if problem:
        raise UserError(f"{weights} does not fit this trainer's model ({problem}): load it with the one that wrote it")
    for name, x in named_state(model).items():
        x.detach().copy_(tensors[name])
    return model, model.phase, about
