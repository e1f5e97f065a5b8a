"""Tell whether a trainer's method is still the code that a fused kernel stands in for.

Names, comments and annotations do not count. Any other edit does, however rarely it takes effect: a test of values
could miss one that acts only late in a run.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable
from typing import Any

Names = dict[str, str]  # for each attribute of `self` that the pattern uses, the one that the method has there


@functools.cache
def definition_of(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """None if its source cannot be had."""
    if hasattr(function, "__wrapped__"):  # its source would be that of the function within
        return None
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    if ast.get_docstring(definition):
        del definition.body[0]
    return definition


def path_from_self(node: ast.AST) -> str:
    """For `self.cfg.logit_cap`, that is "cfg.logit_cap". Empty for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    is_self = isinstance(node, ast.Name) and node.id == "self"
    return ".".join(reversed(parts)) if is_self else ""


class CodeMatch:
    """Walks a pattern and a method side by side."""

    def __init__(self, pattern: Callable[..., Any], method: Callable[..., Any]) -> None:
        self.functions = (pattern, method)
        self.attributes: Names = {}
        self.variables: set[tuple[str, str]] = set()

    def same_variable(self, ours: str, theirs: str) -> bool:
        """Local variables pair off one to one. Global ones must be the same object."""
        pattern, method = self.functions
        is_local = [ours in pattern.__code__.co_varnames, theirs in method.__code__.co_varnames]
        if not any(is_local):
            return pattern.__globals__.get(ours, sys.intern(ours)) is method.__globals__.get(theirs, sys.intern(theirs))
        self.variables.add((ours, theirs))
        return all(is_local) and all((a == ours) == (b == theirs) for a, b in self.variables)

    def same(self, ours: Any, theirs: Any) -> bool:
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, list):
            return len(ours) == len(theirs) and all(map(self.same, ours, theirs))
        if not isinstance(ours, ast.AST):
            return ours == theirs
        if path := path_from_self(ours):
            their_path = path_from_self(theirs)
            return bool(their_path) and self.attributes.setdefault(path, their_path) == their_path
        if isinstance(ours, ast.Name):
            return self.same_variable(ours.id, theirs.id)
        if isinstance(ours, ast.arg):
            return self.same_variable(ours.arg, theirs.arg)
        ignored = ("name", "returns") if isinstance(ours, ast.FunctionDef) else ()
        return all(self.same(value, getattr(theirs, key)) for key, value in ast.iter_fields(ours) if key not in ignored)


@functools.cache
def match_function(pattern: Callable[..., Any], function: Callable[..., Any]) -> Names | None:
    definition = definition_of(function)
    match = CodeMatch(pattern, function)
    return match.attributes if definition and match.same(definition_of(pattern), definition) else None


def match_method(owner: Any, path: str, *patterns: Callable[..., Any]) -> Names | None:
    """The names in one of the owner's methods, if it is one of the patterns but for them; else None."""
    method = attribute_at(owner, path)
    if not inspect.ismethod(method) or method.__self__ is not owner:  # another's `self` has other attributes
        return None
    found = (match_function(pattern, method.__func__) for pattern in patterns)
    return next((names for names in found if names is not None), None)


def attribute_at(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner
