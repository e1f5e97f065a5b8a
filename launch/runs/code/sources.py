"""The code that a run was trained by: its trainer, the harness, and the files beside the trainer that it uses."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ... import older_runs
from ...config.trainers import is_copy
from ...files import Json
from ...paths import ROOT
from ...runtime import working_copy
from ...runtime.identity import sha256_of
from ..state import PointState
from . import bundles, syntax

UNKNOWN = "unknown"
TRAINER = "trainer"  # its name among the files, as a copy is the same code under any name
BUNDLED = ("harness", "addons")  # the playbook's packages, which a run takes from its bundle
# These never count as a trainer's helpers: s3_files only fetches tokens, and train_gpt is the trainer itself.
PLUMBING = {*BUNDLED, "s3_files", "train_gpt"}
TEXT_SUFFIXES = (".c", ".cpp", ".cu", ".cuh", ".h", ".json", ".toml", ".yaml", ".yml")
OURS = r"(checkpoint|config|manifest|metrics|run|token_bytes|tokenizer|trace|vocab)\.json"  # of runs and data
OUTPUT = r"(^|/)(\.[^/]*|wandb)/"  # no snapshot has these folders, so the job wrote them
FILE_NAME = re.compile(r"(\.{1,2}/)*\w[\w./-]{0,199}")


class Parsed(NamedTuple):
    """What a source file holds. For a bundle, every field but `modules` describes the trainer within it."""

    digest: str  # comments and layout do not change it
    imports: frozenset[str]  # dotted names; a relative one keeps its leading dots
    file_names: frozenset[str]  # strings that may name a file of code or settings
    modules: dict[str, str]  # the text of the playbook's files that are bundled with it

    @property
    def whole_digest(self) -> str:
        if not self.modules:
            return self.digest
        module_digests = [syntax.digest_of_text(text) for text in self.modules.values()]
        return syntax.sha256(" ".join([self.digest, *module_digests]))


@dataclass
class Code:
    digest: str = UNKNOWN
    trainer: Path | None = None  # the last that the run had: a bundle, or a self-contained file
    helpers: dict[str, Path] = field(default_factory=dict)  # by their paths from the trainer's folder
    was_changed: bool = False  # between two starts of the run

    @property
    def files(self) -> dict[str, Path]:
        if self.trainer:
            return {TRAINER: self.trainer, **self.helpers}
        return self.helpers

    @property
    def modules(self) -> dict[str, str]:
        return parse(self.trainer).modules if self.trainer else {}


def imported_by(node: ast.AST) -> Iterator[str]:
    """The dotted names that one node of a syntax tree imports."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.name
    elif isinstance(node, ast.ImportFrom):
        package = "." * node.level
        if node.module:
            package += node.module + "."
        for alias in node.names:
            yield package + alias.name  # the name may be a module's
    elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if function in ("import_module", "__import__"):
            yield str(node.args[0].value)


PARSED: dict[str, Parsed] = {}  # by SHA-256, as most runs share their trainer


def own_source(path: Path) -> str | bytes:
    """The file, or the trainer within a bundle. A file stays in bytes, as it may declare its own encoding."""
    text = bundles.text_of(path)
    if bundles.is_bundle(text):
        return bundles.trainer_within(text)
    return path.read_bytes()


def parse_python(path: Path) -> Parsed:
    tree = syntax.tree_of(own_source(path))
    imports: set[str] = set()
    file_names = set()
    for node in ast.walk(tree):
        imports.update(imported_by(node))
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value.removeprefix("/")  # as in f"{HERE}/settings.json"
            if FILE_NAME.fullmatch(name):
                file_names.add(name)
    return Parsed(
        digest=syntax.digest_of_tree(tree),
        imports=frozenset(imports),
        file_names=frozenset(file_names),
        modules=bundles.modules_within(bundles.text_of(path)),
    )


def parse(path: Path) -> Parsed:
    sha256 = sha256_of(path)
    if sha256 in PARSED:
        return PARSED[sha256]
    parsed = Parsed(sha256, frozenset(), frozenset(), {})
    if path.suffix == ".py":
        with contextlib.suppress(OSError, *syntax.UNREADABLE):  # then it is known by its bytes
            parsed = parse_python(path)
    PARSED[sha256] = parsed
    return parsed


# The files that a trainer uses


def module_files(name: str, importer: Path, roots: list[Path]) -> Iterator[Path]:
    """The files that importing a dotted name runs: each package on the way, and the module."""
    absolute = name.lstrip(".")
    parts = absolute.split(".")
    level = len(name) - len(absolute)
    if level:  # a relative import starts from the importer's own folder, and one folder higher for each further dot
        roots = list(importer.parents)[level - 1 : level]
    for root in roots:
        for depth in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (place / "__init__.py", Path(f"{place}.py")))


