"""The code that a run was trained by: its trainer, and the files beside it that the trainer uses."""

from __future__ import annotations

import ast
import contextlib
import difflib
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..config.secrets import KNOWN_FORMS
from ..config.trainers import is_copy
from ..files import Json
from ..runtime.identity import sha256_of
from .state import PointState

UNKNOWN = "unknown"
TRAINER = "trainer"  # its name among the files, as a copy is the same code under any name
PLUMBING = {"s3_files", "train_gpt"}  # one only fetches tokens, and the other is how our programs import the trainer
TEXT_SUFFIXES = (".c", ".cpp", ".cu", ".cuh", ".h", ".json", ".toml", ".yaml", ".yml")
OURS = r"(checkpoint|config|manifest|metrics|run|token_bytes|tokenizer|trace|vocab)\.json"  # of runs and data
OUTPUT = r"(^|/)(\.[^/]*|wandb)/"  # no snapshot has these folders, so the job wrote them
PROGRAMS = {"chains": ["chain.py"], "ensemble": ["chain.py", "ensemble.py"]}  # by stage, those built on the trainer


class Parsed(NamedTuple):
    digest: str  # comments and layout do not change it
    imports: frozenset[str]  # dotted names; a relative one keeps its leading dots
    file_names: frozenset[str]  # strings that may name a file of code or settings


@dataclass
class Code:
    digest: str = UNKNOWN
    trainer: Path | None = None  # the last that the run had
    helpers: dict[str, Path] = field(default_factory=dict)  # by their paths from the trainer's folder
    was_changed: bool = False  # between two starts of the run

    @property
    def files(self) -> dict[str, Path]:
        if self.trainer:
            return {TRAINER: self.trainer, **self.helpers}
        return self.helpers


def imported_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = "." * node.level
        if node.module:
            package += node.module + "."
        yield from (package + alias.name for alias in node.names)  # the name may be a module's
    elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if function in ("import_module", "__import__"):
            yield str(node.args[0].value)


PARSED: dict[str, Parsed] = {}  # by SHA-256, as most runs share their trainer


def parse(path: Path) -> Parsed:
    sha256 = sha256_of(path)
    if sha256 in PARSED:
        return PARSED[sha256]
    parsed = Parsed(sha256, frozenset(), frozenset())
    if path.suffix == ".py":
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # then it is known by its bytes
            tree = ast.parse(path.read_bytes())
            nodes = list(ast.walk(tree))
            texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
            parsed = Parsed(
                digest=hashlib.sha256(ast.dump(tree).encode()).hexdigest(),
                imports=frozenset(name for node in nodes for name in imported_by(node)),
                file_names=frozenset(text for text in texts if re.fullmatch(r"\w[\w./-]{0,199}", text)),
            )
    PARSED[sha256] = parsed
    return parsed


def module_files(name: str, importer: Path, roots: list[Path]) -> Iterator[Path]:
    """The files that importing a dotted name runs: each package on the way, and the module."""
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        roots = list(importer.parents)[level - 1 : level]
    for root in roots:
        for depth in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (place / "__init__.py", Path(f"{place}.py")))


def helpers_of(script: Path, roots: list[Path]) -> dict[str, Path]:
    """Other files of a project are left out, so that a note or a plot beside the trainer makes no new arm."""
    found: dict[str, Path] = {}
    waiting = [script]
    # Most imports are of libraries. One listing rules them out, where a shared disk would take long to try each.
    local = {name.removesuffix(".py") for root in roots if root.is_dir() for name in os.listdir(root)} - PLUMBING
    while waiting:
        file = waiting.pop()
        parsed = parse(file)
        imports = [name for name in parsed.imports if name.startswith(".") or name.partition(".")[0] in local]
        used = [path for name in imports for path in module_files(name, file, roots)]
        named = [name for name in parsed.file_names if name.endswith(TEXT_SUFFIXES) and not re.fullmatch(OURS, name)]
        used += [root / name for name in named for root in (file.parent, *roots) if (root / name).is_file()]
        for path in used:
            name = next(str(path.relative_to(root)) for root in (*roots, path.parent) if path.is_relative_to(root))
            if path != script and name not in found:
                found[name] = path
                waiting.append(path)
    return dict(sorted(found.items()))


def import_roots(script: Path, project: Path) -> list[Path]:
    """A script may add any folder of its project to sys.path, so each that has a module which it imports counts."""
    roots = [script.parent, project]
    if not script.is_relative_to(project):
        return roots
    wanted = {name.partition(".")[0] for name in parse(script).imports} - sys.stdlib_module_names - PLUMBING
    wanted -= {name.removesuffix(".py") for root in roots for name in os.listdir(root)}
    for path in sorted(project.rglob("*.py")):
        module = path.parent if path.name == "__init__.py" else path
        if module.stem in wanted and not (module.parent / "__init__.py").exists():
            roots.append(module.parent)
    return roots


