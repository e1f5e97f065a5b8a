"""The user's own modules that a trainer imports, at its top or within a function, and those that they import."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from harness.origins import OUR_PACKAGES


def packages_imported_by(code: bytes) -> set[str]:
    names = set()
    with contextlib.suppress(SyntaxError, ValueError):  # a broken file says so when it is imported
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {*OUR_PACKAGES}


def files_of_package(name: str, folders: Sequence[str]) -> dict[str, Path]:
    """By their modules' names. An installed package has none."""
    spec = PathFinder.find_spec(name, list(folders))
    if not spec:
        return {}
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    files = {}
    for place in places:
        if {"site-packages", "dist-packages"} & set(place.parts):
            continue
        for path in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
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