def modules_in(roots: list[Path]) -> set[str]:
    """The names that an import could find at the top of these folders."""
    names: set[str] = set()
    for root in roots:
        if root.is_dir():
            names.update(name.removesuffix(".py") for name in os.listdir(root))
    return names


def top_package(dotted_name: str) -> str:
    return dotted_name.partition(".")[0]


def files_used_by(file: Path, parsed: Parsed, roots: list[Path], local_modules: set[str]) -> list[Path]:
    """The project's modules that a file imports, and the kernel sources or files of settings that it names."""
    used: list[Path] = []
    for name in parsed.imports:
        if name.startswith(".") or top_package(name) in local_modules:
            used += module_files(name, file, roots)
    writes_records = "metrics.json" in parsed.file_names  # otherwise a config.json holds the user's own settings
    for name in parsed.file_names:
        is_ours = re.fullmatch(OURS, name) and (writes_records or name != "config.json")
        if name.endswith(TEXT_SUFFIXES) and not is_ours:
            places = [root / name for root in (file.parent, *roots)]
            used += [place for place in places if place.is_file()]
    return used


def helpers_of(script: Path, roots: list[Path], bundle: Path | None = None) -> dict[str, Path]:
    """The files that a script uses, directly or through one another, by their paths from a root.

    Other files of the project are left out, so that a note or a plot beside the trainer makes no new arm.

    A `bundle` stands in for the script, which is then only the place where the trainer lay.
    """
    found: dict[str, Path] = {}
    waiting = [script]
    # Most imports are of libraries. One listing rules them out, where a shared disk would take long to try each.
    local = modules_in(roots) - PLUMBING
    while waiting:
        file = waiting.pop()
        parsed = parse(bundle if bundle and file == script else file)
        for path in files_used_by(file, parsed, roots, local):
            top = next(root for root in (*roots, path.parent) if path.is_relative_to(root))
            name = str(path.relative_to(top))
            if path != script and name not in found:
                found[name] = path
                waiting.append(path)
    return dict(sorted(found.items()))


def import_roots(script: Path, project: Path, bundle: Path | None = None) -> list[Path]:
    """A script may add any folder of its project to sys.path, so each that has a module which it imports counts."""
    roots = [script.parent, project]
    if not script.is_relative_to(project):
        return roots
    imported = {top_package(name) for name in parse(bundle or script).imports}
    wanted = imported - sys.stdlib_module_names - PLUMBING - modules_in(roots)
    for path in sorted(project.rglob("*.py")):
        module = path.parent if path.name == "__init__.py" else path
        if module.stem not in wanted:
            continue
        is_within_package = (module.parent / "__init__.py").exists()
        if not is_within_package:
            roots.append(module.parent)
    return roots


def may_be_loaded(path: Path) -> bool:
    """Whether a user's program may load this file. JSON is left out, as a job often writes that where it runs."""
    return path.suffix in (".py", *TEXT_SUFFIXES) and path.suffix != ".json"


# Code that is about to be submitted


def digest_of(files: dict[str, Path]) -> str:
    lines = [f"{name} {parse(path).whole_digest}" for name, path in files.items()]
    return syntax.sha256("\n".join(lines))


def earlier_digest(files: dict[str, Path], dump: Callable[[ast.AST], str]) -> str:
    lines = []
    for name, path in files.items():
        digest = sha256_of(path)
        if path.suffix == ".py":
            with contextlib.suppress(OSError, *syntax.UNREADABLE):
                tree = syntax.tree_of(path.read_bytes())
                digest = syntax.sha256(dump(tree))
        lines.append(f"{name} {digest}")
    return syntax.sha256("\n".join(lines))


def earlier_digests(files: dict[str, Path]) -> list[str]:
    """The digests that an older release may have stored for the same files."""
    return [earlier_digest(files, dump) for dump in older_runs.DUMPS]


def files_to_submit(script: Path, project: Path) -> dict[str, Path]:
    """A trainer, its helpers, and the harness that it will be bundled with."""
    files = {TRAINER: script} | helpers_of(script, [script.parent, project])
    parsed = parse(script)
    imports_harness = any(top_package(name) in BUNDLED for name in parsed.imports)
    if imports_harness and not parsed.modules:
        for package in (*BUNDLED, "programs"):
            paths = sorted((ROOT / "train" / package).rglob("[!.]*.py"))
            files |= {str(path.relative_to(ROOT)): path for path in paths}
    return files


# Code that has run


def has_edited_helpers(point: PointState, helpers: dict[str, Path]) -> bool:
    """Whether a helper in the code snapshot was edited before a resume."""
    record = point.run.record
    project = point.run.folder / "project"
    for helper in helpers.values():
        if record.submission > 1 and helper.is_relative_to(project):
            ending = f"/{helper.relative_to(project)}"
            submitted = [sha256 for path, sha256 in record.originals.items() if path.endswith(ending)]
            if submitted and sha256_of(helper) not in submitted:
                return True
    return False