def has_edited_helpers(point: PointState, helpers: dict[str, Path]) -> bool:
    """In the snapshot, before a resume."""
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
    """The trainer in the snapshot. The run's folder may have been moved or renamed since."""
    run = point.run
    if (swept := run.swept_point(point.leaf)) and swept.trainer:
        path = run.folder / swept.trainer
        return path if path.is_file() else None
    own = run.record.settings.get("TRAINER", "")
    if not own:
        path = run.folder / "code/train/train_gpt.py"
        return path if path.is_file() else None
    places = [run.folder / "project" / own[found.end() + 1 :] for found in re.finditer("/project(?=/)", own)]
    return next(filter(Path.is_file, places), None)


def find_trainer(point: PointState, sha256: str) -> Path | None:
    """The snapshot's file comes first, as its helpers lie beside it."""
    submitted = submitted_script(point)
    if submitted and sha256_of(submitted) == sha256:
        return submitted
    for pattern, folder in (("project*/**/*.py", point.run.folder), ("trainer*.py", point.folder)):
        for path in sorted(folder.glob(pattern)):
            if sha256_of(path) == sha256:
                return path
    return None


def may_be_loaded(path: Path) -> bool:
    """By another program, of whose ways we know nothing. JSON is left out: a job often writes that where it runs."""
    return path.suffix in (".py", *TEXT_SUFFIXES) and path.suffix != ".json"


def digest_of(files: dict[str, Path]) -> str:
    lines = [f"{name} {parse(path).digest}" for name, path in files.items()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def whole_project(point: PointState) -> dict[str, Path]:
    root = point.run.folder / "project"
    paths = {str(path.relative_to(root)): path for path in sorted(root.rglob("*")) if may_be_loaded(path)}
    return {name: path for name, path in paths.items() if path.is_file() and not re.search(OUTPUT, name)}


def our_trainers_code(point: PointState, saved: Json) -> tuple[Code, list[str]]:
    """Also the digest of each trainer that took steps. The first release recorded none, so its snapshot counts."""
    recorded = point.metrics.get("trainers") or []
    if not recorded and "trainer_sha256" in saved:
        recorded = [saved["trainer_sha256"]]
    submitted = submitted_script(point)
    if not recorded and not submitted:
        return Code(), []
    trainers = [find_trainer(point, sha256) for sha256 in recorded] or [submitted]
    digests = [parse(path).digest if path else recorded[index] for index, path in enumerate(trainers)]
    digests = list(dict.fromkeys(digests))
    code = Code(trainer=trainers[-1], was_changed=len(digests) > 1)

    project = point.run.folder / "project"
    script = code.trainer
    if not script or script.parent == point.folder:  # a copy that the trainer made of itself has nothing beside it
        script = submitted if submitted and is_copy(str(submitted)) else None
    if script:
        code.helpers = helpers_of(script, import_roots(script, project))
        code.was_changed |= has_edited_helpers(point, code.helpers)
    if submitted and submitted != script and not is_copy(str(submitted)):  # it imports a trainer, and may change it
        code.helpers |= {submitted.name: submitted} | helpers_of(submitted, [submitted.parent, project])
    programs = PROGRAMS.get(point.stage.name, [])
    if "init_from" in point.metrics:
        programs = ["fine_tuning.py"]
    code.helpers |= {name: point.run.folder / "code/train" / name for name in programs}
    return code, digests


def code_of(point: PointState, saved: Json) -> Code:
    """`saved` is the point's config.json, which only our trainer and its copies write."""
    if "config" in saved:
        code, digests = our_trainers_code(point, saved)
    else:
        code = Code(helpers=whole_project(point))
        digests = []
    digests += [f"{name} {parse(path).digest}" for name, path in code.helpers.items()]
    if digests:
        code.digest = hashlib.sha256("\n".join(digests).encode()).hexdigest()[:8]
    return code


def lines_of(path: Path | None) -> list[str]:
    if not path or not path.is_file():
        return []
    return re.sub(KNOWN_FORMS, "[secret]", path.read_text(encoding="utf-8-sig", errors="replace")).splitlines()


def diff(before: Code, after: Code) -> list[str]:
    """The lines of a unified diff. It is empty if either's source is gone."""
    if not before.files or not after.files:
        return []
    lines: list[str] = []
    for name in before.files | after.files:
        old = lines_of(before.files.get(name))
        new = lines_of(after.files.get(name))
        if old != new:
            lines += difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=1, lineterm="")
    return lines
