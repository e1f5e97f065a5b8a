"""TRAINER=: any torchrun program or shell script. It runs in a code snapshot, and its flags are not checked."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ... import older_runs
from ...errors import UserError
from ...formatting import HOUR, shortlist
from ...plan import Point, Project, Resources, Stage
from .. import data, resources, trainer
from ..code import snapshot
from ..code.bundling import script_at
from ..draft import Draft
from . import shell_script

DEFAULT_SECONDS = 4 * HOUR  # the time limit, as nothing can be estimated
SLOWRUN_DATA = "fineweb_data"
MOST_WATCHED = 200  # files of the project whose later edits are noticed, beside those that the program is seen to use


def require_module(draft: Draft, module: str) -> None:
    """Only where the job will have the same packages as this machine."""
    same_packages = draft.traits.shares_disk and not draft.container
    if same_packages and draft.settings.on("CHECK_TRAINER") and not draft.surroundings.has_module(module):
        draft.refuse_unless_dry(
            f"there is no module {module} to run, in {Path.cwd()} or in the environment: submit from the folder that "
            "holds it, or install it. If only the compute nodes have it, set CHECK_TRAINER=0"
        )


def module_program(draft: Draft, given: str) -> list[str]:
    """A module in the current folder is run from a snapshot of that folder. Any other must be installed."""
    module = given.removeprefix("-m").strip()
    if not all(part.isidentifier() for part in module.split(".")):
        raise UserError(f'TRAINER="{given}" names no module: write it as "-m package.module", and its flags after --')
    if not draft.is_resume:
        require_module(draft, module)
    top = module.partition(".")[0]
    start = Path.cwd() / top
    if not start.is_dir():
        start = Path.cwd() / f"{top}.py"
    if not draft.is_resume and (start.is_dir() or start.is_file()):
        draft.project = snapshot.survey(Path.cwd(), draft, start)
    return ["-m", module]


def script_program(draft: Draft, given: str) -> list[str]:
    if draft.is_resume:  # it already names the snapshot's copy
        return [given]
    script = Path(given).expanduser().absolute()
    if not script.is_file():
        if os.path.isabs(given) and draft.settings["CONTAINER_IMAGE"]:  # it is in the image
            return [given]
        raise UserError(f'TRAINER={given} is not a file: give a script, or "-m package.module", and its flags after --')
    script = script.parent.resolve() / script.name
    project = snapshot.survey(snapshot.checkout_around(script.parent), draft, script)
    name = str(script.relative_to(project.root))
    # The program itself is copied even if it is ignored or large.
    if name not in project.copied:
        project = replace(project, copied=[*project.copied, name])
    draft.project = project
    draft.note_original(script)
    copy = str(draft.folder / "project" / name)
    draft.pin(TRAINER=copy)
    return [copy]


def watch_project(draft: Draft, project: Project, scripts: Sequence[Path]) -> None:
    """A resume points out a later edit of these files, and a pipeline does not keep a result from before it."""
    values = {word.rpartition("=")[2] for word in draft.flags}  # as in --config=conf/small.yaml
    used = {Path(os.path.abspath(value)) for value in values}
    for script in scripts:
        used.update(draft.surroundings.helpers_of(script, project.root))
    copied = [project.root / name for name in project.copied]
    likely = [path for path in copied if path.suffix in (".py", ".yaml", ".yml")]
    for path in [*likely[:MOST_WATCHED], *filter(used.__contains__, copied)]:
        draft.note_original(path)


def start_in_project(draft: Draft, scripts: Sequence[Path]) -> None:
    """At the place in the snapshot where the user stands."""
    if not draft.project:
        return
    here = Path.cwd()
    root = draft.project.root
    within = here.relative_to(root) if here.is_relative_to(root) else ""
    draft.cwd = str(Path("project", within))
    watch_project(draft, draft.project, scripts)


def program(draft: Draft) -> list[str]:
    """The words that name the program, having chosen what to take a snapshot of."""
    given = draft.settings["TRAINER"]
    is_module = given.startswith("-m")
    words = module_program(draft, given) if is_module else script_program(draft, given)
    start_in_project(draft, [] if is_module else [script_at(given)])
    return words


def snapshot_caveats(draft: Draft) -> list[str]:
    notes = []
    project = draft.project
    if project and project.linked:
        notes.append(f"links to folders outside the project stay links: {shortlist(project.linked)}")
    unless = "left out of the code snapshot, unless SNAPSHOT_INCLUDE names them"
    if project and project.left_out:
        notes.append(f"large files are {unless}: {shortlist(project.left_out)}")
    if project and project.ignored:
        notes.append(f"files that git ignores are {unless}: {shortlist(project.ignored, most=8)}")
    if project and project.secrets:
        notes.append(f"files that may hold secrets are left out of the code snapshot: {shortlist(project.secrets)}")
    return notes


def caveats(draft: Draft, points: list[Point]) -> list[str]:
    notes = snapshot_caveats(draft)
    if len(points) > 1 and draft.project and draft.project.linked:
        notes.append("all points share the folders that those links lead to")
    if draft.traits.named_hosts:
        notes.append("only the code snapshot is copied to the hosts: other data must be there already")
    return notes


def link_slowrun_data(draft: Draft, script: Path, is_awaited: bool) -> None:
    """Slowrun's own scripts read ./fineweb_data, unless a flag names other files."""
    project = draft.project
    if not (project and draft.traits.shares_disk and script.is_file()):
        return
    if SLOWRUN_DATA.encode() not in script.read_bytes():
        return
    place = Path(draft.cwd, SLOWRUN_DATA).relative_to("project")
    has_its_own = any(Path(name).is_relative_to(place) for name in (*project.copied, *project.linked))
    if has_its_own or trainer.last_value(draft.flags, "--input-bin"):
        return
    data_dir = draft.settings["DATA_DIR"]
    for folder in (project.root / place, Path(data_dir).resolve()):
        files = sorted(folder.glob("*.pt"))
        if files and folder.is_relative_to(project.root):  # git ignores it, and a link would let the job change it
            draft.copies |= {f"project/{place}/{file.name}": file for file in files}
            draft.say("data", f"a copy of {folder}, as ./{SLOWRUN_DATA}")
            return
    if not (is_awaited or os.path.exists(f"{data_dir}/fineweb_train.pt")):
        draft.say("warning", f"{script.name} mentions {SLOWRUN_DATA}, but {data_dir} has no fineweb_train.pt")
        return
    draft.project = replace(project, shortcuts=project.shortcuts | {str(place): data_dir})
    draft.say("data", f"{data_dir}, as ./{SLOWRUN_DATA}")