def submitted_script(point: PointState) -> Path | None:
    """The file that the job starts. The run's folder may have been moved or renamed since."""
    run = point.run
    own = run.record.settings.get("TRAINER", "")
    if bundle := run.bundle_of(point.leaf):
        places = [bundle]
    elif (swept := run.swept_point(point.leaf)) and swept.trainer:
        places = [run.folder / swept.trainer]
    elif own:
        # TRAINER has the folder's old path, in which any /project/ may be the code snapshot.
        ends = [found.end() for found in re.finditer("/project(?=/)", own)]
        places = [run.folder / "project" / own[end + 1 :] for end in ends]
    else:
        places = [run.folder / older_runs.SHIPPED_TRAINER]
    return next(filter(Path.is_file, places), None)


def program_around(point: PointState) -> Path | None:
    """The user's program, if the job starts one that is not a trainer. It may import one, and change that."""
    script = submitted_script(point)
    if not script or point.run.record.bundles:
        return None
    if sha256_of(script) in point.metrics.get("trainers", []) or is_copy(str(script)):
        return None
    return script


def find_trainer(point: PointState, sha256: str) -> Path | None:
    """The run's file with this digest. The code snapshot is searched before the copies, as it has the helpers too."""
    submitted = submitted_script(point)
    if submitted and sha256_of(submitted) == sha256:
        return submitted
    run = point.run.folder
    searches = [(run, "project*/**/*.py")]
    for folder in (point.folder, run):
        searches += [(folder, "trainer*.py"), (folder, ".trainers/*.py")]
    for folder, pattern in searches:
        for path in sorted(folder.glob(pattern)):
            if sha256_of(path) == sha256:
                return path
    return None


def trainers_of(point: PointState, saved: Json) -> dict[str, Path | None]:
    """Each trainer that took steps, by its SHA-256, in order. None stands for one whose file is gone."""
    recorded = point.metrics.get("trainers") or []
    if not recorded and "trainer_sha256" in saved:
        recorded = [saved["trainer_sha256"]]
    if not recorded:  # format 1 recorded none
        submitted = submitted_script(point)
        if submitted:
            recorded = [sha256_of(submitted)]
    return {sha256: find_trainer(point, sha256) for sha256 in recorded}


def place_in_snapshot(point: PointState, trainer: Path | None) -> Path | None:
    """Where the trainer lay, beside its helpers. A bundle's own file need not be there."""
    if trainer:
        place = bundles.place_of(bundles.text_of(trainer))
        if place:
            return point.run.folder / place
    submitted = None if program_around(point) else submitted_script(point)
    snapshots = [point.run.folder / "project", point.run.folder / "code"]
    for path in (trainer, submitted):
        if path and any(path.is_relative_to(snapshot) for snapshot in snapshots):
            return path
    return None


def whole_project(point: PointState) -> dict[str, Path]:
    """Every file of the code snapshot that a user's program may load, by its relative path."""
    root = point.run.folder / "project"
    paths = {}
    for path in sorted(root.rglob("*")):
        if may_be_loaded(path):
            paths[str(path.relative_to(root))] = path
    if point.leaf:
        for name in working_copy.edited_code(point.folder):
            paths[name] = point.folder / "project" / name
    return {name: path for name, path in paths.items() if path.is_file() and not re.search(OUTPUT, name)}


def our_trainers_code(point: PointState, saved: Json) -> tuple[Code, list[str]]:
    """The code of a run of our trainer or a copy of it, and the digest of each trainer that took steps."""
    trainers = trainers_of(point, saved)
    if not trainers:
        return Code(), []
    # A trainer that is gone is known only by its bytes.
    digests = [parse(path).whole_digest if path else sha256 for sha256, path in trainers.items()]
    digests = list(dict.fromkeys(digests))
    last_trainer = list(trainers.values())[-1]
    code = Code(trainer=last_trainer, was_changed=len(digests) > 1)

    project = point.run.folder / "project"
    script = place_in_snapshot(point, code.trainer)
    if script:
        roots = import_roots(script, project, code.trainer)
        code.helpers = helpers_of(script, roots, code.trainer)
        code.was_changed |= has_edited_helpers(point, code.helpers)
    program = program_around(point)
    if program and program != code.trainer:
        code.helpers[program.name] = program
        code.helpers |= helpers_of(program, [program.parent, project])
    if not code.modules:
        code.helpers |= older_runs.programs_of(point.run.folder, point.stage.name, "init_from" in point.metrics)
    return code, digests


def code_of(point: PointState, saved: Json) -> Code:
    """`saved` is the point's config.json, which only our trainer and its copies write."""
    if "config" in saved:
        code, digests = our_trainers_code(point, saved)
    else:
        code = Code(helpers=whole_project(point))
        digests = []
    digests += [f"{name} {parse(path).whole_digest}" for name, path in code.helpers.items()]
    if digests:
        code.digest = syntax.sha256("\n".join(digests))[:8]
    return code
