"""The user's own modules that a trainer imports. They are not in its bundle, and count as part of its code.

`helpers_of` reads the import statements, so it finds those within a function that has not run yet. `imported_helpers`
asks the running process, so it finds those that importlib has loaded.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from harness.errors import UserError
from harness.files import sha256_of
from harness.origins import IS_BUNDLE

INPUT_FILE = r"[\w ./~=-]{1,200}\.(json|toml|ya?ml|[ct]sv|txt|np[yz]|pth?|safetensors)"
OUR_PACKAGES = ("harness", "addons", "bundler", "programs", "evaluation", "inference", "export")


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


@functools.cache
def packages_imported_by(code: bytes) -> frozenset[str]:
    """Parsing a bundle takes longer than a small run, of which the self-check makes many."""
    names = set()
    with contextlib.suppress(SyntaxError, ValueError):  # a broken file says so when it is imported
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return frozenset(name.partition(".")[0] for name in names) - sys.stdlib_module_names - {*OUR_PACKAGES}


def files_of_package(name: str, folders: Sequence[str]) -> dict[str, Path]:
    """By their modules' names. An installed package has none."""
    spec = PathFinder.find_spec(name, list(folders))
    if not spec:
        return {}
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    files = {}
    for place in places:
        if is_installed(place):
            continue
        paths = sorted(place.rglob("*.py")) if place.is_dir() else [place]
        for path in paths:
            dotted = ".".join(path.relative_to(place.parent).with_suffix("").parts)
            if path.is_file():
                files[dotted.removesuffix(".__init__")] = path
    return files


def helpers_of(code: bytes, folders: Sequence[str]) -> dict[str, Path]:
    """As Python would find them in these folders. Nothing is imported."""
    found: dict[str, Path] = {}
    names = sorted(packages_imported_by(code))
    for name in names:  # it grows as it is read
        files = files_of_package(name, folders)
        found |= files
        for path in files.values():
            names += sorted(packages_imported_by(path.read_bytes()) - set(names))
    return found


def syntax_of(source: bytes | str) -> str:
    """Without comments and layout."""
    return ast.unparse(ast.parse(source))


def code_digest(path: Path) -> str:
    content = path.read_bytes()
    with contextlib.suppress(SyntaxError, ValueError):  # a file of a package that is never imported may be broken
        content = syntax_of(content).encode()
    return hashlib.sha256(content).hexdigest()


def files_by_full_path(strings: Collection[str]) -> list[Path]:
    """The files of settings or of numbers that these strings name from the root, alone or as a folder and a name."""
    names = [string for string in strings if re.fullmatch(INPUT_FILE, string)]
    places = [os.path.expanduser(string) for string in strings if re.fullmatch(r"~?/[\w ./-]{1,200}", string)]
    paths = [*map(os.path.expanduser, names), *(f"{place}/{name}" for place in places for name in names)]
    return [Path(path) for path in sorted(paths) if os.path.isabs(path) and os.path.isfile(path)]


def refuse_changed_inputs(recorded: dict[str, str]) -> None:
    """`recorded` is what `outside_helpers` gave."""
    for path in filter(os.path.isabs, recorded):
        if os.path.isfile(path) and sha256_of(path) != recorded[path]:
            raise UserError(
                f"{path} has changed since this run read it, and the run has no copy: put the earlier version back. "
                "A trainer that names the file from its own folder takes a copy along"
            )


def outside_helpers(code: bytes, inputs: list[Path], run: Path) -> dict[str, str]:
    """Digests of what a launched run has no copy of: modules on PYTHONPATH, and `inputs`. `run` may be a point."""
    root = next((folder for folder in (run, run.parent) if (folder / "run.json").exists()), None)
    if not root:
        return {}
    helpers = helpers_of(code, sys.path).items()
    modules = {name: code_digest(path) for name, path in helpers if root.resolve() not in path.resolve().parents}
    return modules | {os.path.join(".", path): sha256_of(path) for path in inputs}  # a full path stays as it is


def imported_helpers(trainer: Path) -> dict[str, Path]:
    """By their names, the modules that this process has imported from a trainer's folder."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        is_ours = not IS_BUNDLE and name.partition(".")[0] in OUR_PACKAGES
        if not file or is_ours:
            continue
        path = Path(file)
        is_beside = path.suffix == ".py" and path != trainer and path.is_relative_to(trainer.parent)
        is_pythons = is_installed(path) or path.is_relative_to(sys.base_prefix)
        if is_beside and path.is_file() and not is_pythons:
            found[name] = path
    return found