def recipe_for(draft: Draft, given: str) -> str:
    recipe = draft.settings["RECIPE"]
    if draft.is_older and (values := older_runs.recipe_for_a_copy(draft.code, recipe, Path(given))):
        draft.files["recipe.toml"] = trainer.recipe_text(values)
        return str(draft.folder / "recipe.toml")
    return os.path.abspath(recipe) if os.path.isfile(recipe) else recipe


def set_variables(draft: Draft, hardware: Resources, given: str) -> None:
    """An unchecked copy of train_gpt.py reads these in place of the flags that we do not know it to have."""
    draft.env["SLOWRUN_INPUT_BIN"] = draft.settings["DATA_DIR"]
    draft.env["SLOWRUN_DEVICE"] = "cuda" if hardware.gpus else "cpu"
    if draft.settings["RECIPE"]:
        draft.env["SLOWRUN_RECIPE"] = recipe_for(draft, given)


def is_plain_python(draft: Draft, hardware: Resources) -> bool:
    if draft.settings.on("TORCHRUN"):
        return False
    if hardware.ranks > 1 or draft.traits.uses_ray:
        raise UserError("TORCHRUN=0 starts one process, and not on Ray: unset it, or use NUM_GPUS=1 NUM_NODES=1")
    return True


def with_time(draft: Draft, hardware: Resources, points: list[Point]) -> Resources:
    return resources.with_time_for(draft, hardware, {point.folder: DEFAULT_SECONDS for point in points})


def stage(draft: Draft, hardware: Resources, points: list[Point], take_program: Callable[[Draft], list[str]]) -> Stage:
    """`take_program` gives the words that name the program."""
    settings = draft.settings  # TRAINER is still the user's own file here, and not yet the snapshot's
    if trainer.last_value(draft.flags, "--device") != "cpu":
        resources.require_local_gpus(draft, hardware)
    is_script = shell_script.is_one(settings["TRAINER"])
    plain_python = is_script or is_plain_python(draft, hardware)
    words = take_program(draft)
    if is_script:
        words = [*shell_script.launcher(draft, hardware, settings["TRAINER"]), *words]
    hardware = with_time(draft, hardware, points)
    set_variables(draft, hardware, settings["TRAINER"])

    shown = shlex.join([settings["TRAINER"], *draft.flags])
    if draft.project:
        shown += f", in a code snapshot of {draft.project.root}"
    draft.say("trainer", f"{shown}; its flags and the time that it needs are unchecked")
    for note in caveats(draft, points):
        draft.say("note", note)

    preparation = data.find_preparation(draft, settings["DATA_DIR"])
    needs = data.wait_for(draft, preparation, settings["DATA_DIR"]) if preparation else []
    link_slowrun_data(draft, Path(settings["TRAINER"]).expanduser(), bool(preparation))
    return Stage(
        "job",
        hardware,
        [*words, *draft.flags],
        cwd=draft.folder / draft.cwd,
        foreign=True,
        points=points,
        needs=needs,
        trains=True,
        plain_python=plain_python,
    )
