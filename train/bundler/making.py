"""Make the bundle of a trainer, or refuse it.

    echo '{"trainer": "my_gpt.py"}' | python -I train bundle

The request holds the arguments of make_bundle. The answer is {"bundle": text, "place": its place}, with what
`standing_of` gives, or {"error": message}.
"""

from __future__ import annotations

import ast
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bundler.caching import cached
from bundler.files import FOR_TRAINERS, SHIPPED_TRAINER, SHIPPED_TRAINERS, TRAIN, BundleError, digest_of, read_code
from bundler.joining import Bundler
from bundler.modules import Module
from bundler.parts import HARNESS_DIGEST, HEADING, SEAL, place_in, trainer_within
from bundler.scopes import imports_in
from bundler.stamps import is_shipped, origin_of, stamp_in, version_of

# How such a copy starts, by its format. An adapter starts it instead.
OLDER_STARTS = {
    1: ["launch(lambda cfg, world: Trainer(cfg, world).run())"],
    2: ["Trainer(cfg, world).run()", "hand_over_fine_tuning()", "launch(main)"],
}


def refuse_unseen_start(trainer: Module, program: str) -> None:
    """A program, or an older copy's adapter, takes the class Trainer and never reaches the copy's last lines."""
    version = trainer.stored_format()
    statements = trainer.starting_statements()
    if version == 1 and program == "benchmark":
        raise BundleError(f"{trainer.name} is of format 1, which has no fast kernels to try: use a new copy")
    if version and not program and statements != OLDER_STARTS[version]:
        raise BundleError(
            f"{trainer.name} is edited where it starts, in its last lines, and a job would not see that: "
            "make the edit in its class Trainer, or at the top of the file"
        )
    if program == "chain" and origin_of("\n".join(trainer.lines)) != SHIPPED_TRAINER:
        raise BundleError(
            f"chains are built on the recipe of train_gpt.py, and {trainer.name} has another: use the job `train`"
        )
    if program and not version and statements[-1:] != ["start(Trainer)"]:
        raise BundleError(
            f"{trainer.name} does not end with start(Trainer), and this job is built on that class: make the edit there"
        )


def refuse_edited_harness(bundle: str, path: Path) -> None:
    """A program is joined with a bundle's trainer and with today's harness, which would lose such an edit."""
    start = HEADING.search(bundle)
    harness, _, rest = bundle[start.start() if start else 0 :].partition("# ==== digest: ")
    if HARNESS_DIGEST + digest_of(harness) not in rest:
        raise BundleError(
            f"{path} is edited outside its trainer's part, and this job would not see that: "
            "make the edit in train/harness/, and undo it there"
        )


def standing_of(trainer: Path) -> dict[str, Any]:
    """Which version of its shipped trainer a copy came from, and whether it has been edited since."""
    text = read_code(trainer)
    is_bundle = bool(HEADING.search(text))
    own = trainer_within(text) if is_bundle else text
    return {
        "version": stamp_in(own),
        "shipped_version": stamp_in(read_code(origin_of(own))),
        "is_edited": stamp_in(own) != version_of(own),
        "is_bundle": is_bundle,
        "older_format": Module("trainer", str(trainer), own).stored_format(),
    }


def make_bundle(trainer: Path, program: str = "", name: str = "", place: str = "") -> str:
    """A trainer that is a bundle already stays as it is, unless a program must join it.

    program  a file of train/programs/, by its stem, to run on the trainer
    name     the trainer's path in tracebacks
    place    where it lay in its project, from the run folder, if it imports modules from beside it
    """
    if trainer in SHIPPED_TRAINERS and not name and not place:
        return cached(f"{trainer.stem}.{program or 'train'}", lambda: bundle_afresh(trainer, program, name, place))
    return bundle_afresh(trainer, program, name, place)


def bundle_afresh(trainer: Path, program: str, name: str, place: str) -> str:
    text = read_code(trainer)
    if not name:
        is_within = trainer.absolute().is_relative_to(TRAIN.parent)
        name = trainer.absolute().relative_to(TRAIN.parent).as_posix() if is_within else trainer.name
    if HEADING.search(text):
        if not program:
            return text
        refuse_edited_harness(text, trainer)
        name = next((found[2] for found in HEADING.finditer(text) if found[1] == "trainer"), name)
        place = place or place_in(text)
        text = trainer_within(text)

    module = Module("trainer", re.sub(r"[^\S ]", " ", name), text)
    if not module.internal and not module.stored_format():
        raise BundleError(f"{name} imports nothing from the harness: give a copy of train/train_gpt.py")
    packages = {ast.unparse(node).split()[1].partition(".")[0] for node in imports_in(module.tree)}
    has_helpers = bool(packages - {*sys.stdlib_module_names, *FOR_TRAINERS, "torch", "numpy", "safetensors"})
    refuse_unseen_start(module, program)
    recipes = TRAIN / "recipes"
    if module.stored_format() and trainer.with_name("recipes").joinpath("tiny.toml").exists():
        recipes = trainer.with_name("recipes")  # an older copy takes those beside it
    bundle = Bundler(module, program, recipes).text(place, has_helpers)
    return f"{bundle}{SEAL}{digest_of(bundle)}\n" if is_shipped(text) else bundle


def program_among(files: Sequence[Path]) -> str:
    """The last of these that is a file of train/programs/, by its stem; empty if none is."""
    programs = [path.stem for path in files if path.parent == TRAIN / "programs"]
    return programs[-1] if programs else ""


def main() -> None:
    request = json.load(sys.stdin)
    trainer = Path(request.pop("trainer", SHIPPED_TRAINER))
    try:
        bundle = make_bundle(trainer, **request)
        answer = {"bundle": bundle, "place": place_in(bundle)} | standing_of(trainer)
    except (BundleError, OSError) as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))
