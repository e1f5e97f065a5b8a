"""Continue a run with its own code and config. GPU_TYPE, NUM_GPUS, NUM_NODES, TIME and the like may be set anew."""

from __future__ import annotations

import os

from .. import record
from ..backends import backend
from ..config import jobs, sites
from ..config.settings import Settings, from_environment
from ..environment import programs
from ..errors import NothingToDo, UserError
from ..paths import COMMAND, ROOT
from ..record import Run
from ..runs import lookup, state
from ..runtime import attempts
from . import submit
from .parser import Parser

# These decide what the run is, so they are refused if they differ: ignoring them would mislead.
DEFINING = ("RECIPE", "TRAINER", "SWEEP", "CHAINS")
# These may be left in the environment from other commands, and are passed over.
PREPARING = ("DATA_SOURCE", "TOKENIZER", "TRAIN_TOKENS", "VAL_TOKENS", "DATA_FORMAT", "DATA_PARTS")
FIXED = (*DEFINING, *PREPARING, "RUN_NAME", "RUNS_DIR")


def is_other_data(run: Run, given: str) -> bool:
    """Data may move. But until a run has saved something, the trainer cannot tell moved data from other data."""
    own = run.record.settings["DATA_DIR"]
    has_saved = any(point.metrics.get("steps_completed") for point in state.points_of(run))
    is_foreign = any(stage.foreign for stage in run.record.stages)
    has_data_flags = any(flag.startswith("--input") for flag in run.record.flags)
    if has_saved or is_foreign or has_data_flags:
        return False
    return os.path.isdir(own) and os.path.realpath(own) != os.path.realpath(given)


def settings_for(run: Run) -> dict[str, str]:
    """The run's own, under those that are typed now."""
    saved = run.record.settings
    typed = from_environment()
    for name in DEFINING:
        if typed.get(name) and os.path.basename(typed[name]) != os.path.basename(saved.get(name, "")):
            raise UserError(
                f"{run.name} was not started with {name}={typed[name]}, and a resume cannot change that: unset {name}"
            )
    wanted = typed.get("BACKEND") or run.backend
    if wanted != run.backend and not all(backend(name).traits.shares_disk for name in (wanted, run.backend)):
        raise UserError(f"the checkpoints of {run.name} are where its {run.backend} job left them: unset BACKEND")
    if jobs.load(run.record.job).kind == "prepare":
        typed.pop("DATA_DIR", None)
    elif "DATA_DIR" in typed and is_other_data(run, Settings(typed)["DATA_DIR"]):
        raise UserError(f"{run.name} was started with DATA_DIR={saved['DATA_DIR']}: set that, or start a new run")
    if "HOSTS" in typed:
        typed.setdefault("NUM_NODES", "")
    changes = {name: value for name, value in typed.items() if name not in FIXED}
    return saved | changes | {"RUNS_DIR": str(run.folder.parent)}


def check_resumable(run: Run, leaf: str | None) -> None:
    if run.record.bare:
        raise UserError(f"{run.folder} was not submitted from here: start the trainer again with the same --run-dir")
    unfinished = [point for point in state.states_of(run, patient=True) if point.state != "completed"]
    if not unfinished:
        raise NothingToDo(f"{run.name} has already finished; nothing to do")
    for point in unfinished:
        if point.may_be_active:
            raise UserError(
                f"{point.name} is still {point.state} (job {point.job}): "
                f"wait, or run `{COMMAND} cancel {run.name}` first"
            )
    if not all(point.is_named(leaf) for point in unfinished):
        raise UserError(f"a resume continues every unfinished point, not one: `{COMMAND} resume {run.name}`")


def main(argv: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("run", nargs="?")
    parser.epilog = "Flags after -- are added to the run's own, as in: -- --device-batch-size 8"
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    flags = argv[split + 1 :]
    settings, _ = sites.resolve()
    run, leaf = lookup.find(settings, args.run)
    check_resumable(run, leaf)
    chosen = settings_for(run)
    code = (run.folder / "code").resolve()
    if code != ROOT:  # the run's own launcher plans it, as that one fits its templates and its trainer
        if shipped := sites.profiles().get(chosen["SITE"]):  # as it is now: it may have been fixed since
            os.environ["SITE"] = str(shipped)
        programs.become_launcher(Settings(chosen), code, ["resume", str(run.folder), "--", *flags])
    lock = attempts.lock(run.folder / ".resume.lock")
    if lock is None or record.load(run.folder).record.submission != run.record.submission:
        raise UserError(f"{run.name} is being resumed by another command: see `{COMMAND} status`")
    return submit.submit(submit.make(run.record.job, flags, run, chosen), run.record)
