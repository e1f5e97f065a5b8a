"""Which names a module binds, and which of its uses are of global names, by Python's rules of scope."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def inner_nodes(scope: Any) -> list[ast.AST]:
    """The children that are evaluated within a scope. Defaults, annotations and decorators are evaluated around it."""
    if isinstance(scope, COMPREHENSIONS):
        first = scope.generators[0]
        others = [child for child in ast.iter_child_nodes(scope) if child is not first]
        return [first.target, *first.ifs, *others]
    return scope.body if isinstance(scope.body, list) else [scope.body]


def in_one_scope(roots: Sequence[ast.AST]) -> list[ast.AST]:
    """These nodes and all below them, without the insides of further scopes."""
    nodes = list(roots)
    for node in nodes:  # it grows as it is read
        if isinstance(node, ast.Name | ast.Constant):
            continue
        if isinstance(node, COMPREHENSIONS):
            nodes.append(node.generators[0].iter)
        elif isinstance(node, SCOPES):
            inner = inner_nodes(node)
            nodes += [child for child in ast.iter_child_nodes(node) if child not in inner]
        else:
            nodes += ast.iter_child_nodes(node)
    return nodes


def names_bound(scope: Sequence[ast.AST], by_imports: bool = True) -> set[str]:
    """`scope` is all the nodes of one, as in_one_scope gives them."""
    names = set()
    for node in scope:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, DEFINITIONS) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.alias) and by_imports:
            names.add(node.asname or node.name.partition(".")[0])
    return names


def global_uses(scope: Sequence[ast.AST], enclosing: set[str], own: set[str]) -> Iterator[ast.Name | ast.Global]:
    """`enclosing` are the variables of the functions around this scope, and `own` those of its class."""
    local = enclosing | own
    for node in scope:
        if isinstance(node, ast.Global) or (isinstance(node, ast.Name) and node.id not in local):
            yield node
        elif isinstance(node, ast.ClassDef):
            inner = in_one_scope(node.body)
            yield from global_uses(inner, enclosing, names_bound(inner))
        elif isinstance(node, SCOPES + COMPREHENSIONS):
            inner = in_one_scope(inner_nodes(node))
            variables = enclosing | names_bound(inner)
            if hasattr(node, "args"):
                variables |= {arg.arg for arg in ast.iter_child_nodes(node.args) if isinstance(arg, ast.arg)}
            declared = {name for part in inner if isinstance(part, ast.Global) for name in part.names}
            yield from global_uses(inner, variables - declared, set())


def imports_in(tree: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    """At any depth. An import is a statement, so expressions need no search."""
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            nodes += getattr(node, block, [])
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
